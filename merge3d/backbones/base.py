"""What a model family must supply. Scenes, caching and merging are the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from merge3d.layers.weights import Weights
from merge3d.merge.signals import Encoding
from merge3d.prompt import Prompt
from merge3d.scene import Frame
from merge3d.terms import Fit


class Layout(ABC):
    """How frames become pixels, tokens and positions. It needs no weights."""

    side: int  # a frame's width, and its greatest height
    cell: int  # pixels along one side of a token
    around: tuple[list[str], list[str]] = [], []  # tokens that the chat template leaves out

    def __init__(self, config: PreTrainedConfig) -> None:
        self.frame_id: int = config.image_token_id

    @abstractmethod
    def prepare(self, image: Image.Image) -> Frame:
        """Resize an upright RGB image."""

    @abstractmethod
    def frame_positions(self, height: int) -> Tensor:
        """[3, T]: the positions of a frame's tokens, relative to the first."""

    def check(self, fit: Fit) -> None:  # noqa: B027
        """Raise `InputError` if `fit` would have no effect on this model."""

    def grid(self, height: int) -> tuple[int, int]:
        """Rows and columns of tokens."""
        return height // self.cell, self.side // self.cell

    def tokens(self, height: int) -> int:
        rows, columns = self.grid(height)
        return rows * columns

    def wrap(self, ids: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """A templated prompt with the tokens that belong around each frame's marker."""
        before, after = map(tokenizer.convert_tokens_to_ids, self.around)
        frame = [*before, self.frame_id, *after]
        return [new for old in ids for new in (frame if old == self.frame_id else (old,))]

    def expand(self, ids: Sequence[int], height: int) -> Prompt:
        """A wrapped prompt with each marker replaced by its frame's tokens."""
        return Prompt.expand(torch.tensor(ids), self.frame_id, self.frame_positions(height))


class Backbone(ABC):
    """A 2D and a 3D encoder. Pixels are [F, 3, H, W] in uint8; encodings are [F, T, ...].

    `retention` is the share of patches that go through the deep layers.
    """

    layout_class: ClassVar[type[Layout]]

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        self.layout = self.layout_class(config)
        self.device, self.dtype = weights.device, weights.dtype

    @abstractmethod
    def encode_2d(self, pixels: Tensor, retention: float) -> Encoding:
        """The semantic encoder, each frame alone, with scores."""

    @abstractmethod
    def embed_3d(self, pixels: Tensor, retention: float) -> Tensor:
        """The part of the geometry encoder that sees each frame alone: [F, patches, C]."""

    @abstractmethod
    def encode_3d(self, states: Tensor, retention: float, scored: bool) -> Encoding:
        """The rest of the geometry encoder, on all the frames of one scene."""

    @abstractmethod
    def fuse(self, features_2d: Tensor, features_3d: Tensor) -> Tensor:
        """The tokens that the language model reads."""

    def normalise(self, pixels: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
        shift, scale = torch.tensor([mean, std], device=pixels.device)[..., None, None]
        return ((pixels / 255 - shift) / scale).to(self.dtype)


def pool_patches(x: Tensor, columns: int, unit: int) -> Tensor:
    """Average each `unit` x `unit` square: [F, rows * columns, ...] to [F, T, ...]."""
    grid = x.reshape(len(x), -1, columns, x[0, 0].numel()).permute(0, 3, 1, 2)
    pooled = F.avg_pool2d(grid, unit).permute(0, 2, 3, 1)
    return pooled.reshape(len(x), -1, *x.shape[2:])
