"""An encoder's pass as one CUDA graph. A fast GPU otherwise waits for the host's launches."""

import logging
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from merge3d.layers.steps import Steps, finish

FAST_GPU = 70 * 2**30  # bytes. A card with less is slow enough that the host keeps ahead of it
GRAPH_BYTES = 2**32  # what the graphs of one encoder may take of it
MOST_VALUES = 2**25  # of a batch's pixels. In a larger one, launches are a small part
MOST_GRAPHS, OUTPUT_BYTES = 16, 2**29  # recording stalls the GPU, so none is ever replaced
TOLERANCE = 0.02  # of a replay against the plain pass, relative to its largest value

Work = Callable[[], list[Tensor]]


class Recorder(Protocol):
    def __call__(self, work: Work) -> Work:
        """What repeats `work` on the same memory, and gives the same tensors each time."""


class CudaRecorder:
    """Its graphs share their memory and cuBLAS's workspace, so they must not run at once."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def __call__(self, work: Work) -> Work:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # libraries set up what they keep for each stream
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = work()

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay


class _Graph(NamedTuple):
    pixels: Tensor
    replay: Work


class Replayed:
    """A pass on pixels, recorded when its shape and settings come for the second time.

    A result lasts only until the next call.
    """

    def __init__(self, run: Callable[..., Steps[list[Tensor]]], record: Recorder) -> None:
        self._run, self._record = run, record
        self._seen = deque[Hashable](maxlen=64)  # the latest passes that had no graph
        self._graphs: dict[Hashable, _Graph | None] = {}  # None if it could not be recorded
        self._output_bytes = 0

    def __call__(self, pixels: Tensor, *settings: Hashable) -> Steps[list[Tensor]]:
        key = pixels.shape, settings
        if graph := self._graphs.get(key):
            graph.pixels.copy_(pixels)
            return graph.replay()
        outputs = yield from self._run(pixels, *settings)
        output_bytes = self._output_bytes + sum(each.nbytes for each in outputs)
        has_room = len(self._graphs) < MOST_GRAPHS and output_bytes <= OUTPUT_BYTES
        is_new = key in self._seen and key not in self._graphs
        if is_new and has_room and pixels.numel() <= MOST_VALUES:
            self._graphs[key] = self._recorded(pixels, settings, outputs)
            self._output_bytes = output_bytes
        self._seen.append(key)
        return outputs

    def _recorded(
        self, pixels: Tensor, settings: tuple[Hashable, ...], wanted: list[Tensor]
    ) -> _Graph | None:
        """It is recorded on blank frames, and must then give the plain result for the real ones."""
        own = torch.zeros_like(pixels)
        try:
            replay = self._record(lambda: finish(self._run(own, *settings)))
            own.copy_(pixels)
            for got, plain in zip(replay(), wanted, strict=True):
                if not (got - plain).abs().max() <= TOLERANCE * plain.abs().max():
                    raise RuntimeError("its replay differs from the plain pass")
        except RuntimeError as error:
            logging.warning("merge3d: no CUDA graph for %s: %s", list(pixels.shape), error)
            return None
        return _Graph(own, replay)
