"""How the encoders and the engine share this machine, wherever the operator has not said."""

import math
import os
from argparse import Namespace
from typing import Any

import psutil
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.torch_utils import available_cpu_count

from merge3d.backbones import family_of
from merge3d.backbones.layout import Layout
from merge3d.layers.weights import fingerprint, read_checkpoint
from merge3d.merge.tuned import Merger
from merge3d.meter import Report
from merge3d_server import BLOCKTIME, allocator, gpu_plan
from merge3d_server.encoding.buffers import SHARED_BYTES
from merge3d_server.encoding.pool import Pool
from merge3d_server.encoding.wire import Setup
from merge3d_server.settings import MB, Settings

CPU_CACHED_TOKENS = 65_536
SMALL_MACHINE_CORES = 8
# OpenMP's threads spin for milliseconds by default. If an encoder holds their partner's core
# meanwhile, both processes become six times slower.
ENGINE_SPINS = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "100us"}  # GNU's, and Intel's
MERGED_SHARE = 8  # merged tokens get at least one part in this many of the encoder cache's size
MERGED_SCENES = 2  # and by default, room for this many of the largest scene
_RANKS = [f"{kind}_parallel_size" for kind in ("tensor", "pipeline", "data", "prefill_context")]


def choose_sizes(args: Namespace, settings: Settings, config: Any, layout: Layout) -> Settings:
    """The settings, with the stores and the largest scene fitted to this machine and model."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    share = min(1, (get_cgroup_memory_limit() or 2**34) / 2**34)  # in a container under 16 GB
    stores = "encoder_cache_mb", "frame_cache_mb", "scene_store_mb"
    chosen = {name: int(share * getattr(settings, name)) for name in stores}
    if not current_platform.is_cpu():
        plan = _plan_for_gpus(args, settings, config, layout)
        print(f"merge3d: to fit the GPU, it runs with {plan}", flush=True)
        chosen |= plan._asdict()
    settings = settings.model_copy(update=chosen | given)
    merged_mb = settings.encoder_cache_mb // MERGED_SHARE
    if "encoder_cache_mb" not in given:  # the operator is not saving memory
        largest = gpu_plan.rows_bytes(config, layout, settings.max_frames, _value_bytes(args))
        merged_mb = max(merged_mb, math.ceil(share * MERGED_SCENES * largest / MB))
    return settings.model_copy(update={"merged_cache_mb": merged_mb} | given)


def _plan_for_gpus(
    args: Namespace, settings: Settings, config: Any, layout: Layout
) -> gpu_plan.Plan:
    ranks = math.prod(getattr(args, name) for name in _RANKS)
    engine = engine_gpus(EngineArgs._resolve_device_ids(args), ranks)
    encoders = list(map(torch.device, settings.encoder_devices)) or engine[:1]
    cards = [
        gpu_plan.Card(
            current_platform.get_device_total_memory(gpu.index), gpu in engine, encoders.count(gpu)
        )
        for gpu in dict.fromkeys([*engine, *encoders])
        if gpu.type == "cuda"
    ]
    offloaded = args.cpu_offload_gb * gpu_plan.GB
    deployment = gpu_plan.Deployment(
        config,
        layout,
        vggt=bool(family_of(config).fused) or settings.geometry == "vggt",
        value_bytes=_value_bytes(args),
        weight_bits=gpu_plan.weight_bits(config, args.quantization),
        offloaded_bytes=math.inf if args.offload_group_size else offloaded,
        shards=args.tensor_parallel_size * args.pipeline_parallel_size,
        utilization=args.gpu_memory_utilization,
        max_model_len=args.max_model_len,
        kv_value_bytes=1 if "8" in args.kv_cache_dtype else None,
        kv_cache_bytes=args.kv_cache_memory_bytes,
    )
    given = settings.model_dump(include=set(gpu_plan.Plan._fields), exclude_unset=True)
    return deployment.choose(cards, given, settings.defaults.keyframes or 1)


def _value_bytes(args: Namespace) -> int:
    return 4 if args.dtype in ("float", "float32") else 2


def cpu_environment() -> dict[str, str]:
    environment = dict(allocator.VARIABLES)
    # oneDNN and PyTorch each keep 1,024 kernels, one per shape, which comes to about 500 MB.
    environment |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
    if (cores := available_cpu_count()) <= SMALL_MACHINE_CORES:
        # Use every core, and run the worker inside the engine's process, which saves polling.
        environment |= {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if cores < len(os.sched_getaffinity(0)):  # vLLM would bind a thread to each of the host's cores
        environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(cores)}
    return environment


def cpu_dtype() -> torch.dtype:
    """Emulated bfloat16 is hundreds of times slower than float32."""
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if native else torch.float32


def tune_for_cpu(args: Namespace, config: Any) -> None:
    for name, value in (cpu_environment() | ENGINE_SPINS).items():
        os.environ.setdefault(name, value)
    os.environ[BLOCKTIME] = os.environ["KMP_BLOCKTIME"]
    if args.compilation_config.mode is None:
        args.enforce_eager = True  # compiling takes minutes and a C++ compiler
    if args.worker_cls == "auto":
        args.worker_cls = "merge3d_server.engine.cpu_worker.Worker"
    if not (args.scheduler_cls or args.async_scheduling or args.long_prefill_token_threshold):
        args.scheduler_cls = "merge3d_server.engine.cpu_scheduler.Scheduler"
    if args.block_size is None:
        args.block_size = 32  # a merged scene is often shorter than vLLM's 128-token block
    if args.kv_cache_memory_bytes is None:
        token = gpu_plan.kv_values_per_token(config) * _value_bytes(args)
        free = psutil.virtual_memory().available
        affordable = min(free, get_cgroup_memory_limit() or free) // 8 // token
        tokens = max(min(CPU_CACHED_TOKENS, affordable), args.max_model_len)
        args.kv_cache_memory_bytes = token * (tokens + 256)


def share_memory(args: Namespace, on_cpu: bool) -> None:
    """The engine maps the encoders' buffers. vLLM allows that only where it has one worker."""
    spawns = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn"
    possible = spawns and not on_cpu and all(getattr(args, name) == 1 for name in _RANKS)
    args.mm_tensor_ipc = args.mm_tensor_ipc or ("torch_shm" if possible else "direct_rpc")
    if args.mm_tensor_ipc == "torch_shm":
        os.environ.setdefault("VLLM_MSGPACK_ZERO_COPY_THRESHOLD", str(SHARED_BYTES))


def engine_gpus(chosen: list[int] | None, count: int) -> list[torch.device]:
    """Those whose physical ids were `chosen`, or the first ones, as this process numbers them."""
    if current_platform.is_cpu():
        return []
    physical = current_platform.visible_device_id_to_physical_device_id
    visible = [physical(index) for index in range(current_platform.device_count())]
    chosen = chosen or visible[:count]
    return [torch.device("cuda", visible.index(gpu)) for gpu in chosen]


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
        )
        for device in devices
    ]
    pool = Pool(setups, settings.merged_cache_mb * MB, report)
    needs = [
        (w.setup.device, w.ready.result()) for w in list(pool.workers) if w.setup.device in gpus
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
