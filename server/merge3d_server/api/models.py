"""What the server offers: its model at a few ratios, and its limits."""

import json
import re
from argparse import Namespace
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import vllm
from fastapi import APIRouter, Request
from pydantic import Field
from vllm.platforms import current_platform

from merge3d.media.limits import Limits
from merge3d.options import METHODS, TUNED
from merge3d_server.api.errors import ERRORS
from merge3d_server.machine import cpu_dtype

router = APIRouter(prefix="/v1", responses=ERRORS)
RATIOS = 0.5, 0.3, 0.1
# Flags that change no answer: addresses, secrets, logs and sizes of stores.
_NEUTRAL = re.compile(
    r"host|uds|.*port|api_key|hf_token|hf_overrides|ssl_.*|allow.*|.*(?<![a-z])log(_.*)?"
    r"|.*_mb|scene_dir|.*_seconds|shutdown_timeout|kv_cache_memory_bytes"
)


class Offer(Limits):
    max_body_mb: int
    methods: list[str] = Field(description="The default comes first.")
    setup: str = Field(description="Changes with any setting that could change an answer.")
    box: str = Field(description="How the model says where something is: bbox_2d or bbox_3d.")


def setup_of(args: Namespace, model: Any) -> str:
    """Of the flags, the files, the libraries and the devices. An unknown flag counts."""
    flags = {name: value for name, value in vars(args).items() if not _NEUTRAL.fullmatch(name)}
    overrides = {name: value for name, value in args.hf_overrides.items() if name != "merge3d"}
    named = model.model, model.tokenizer, args.geometry_model, args.merger, args.generation_config
    stamps = [_stamps(Path(name)) for name in named if name]
    commit = getattr(model.hf_config, "_commit_hash", None)
    libraries = [vllm.__version__, *map(version, ("merge3d", "torch", "transformers"))]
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


@router.get("/models")
async def models(request: Request) -> Any:
    """OpenAI's list. The names `NAME@ratio` are for front ends that can only choose a model."""
    listed = await request.app.state.openai_serving_models.show_available_models()
    plain = listed.data[0]
    listed.data += [plain.model_copy(update={"id": f"{plain.id}@{ratio}"}) for ratio in RATIOS]
    return listed.model_dump()


@router.get("/limits")
async def limits(request: Request) -> Offer:
    """What a client can check before it uploads."""
    intake = request.app.state.intake
    values = intake.settings.model_dump() | {"max_scene_frames": intake.settings.most_frames}
    tuned = [TUNED] if intake.settings.merger else []
    methods = list(dict.fromkeys([intake.settings.defaults.method, *tuned, *METHODS]))
    return Offer(**values, methods=methods, box=intake.layout.box, setup=request.app.state.setup)
