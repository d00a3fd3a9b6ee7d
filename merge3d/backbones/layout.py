"""How frames become pixels, tokens and positions. A layout needs no weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from merge3d.errors import InputError
from merge3d.prompt import Clip, FrameTokens, Prompt
from merge3d.scene import Frame, Scene, Shape

if TYPE_CHECKING:
    from merge3d.options import Options

Size = tuple[int, int]
"""Width and height of a frame as it was sent. Its decoder may have given fewer pixels."""

FRAME_TOKENS = 512


class Layout(ABC):
    cell: int  # pixels along one side of a token
    largest: Shape  # a frame with as many tokens as any
    miscopies = False  # whether its model garbles a number that the prompt has given it
    around: tuple[list[str], list[str]] = [], []  # tokens that the chat template leaves out
    joint = False  # whether each token depends on all of a scene's frames
    box = "bbox_2d"  # what the model answers with when asked where something is
    box_angles = "ZXY"  # in SciPy's notation, the axes that the angles of its `bbox_3d` turn about
    crops = False  # whether `fit` has an effect
    video_id: int | None = None  # the token of a video, if it has a way of its own to pack one

    def __init__(self, config: PreTrainedConfig, frame_tokens: int = FRAME_TOKENS) -> None:
        """`frame_tokens` caps the models whose frames have no fixed size."""
        self.frame_id: int = config.image_token_id

    @abstractmethod
    def shape(self, size: Size) -> Shape:
        """What `prepare` gives for a frame of this size."""

    @abstractmethod
    def prepare(self, image: Image.Image, size: Size | None = None) -> Frame:
        """Resize an upright RGB image."""

    @property
    def most_tokens(self) -> int:
        """Of one frame."""
        return (self.largest[0] // self.cell) * (self.largest[1] // self.cell)

    def padded(self, shapes: list[Shape]) -> list[Shape]:
        """The shapes that frames have together."""
        return shapes

    def frame_positions(self, rows: int, columns: int) -> Tensor:
        """[3, T]: the positions of a frame's tokens, relative to the first."""
        return torch.cartesian_prod(*map(torch.arange, (1, rows, columns))).T

    def box_units(self, size: Size) -> Size:
        """A frame's width and height in the numbers of the model's 2D boxes."""
        return 1000, 1000

    def check(self, options: "Options") -> None:
        """Raise `InputError` if an option would have no effect on this model."""
        if options.fit != "pad" and not self.crops:
            raise InputError("fit=crop is for VG-LLM only: this model always sees the whole view")
        if options.video == "native" and self.video_id is None:
            raise InputError("video=native is for Qwen's models: this one sees separate frames")

    def video_sample(self, frames: int, seconds: float, most: int) -> list[int] | None:
        """The frames that its processor takes from a video, if it has a rule for that."""
        return None

    def video_shape(self, size: Size, count: int) -> Shape:
        """Of each frame in a packed video of `count` frames."""
        raise NotImplementedError

    def resized(self, image: Image.Image, shape: Shape) -> Tensor:
        raise NotImplementedError

    def write_clip(
        self, clip: Clip, grid: Shape, tokenizer: PreTrainedTokenizerBase
    ) -> list[int | FrameTokens]:
        """What takes the place of a packed video's marker."""
        raise NotImplementedError

    def tokens(self, sizes: Sequence[Size]) -> int:
        shapes = self.padded([self.shape(size) for size in sizes])
        return sum((height // self.cell) * (width // self.cell) for height, width in shapes)

    def scene(self, frames: Sequence[Frame], fit: str = "pad") -> Scene:
        shown = [frame.cropped or frame if fit == "crop" else frame for frame in frames]
        shapes = self.padded([(frame.pixels.shape[1], frame.pixels.shape[2]) for frame in shown])
        digests = [f"{frame.digest}:{shape}" for frame, shape in zip(shown, shapes, strict=True)]
        points = None
        # With less than this, most places would be guesses, and the guide does better.
        if 2 * sum(frame.cloud is not None for frame in frames) >= len(frames):
            unknown = np.full((1, 1, 3), np.nan)
            clouds = [unknown if frame.cloud is None else frame.cloud for frame in frames]
            found = map(Frame.token_points, shown, clouds, shapes, [self.cell] * len(shown))
            points = torch.from_numpy(np.concatenate(list(found)))
            points = None if points.isnan().all() else points
        views = tuple(frame.pixels for frame in shown)
        return Scene(views, tuple(digests), tuple(shapes), self.cell, points)

    def largest_scene(self, frames: int) -> Scene:
        noise = torch.randint(256, (3, *self.largest), dtype=torch.uint8)
        return self.scene([Frame(noise)] * frames)

    def expand(
        self,
        ids: Sequence[int],
        grids: Sequence[Shape],
        tokenizer: PreTrainedTokenizerBase,
        clips: Sequence[Clip | None] = (),
    ) -> Prompt:
        """A templated prompt with each marker replaced by the tokens of its frame, or its clip."""
        before, after = map(tokenizer.convert_tokens_to_ids, self.around)
        blocks = {
            grid: FrameTokens.of(self.frame_id, self.frame_positions(*grid)) for grid in set(grids)
        }
        markers = zip_longest(grids, clips)
        pieces: list[int | FrameTokens] = []
        for token in ids:
            if token not in (self.frame_id, self.video_id):
                pieces.append(token)
                continue
            grid, clip = next(markers)
            pieces += (
                self.write_clip(clip, grid, tokenizer) if clip else [*before, blocks[grid], *after]
            )
        return Prompt.of(pieces)
