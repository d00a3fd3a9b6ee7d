"""A folder of the user's frames, cut into short scenes. Some are held out."""

import math
import random
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path

from merge3d.capture.formats import is_capture, read_files
from merge3d.capture.sent import SentFile
from merge3d.encoder import Encoder
from merge3d.errors import InputError
from merge3d.media.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, natural
from merge3d.media.limits import Limits
from merge3d.options import Options
from merge3d.scene import Frame, Scene

Clip = Callable[[], Scene]
HELD_OUT = 0.15
MOST_CLIPS = 100  # of one source. A longer one's scenes are keyframes of longer stretches


def clips_of(folder: Path, encoder: Encoder, frames: int) -> tuple[list[Clip], list[Clip]]:
    """To train on, and held out. Neighbours show the same things, so the latter are the last."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    read_video, clips = lru_cache(8)(encoder.read), list[Clip]()

    def part(video: Path, start: int) -> Scene:
        if not (views := read_video(video).views[start : start + frames]):
            raise ExhaustedError
        return encoder.backbone.layout.scene([Frame(view) for view in views])

    for source in _sources(folder):
        if isinstance(source, Path):
            clips += (partial(part, source, at) for at in range(0, Limits().video_frames, frames))
            continue
        length, options = (
            max(frames, math.ceil(len(source) / MOST_CLIPS)),
            Options(keyframes=frames),
        )
        stretches = (source[start : start + length] for start in range(0, len(source), length))
        clips += (partial(encoder.read, stretch, options) for stretch in stretches)
    if len(clips) < 2:
        raise InputError(f"{folder} needs two scenes of {frames} frames or more: one is held out")
    split, shuffled = len(clips) - math.ceil(HELD_OUT * len(clips)), random.Random(0).sample
    return shuffled(clips[:split], split), shuffled(clips[split:], len(clips) - split)


class ExhaustedError(Exception):
    """A video was too short for this scene."""


def _sources(folder: Path) -> Iterator[list[SentFile[Path]] | Path]:
    """Each capture's or folder's views, and each video."""
    entries = sorted((path for path in folder.iterdir() if path.name[0] != "."), key=natural)
    if is_capture(folder):
        yield read_files(folder)
        return
    if any(path.suffix.lower() in IMAGE_SUFFIXES for path in entries):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "skipped .* as not images")  # those are read below
            views = read_files(folder)
        yield views
    for path in entries:
        if path.is_dir():
            yield from _sources(path)
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            yield path
