"""The index and the detector in this process, for the library. Each is loaded at its first use."""

from dataclasses import dataclass
from functools import cached_property

import torch

from merge3d.capture.reader import Reader
from merge3d.index.model import Embedder, Preprocessor
from merge3d.index.objects.detector import Detector, DetectorPreprocessor
from merge3d.index.objects.finder import Finder
from merge3d.index.objects.names import read_vocabulary
from merge3d.index.search import Index
from merge3d.layers.steps import finish
from merge3d.layers.weights import default_dtype


@dataclass
class LocalIndex:
    reader: Reader
    device: torch.device
    batch: int
    index_model: str
    detector_model: str
    vocabulary: str | None

    @cached_property
    def index(self) -> Index:
        preprocessor = Preprocessor(self.index_model)
        embedder = Embedder(self.index_model, self.device, default_dtype(self.device), self.batch)
        return Index(preprocessor, lambda inputs, _: finish(embedder(inputs)), self.reader)

    @cached_property
    def finder(self) -> Finder:
        preprocessor = DetectorPreprocessor(self.detector_model)
        detector = Detector(self.detector_model, self.device, default_dtype(self.device))
        boxes = Index(preprocessor, lambda inputs, _: finish(detector(inputs)), self.reader)
        words = read_vocabulary(self.vocabulary)
        return Finder(boxes, preprocessor.pads, self.index, self.reader, words)
