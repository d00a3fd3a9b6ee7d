"""A vector for each distinct frame, made once, and the frames that match a text."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from merge3d.cache import ByteCache
from merge3d.capture.archive import Archive
from merge3d.capture.folder import SceneFolder
from merge3d.capture.reader import Reader
from merge3d.capture.sequence import FrameList, FrameSequence
from merge3d.capture.stored import StoredFrame
from merge3d.errors import InputError
from merge3d.index.file import read_vectors, write_vectors
from merge3d.index.model import Inputs, Preprocessor
from merge3d.media.decoder import Cancelled, check_cancelled
from merge3d.meter import Report, ignore

CACHE_BYTES = 2**27  # 70,000 of SigLIP's vectors
ENTRY_BYTES = 300  # what Python adds to each
Embed = Callable[[Inputs, bool], Tensor]
"""Runs the model. The flag says that nobody is waiting for the result."""


class Match(NamedTuple):
    index: int  # type: ignore[assignment]  # in the scene
    source: str
    time: float | None
    score: float  # a cosine, which ranks the frames for one text


class Index:
    """A named scene's vectors are kept in the `folder`, and all others only in memory."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        embed: Embed,
        reader: Reader,
        folder: SceneFolder | None = None,
        batch: int = 4,
        report: Report = ignore,
    ) -> None:
        self._preprocessor, self._embed, self._reader = preprocessor, embed, reader
        self._folder, self._batch, self._report = folder, batch, report
        self._cache: ByteCache[bytes] = ByteCache(CACHE_BYTES)  # by a digest, or by a text

    def search(
        self, frames: FrameSequence, text: str, limit: int, cancelled: Cancelled = None
    ) -> list[Match]:
        """Best first."""
        if not text.strip():
            raise InputError("the query is empty")
        scores = self.frame_vectors(frames, cancelled) @ self.text_vectors([text])[0]
        best = scores.argsort(descending=True, stable=True)[:limit].tolist()
        found = frames.get(best)
        return [Match(i, found[i].source, found[i].time, float(scores[i])) for i in best]

    def text_vectors(self, texts: Sequence[str], background: bool = False) -> Tensor:
        vectors = {text: self._cache.get(text) for text in texts}
        if missing := [text for text, vector in vectors.items() if vector is None]:
            made = self._embed(self._preprocessor.texts(missing), background)
            for text, vector in zip(missing, made, strict=True):
                vectors[text] = self._remember(text, vector)
        return stacked([vectors[text] for text in texts]).float()

    def picture_vectors(self, keys: Sequence[bytes], make: Callable[[int], Image.Image]) -> Tensor:
        """Of pictures that are no frames. `make` gives one by its place among the `keys`."""
        vectors = [self._cache.get(key) for key in keys]
        if missing := [place for place, vector in enumerate(vectors) if vector is None]:
            inputs = _batch([self._preprocessor.image(make(place)) for place in missing])
            for place, vector in zip(missing, self._embed(inputs, False), strict=True):
                vectors[place] = self._remember(keys[place], vector)
        return stacked(vectors).float()

    def frame_vectors(self, frames: FrameSequence, cancelled: Cancelled = None) -> Tensor:
        """[N, D]. Those that are missing are made now."""
        vectors: list[bytes | None] = []
        for part, length in zip(frames.parts, frames.lengths, strict=True):
            (whole,) = deque(self.fill(part, False, cancelled), maxlen=1)
            vectors += whole[:length]  # it may have grown since
        return stacked(vectors).float()

    def count(self, scene: Archive) -> int:
        """How many of its frames have their vectors."""
        return sum(vector is not None for vector in next(self.fill(scene, True)))

    def fill(
        self,
        scene: Archive | FrameList,
        background: bool,
        cancelled: Cancelled = None,
        indices: Sequence[int] | None = None,
    ) -> Iterator[list[bytes | None]]:
        """Gives the vectors of those frames, or of all: at first, and after each batch."""
        digests, file = scene.digests(), self._file(scene)
        numbers = range(len(digests)) if indices is None else indices
        digests = [digests[number] for number in numbers]
        vectors = read_vectors(file, digests)
        places = defaultdict[bytes, list[int]](list)  # of each picture that is missing
        for index, digest in enumerate(digests):
            if vectors[index] is None:
                places[digest].append(index)

        def take(found: dict[bytes, bytes | None]) -> None:
            records = {}
            for digest, vector in found.items():
                for index in places.pop(digest) if vector else ():
                    vectors[index] = vector
                    records[index] = digest, vector or b""
            if records and file and self._file(scene):
                write_vectors(file, records)

        take({digest: self._cache.get(digest) for digest in places})
        yield vectors
        missing = list(places)
        for start in range(0, len(missing), self._batch):
            check_cancelled(cancelled)
            found = {key: self._cache.get(key) for key in missing[start : start + self._batch]}
            # Another request may have made some meanwhile.
            if new := [digest for digest, vector in found.items() if vector is None]:
                frames = scene.frames([numbers[places[digest][0]] for digest in new]).values()
                made = self._embed(self._inputs(list(frames), cancelled), background)
                self._report("frames_indexed", len(made))
                found |= {key: self._remember(key, x) for key, x in zip(new, made, strict=True)}
            take(found)
            yield vectors

    def _inputs(self, frames: list[StoredFrame], cancelled: Cancelled) -> Inputs:
        def read(frame: StoredFrame) -> Inputs:
            return self._reader.decode(
                frame, lambda x: self._preprocessor.image(x.image), cancelled
            )

        return _batch(self._reader.decoder.map(read, frames))

    def _remember(self, key: bytes | str, vector: Tensor) -> bytes:
        content = vector.numpy().tobytes()
        self._cache.put(key, content, len(content) + len(key) + ENTRY_BYTES)
        return content

    def _file(self, scene: Archive | FrameList) -> Path | None:
        """None too for a scene that has been deleted."""
        if self._folder and isinstance(scene, Archive) and scene.path and scene.path.exists():
            return self._folder.derived_file(scene.path, self._preprocessor.key)
        return None


def _batch(each: list[Inputs]) -> Inputs:
    return {name: torch.cat([inputs[name] for inputs in each]) for name in each[0]}


def stacked(vectors: Sequence[bytes | None]) -> Tensor:
    content = bytearray().join(vector or b"" for vector in vectors)
    return torch.frombuffer(content, dtype=torch.float16).view(len(vectors), -1)
