"""A fingerprint of everything about a server that could change an answer."""

import json
import re
from argparse import Namespace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from merge3d_server.adapters.api import current_platform, vllm_version
from merge3d_server.machine.cpu import cpu_dtype

# Flags that change no answer: addresses, secrets, logs and sizes of stores.
_NEUTRAL = re.compile(
    r"host|uds|.*port|api_key|hf_token|hf_overrides|ssl_.*|allow.*|.*(?<![a-z])log(_.*)?"
    r"|.*_mb|scene_dir|.*_seconds|shutdown_timeout|kv_cache_memory_bytes"
)


def setup_of(args: Namespace, model: Any) -> str:
    """Of the flags, the files, the libraries and the devices. An unknown flag counts."""
    flags = {name: value for name, value in vars(args).items() if not _NEUTRAL.fullmatch(name)}
    overrides = {name: value for name, value in args.hf_overrides.items() if name != "merge3d"}
    named = (
        model.model,
        model.tokenizer,
        args.geometry_model,
        args.index_model,
        args.detector_model,
        args.vocabulary,
        args.merger,
        args.generation_config,
    )
    stamps = [_stamps(Path(name)) for name in named if name]
    commit = getattr(model.hf_config, "_commit_hash", None)
    libraries = [vllm_version, *map(version, ("merge3d", "torch", "transformers"))]
    devices = [torch.backends.cpu.get_cpu_capability(), str(cpu_dtype())]
    if not current_platform.is_cpu():
        devices += map(current_platform.get_device_name, range(current_platform.device_count()))
    facts = [flags, overrides, stamps, commit, str(model.dtype), libraries, devices]
    return sha256(json.dumps(facts, default=_as_json).encode()).hexdigest()[:16]


def _stamps(path: Path) -> list[tuple[str, int, int]]:
    """Of a local file, or of a folder's files. A hub's name has none."""
    files = [file for file in (path, *sorted(path.glob("*"))) if file.is_file()]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _as_json(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, set) else str(value)
