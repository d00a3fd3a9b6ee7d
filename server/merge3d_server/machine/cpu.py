"""The engine's threads, kernels and cache on a CPU."""

import os
from argparse import Namespace

import psutil
import torch

from merge3d_server import BLOCKTIME, allocator
from merge3d_server.adapters.api import available_cpu_count, get_cgroup_memory_limit

CPU_CACHED_TOKENS = 65_536
SMALL_MACHINE_CORES = 8
# OpenMP's threads spin for milliseconds by default. If an encoder holds their partner's core
# meanwhile, both processes become six times slower.
ENGINE_SPINS = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "100us"}  # GNU's, and Intel's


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


def tune_for_cpu(args: Namespace, token_bytes: int) -> None:
    """`token_bytes` is what one token takes of the KV cache."""
    for name, value in (cpu_environment() | ENGINE_SPINS).items():
        os.environ.setdefault(name, value)
    os.environ[BLOCKTIME] = os.environ["KMP_BLOCKTIME"]
    if args.compilation_config.mode is None:
        args.enforce_eager = True  # compiling takes minutes and a C++ compiler
    if args.worker_cls == "auto":
        args.worker_cls = "merge3d_server.engine.cpu_worker.CpuWorker"
    if not (args.scheduler_cls or args.async_scheduling or args.long_prefill_token_threshold):
        args.scheduler_cls = "merge3d_server.engine.cpu_scheduler.CpuScheduler"
    if args.block_size is None:
        args.block_size = 32  # a merged scene is often shorter than vLLM's 128-token block
    if args.kv_cache_memory_bytes is None:
        free = psutil.virtual_memory().available
        affordable = min(free, get_cgroup_memory_limit() or free) // 8 // token_bytes
        tokens = max(min(CPU_CACHED_TOKENS, affordable), args.max_model_len)
        args.kv_cache_memory_bytes = token_bytes * (tokens + 256)
