"""Engine settings for this machine and model, wherever the operator gave none."""

import os
from argparse import Namespace
from typing import Any

import psutil
import torch

from merge3d.backbones.base import Layout
from merge3d_server.settings import Settings

TEXT_TOKENS = 8192  # room for the conversation beside the largest scene
TOKENS_BETWEEN_FRAMES = 16
CPU_CACHED_TOKENS = 65_536
SMALL_MACHINE_CORES = 8


def context_length(config: Any, layout: Layout, settings: Settings) -> int:
    scene = settings.max_frames * (layout.tokens(layout.side) + TOKENS_BETWEEN_FRAMES)
    return min(scene + TEXT_TOKENS, config.get_text_config().max_position_embeddings)


def cpu_environment() -> dict[str, str]:
    # Without these glibc hands each large activation back to the kernel, and faults it in again.
    environment = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
    # oneDNN and PyTorch each keep 1,024 kernels, one per shape, which comes to about 500 MB.
    environment |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
    if len(psutil.Process().cpu_affinity()) <= SMALL_MACHINE_CORES:
        # Use every core, and run the worker inside the engine's process, which saves polling.
        environment |= {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return environment


def tune_for_cpu(args: Namespace, config: Any) -> None:
    for name, value in cpu_environment().items():
        os.environ.setdefault(name, value)
    if args.dtype == "auto":
        # Emulated bfloat16 is hundreds of times slower, and float32 weights are never rounded.
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        args.dtype = "bfloat16" if native and config.dtype == torch.bfloat16 else "float32"
    if args.compilation_config.mode is None:
        args.enforce_eager = True  # compiling takes minutes and a C++ compiler
    if args.worker_cls == "auto":
        args.worker_cls = "merge3d_server.engine.cpu_worker.Worker"
    if args.block_size is None:
        args.block_size = 32  # a merged scene is often shorter than vLLM's 128-token block
    if args.kv_cache_memory_bytes is None:
        text = config.get_text_config()
        width = text.num_key_value_heads * text.hidden_size // text.num_attention_heads
        token = 2 * text.num_hidden_layers * width * (4 if args.dtype.startswith("float32") else 2)
        affordable = min(CPU_CACHED_TOKENS, psutil.virtual_memory().available // 8 // token)
        args.kv_cache_memory_bytes = token * (max(affordable, args.max_model_len) + 256)
