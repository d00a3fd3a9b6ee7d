"""How frames become pixels, tokens and positions. A layout needs no weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from merge3d.prompt import Prompt
from merge3d.scene import Frame, Scene


class Layout(ABC):
    side: int  # a frame's width, and its greatest height
    cell: int  # pixels along one side of a token
    around: tuple[list[str], list[str]] = [], []  # tokens that the chat template leaves out

    def __init__(self, config: PreTrainedConfig) -> None:
        self.frame_id: int = config.image_token_id

    @abstractmethod
    def prepare(self, image: Image.Image) -> Frame:
        """Resize an upright RGB image."""

    @abstractmethod
    def frame_positions(self, rows: int, columns: int) -> Tensor:
        """[3, T]: the positions of a frame's tokens, relative to the first."""

    def check(self, fit: str) -> None:  # noqa: B027
        """Raise `InputError` if `fit` would have no effect on this model."""

    def scene(self, frames: Sequence[Frame], fit: str = "pad") -> Scene:
        if fit == "crop":
            frames = [frame.cropped or frame for frame in frames]
        height = max(frame.pixels.shape[1] for frame in frames)
        digests = tuple(f"{frame.digest}:{height}" for frame in frames)
        grid = height // self.cell, self.side // self.cell
        return Scene(tuple(frame.pixels for frame in frames), digests, height, grid)

    def largest_scene(self, frames: int) -> Scene:
        noise = torch.randint(256, (3, self.side, self.side), dtype=torch.uint8)
        return self.scene([Frame(noise)] * frames)

    def expand(
        self, ids: Sequence[int], scene: Scene, tokenizer: PreTrainedTokenizerBase
    ) -> Prompt:
        """A templated prompt with each frame's marker replaced by that frame's tokens."""
        before, after = map(tokenizer.convert_tokens_to_ids, self.around)
        frame = [*before, self.frame_id, *after]
        ids = [new for old in ids for new in (frame if old == self.frame_id else (old,))]
        return Prompt.expand(torch.tensor(ids), self.frame_id, self.frame_positions(*scene.grid))
