"""The encoder processes' devices, and the memory that they share with the engine."""

import os
from argparse import Namespace
from typing import Any

import torch

from merge3d.layers.weights import fingerprint, read_checkpoint
from merge3d.merge.tuned import Merger
from merge3d.meter import Report
from merge3d_server.adapters.api import available_cpu_count, engine_gpus, engine_ranks
from merge3d_server.encoding.buffers import SHARED_BYTES
from merge3d_server.encoding.pool import Pool
from merge3d_server.encoding.wire import Setup
from merge3d_server.machine.cpu import cpu_dtype
from merge3d_server.settings import MB, Settings


def share_memory(args: Namespace, on_cpu: bool) -> None:
    """The engine maps the encoders' buffers. vLLM allows that only where it has one worker."""
    spawns = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn"
    possible = spawns and not on_cpu and engine_ranks(args) == 1
    args.mm_tensor_ipc = args.mm_tensor_ipc or ("torch_shm" if possible else "direct_rpc")
    if args.mm_tensor_ipc == "torch_shm":
        os.environ.setdefault("VLLM_MSGPACK_ZERO_COPY_THRESHOLD", str(SHARED_BYTES))


def start_encoders(config: Any, report: Report) -> Pool:
    """One process on each device. vLLM's share of a card shrinks by what they need of it."""
    model, parallel = config.model_config, config.parallel_config
    ranks = parallel.world_size * parallel.data_parallel_size_local
    gpus = engine_gpus(parallel.assigned_physical_gpu_ids, ranks)
    settings = Settings.of(model)
    devices = list(map(torch.device, settings.encoder_devices)) or gpus[:1] or [torch.device("cpu")]
    hub = {"revision": model.revision, "cache_dir": config.load_config.download_dir}
    beside_gpu = model.dtype if model.dtype == cpu_dtype() else torch.float32
    merger = None
    if settings.merger:  # read once, so that an encoder that restarts gets the same
        tensors = read_checkpoint(model.model, **hub, token=model.hf_token)
        merger = Merger.load(settings.merger, fingerprint(tensors))
    setups = [
        Setup(
            model.model,
            hub | {"token": model.hf_token},
            model.hf_config,
            settings.parts(),
            merger,
            device,
            dtype=beside_gpu if gpus and device.type == "cpu" else model.dtype,
            threads=max(1, available_cpu_count() // len(devices)),
            cache_bytes=settings.encoder_cache_mb * MB // len(devices),
            max_frames=settings.max_frames,
            compiled=device.type == "cuda" and not model.enforce_eager,
            batch=settings.encoder_batch if device.type == "cuda" else 1,
            hang_seconds=settings.hang_seconds,
            index_model=settings.index_model,
            detector_model=settings.detector_model,
        )
        for device in devices
    ]
    pool = Pool(setups, settings.merged_cache_mb * MB, report)
    needs = [
        (w.setup.device, w.ready.result()) for w in list(pool.handles) if w.setup.device in gpus
    ]
    for gpu, ready in needs:  # if too little is left, vLLM's own error does not say why
        print(
            f"merge3d: an encoder takes {ready.gpu_share:.0%} of {gpu}. To leave the language "
            "model more, lower --max-frames or --encoder-cache-mb",
            flush=True,
        )
    config.cache_config.gpu_memory_utilization = engine_share(
        config.cache_config.gpu_memory_utilization, [(gpu, ready.gpu_share) for gpu, ready in needs]
    )
    return pool


def engine_share(whole: float, needs: list[tuple[torch.device, float]]) -> float:
    """What is left of the server's share of each card, on the card where the encoders need most."""
    taken = max((sum(n for other, n in needs if other == gpu) for gpu, _ in needs), default=0)
    if taken >= whole:
        raise ValueError(
            f"the encoders need {taken:.0%} of the GPU, and --gpu-memory-utilization is {whole}: "
            "lower --max-frames, or give them another card with --encoder-devices"
        )
    return whole - taken
