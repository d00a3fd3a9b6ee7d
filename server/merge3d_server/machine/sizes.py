"""The stores and the largest scene, fitted to this machine and model."""

import math
from argparse import Namespace
from typing import Any

import torch

from merge3d.backbones import family_of
from merge3d.backbones.layout import Layout
from merge3d_server.adapters.api import (
    chosen_gpus,
    current_platform,
    engine_gpus,
    engine_ranks,
    get_cgroup_memory_limit,
)
from merge3d_server.machine import gpu_plan
from merge3d_server.settings import MB, Settings

MERGED_SHARE = 8  # merged tokens get at least one part in this many of the encoder cache's size
MERGED_SCENES = 2  # and by default, room for this many of the largest scene


def choose_sizes(args: Namespace, settings: Settings, config: Any, layout: Layout) -> Settings:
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
        largest = gpu_plan.rows_bytes(config, layout, settings.max_frames, value_bytes(args))
        merged_mb = max(merged_mb, math.ceil(share * MERGED_SCENES * largest / MB))
    return settings.model_copy(update={"merged_cache_mb": merged_mb} | given)


def _plan_for_gpus(
    args: Namespace, settings: Settings, config: Any, layout: Layout
) -> gpu_plan.Sizes:
    engine = engine_gpus(chosen_gpus(args), engine_ranks(args))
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
        indexes=bool(settings.index_model),
        detects=bool(settings.detector_model),
        value_bytes=value_bytes(args),
        weight_bits=gpu_plan.weight_bits(config, args.quantization),
        offloaded_bytes=math.inf if args.offload_group_size else offloaded,
        shards=args.tensor_parallel_size * args.pipeline_parallel_size,
        utilization=args.gpu_memory_utilization,
        max_model_len=args.max_model_len,
        kv_value_bytes=1 if "8" in args.kv_cache_dtype else None,
        kv_cache_bytes=args.kv_cache_memory_bytes,
    )
    given = settings.model_dump(include=set(gpu_plan.Sizes._fields), exclude_unset=True)
    return deployment.choose(cards, given, settings.defaults.keyframes or 1)


def value_bytes(args: Namespace) -> int:
    return 4 if args.dtype in ("float", "float32") else 2
