"""An encoder process. If it cannot go on it ends, and the API process starts another."""

import math
import mmap
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from queue import Empty, SimpleQueue
from typing import IO, Any

import torch
from setproctitle import setproctitle

from merge3d.backbones import family_of
from merge3d.backbones.backbone import Backbone
from merge3d.encoder import Encoder, Merged
from merge3d.index.model import Embedder
from merge3d.index.objects.detector import Detector
from merge3d.layers.graphs import FAST_GPU, GRAPH_BYTES, CudaRecorder
from merge3d.layers.lanes import Aside
from merge3d.layers.steps import finish
from merge3d.layers.weights import Weights, read_checkpoint
from merge3d.warmup import gpu_bytes, warm_up
from merge3d_server import allocator
from merge3d_server.encoding import wire
from merge3d_server.encoding.buffers import Lender
from merge3d_server.encoding.queue import Embed, Queue
from merge3d_server.watchdog import TICK_SECONDS

SPARE_BYTES = 2**26  # a process that cannot get this much after a fault starts afresh


def main(link: socket.socket, loans: socket.socket) -> None:
    inbox = SimpleQueue[tuple[Any, float]]()
    threading.Thread(target=_listen, args=(link.makefile("rb"), inbox), daemon=True).start()
    outbox, sending = link.makefile("wb"), threading.Lock()

    def send(message: object) -> None:
        with sending:
            wire.send(outbox, message)

    setup: wire.Setup = inbox.get()[0]
    setproctitle(f"Merge3D::Encoder {setup.device}")
    torch.set_num_threads(min(setup.threads, torch.get_num_threads()))
    if on_gpu := setup.device.type == "cuda":
        torch.cuda.set_device(setup.device)
    weights = Weights(read_checkpoint(setup.model, **setup.hub), setup.device, setup.dtype)
    backbone = Backbone(family_of(setup.config), setup.config, weights, **setup.parts)
    backbone.batch = setup.batch
    del weights  # unmaps the checkpoint
    embedders: dict[str, Embed] = {}
    if setup.index_model:
        embedders["index"] = Embedder(setup.index_model, setup.device, setup.dtype, setup.batch)
    if setup.detector_model:
        embedders["detector"] = Detector(setup.detector_model, setup.device, setup.dtype)
    for embedder in embedders.values():
        finish(embedder({"input_ids": torch.ones(1, 8, dtype=torch.long)}))  # the first is slow
    if setup.compiled:
        backbone.compile()
    if backbone.cold:
        warm_up(backbone, 1)
        allocator.release_freed_memory()  # what making them took
    share = 0.0
    if on_gpu:
        torch.set_num_threads(1)  # what is left for the host is too small to share out
        needed = gpu_bytes(backbone, setup.max_frames) + setup.cache_bytes
        card_bytes = torch.cuda.mem_get_info()[1]
        if setup.compiled and card_bytes >= FAST_GPU:
            backbone.use_graphs(CudaRecorder)
            needed += GRAPH_BYTES
        share = needed / card_bytes
    send(wire.Ready(share))

    def report(name: str, amount: float) -> None:
        send(wire.Metric(name, amount))
        send(wire.Metric("cache_bytes", encoder.pipeline.cache.nbytes))

    def reply(result: wire.Done | wire.Vectors | wire.Failed) -> None:
        if isinstance(result, wire.Failed):
            _check_usable(setup.device)
        if not isinstance(result, wire.Done):
            return send(result)
        rows = lender.lend(result.merged.tokens)
        send(wire.Done(result.number, Merged(rows, result.merged.plan)))

    encoder = Encoder(backbone, setup.cache_bytes, report, setup.merger)
    lender = Lender(loans)
    queue = Queue(encoder, reply, embedders, Aside(setup.device) if on_gpu else None)
    last_sign = -math.inf
    while True:
        if time.monotonic() - last_sign > TICK_SECONDS:
            send(wire.Alive())
            last_sign = time.monotonic()
        if queue and inbox.empty():
            queue.step()
            continue
        try:
            message, arrival = inbox.get(timeout=TICK_SECONDS)
        except Empty:
            with torch.inference_mode():
                while inbox.empty() and encoder.pipeline.frames.score_one():
                    send(wire.Alive())
            continue
        if isinstance(message, wire.Cancel):
            queue.remove(message.number)
        else:
            queue.add(message, arrival)
        del message  # its frames


def _check_usable(device: torch.device) -> None:
    """Raises if memory has run out for good, or if a GPU's fault is one that lasts."""
    mmap.mmap(-1, SPARE_BYTES, mmap.MAP_PRIVATE).close()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _listen(file: IO[bytes], inbox: SimpleQueue[tuple[Any, float]]) -> None:
    try:
        while True:
            inbox.put((pickle.load(file), time.perf_counter()))
    finally:
        os._exit(1)  # the API process has gone, or there was no memory for its message


if __name__ == "__main__":
    try:
        main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:]))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for the listener, and for a GPU that may be stuck
