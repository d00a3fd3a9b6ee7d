"""The flags of `merge3d serve`: vLLM's and ours, checked and completed."""

import ipaddress
import os
import sys
from argparse import Namespace
from typing import Any

from pydantic import ValidationError
from transformers import AutoConfig

from merge3d.backbones import CPU_MODEL, GPU_MODEL, family_of
from merge3d.errors import CheckpointError
from merge3d.index.model import Preprocessor
from merge3d.index.objects.detector import DetectorPreprocessor
from merge3d.index.objects.names import read_vocabulary
from merge3d.layers.weights import fingerprint, read_checkpoint
from merge3d.merge.tuned import Merger
from merge3d.options import TUNED, Options
from merge3d_server import ARCHITECTURE, RECURRENT_ARCHITECTURE, allocator
from merge3d_server.adapters.api import (
    FlexibleArgumentParser,
    api_keys,
    current_platform,
    make_arg_parser,
)
from merge3d_server.machine.cpu import cpu_dtype, tune_for_cpu
from merge3d_server.machine.encoders import share_memory
from merge3d_server.machine.gpu_plan import context_length, kv_values_per_token
from merge3d_server.machine.sizes import choose_sizes, value_bytes
from merge3d_server.prompting.template import chat_template
from merge3d_server.settings import Settings

DRAIN_SECONDS = 120
PREFIX_UNIT = 16  # tokens. A recurrent model's blocks hold hundreds
# Or cuDNN's convolutions and Triton's attention would round float32 to TF32's ten bits.
WHOLE_FLOAT32 = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}
_SETTINGS = [name for name in Settings.model_fields if name != "defaults"]
_DEFAULT_OPTIONS = [name for name in Options.model_fields if name != "show"]


def parse(argv: list[str]) -> Namespace:
    """vLLM's arguments, completed. Exits with the reason if they cannot be served."""
    args = _parser().parse_args(argv)
    try:
        _check_exposure(args)
        _complete(args)
    except ValidationError as error:
        fault = error.errors()[0]
        sys.exit(f"merge3d serve: {_flag(str(fault['loc'][0]))}: {fault['msg']}")
    except (ValueError, OSError) as error:
        sys.exit(f"merge3d serve: {error}")
    return args


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> Any:
    parser = FlexibleArgumentParser(prog="merge3d serve", usage="merge3d serve [MODEL] [options]")
    group = parser.add_argument_group("Merge3D")
    fields = Options.model_fields | Settings.model_fields
    for name in (*_DEFAULT_OPTIONS, *_SETTINGS):
        field = fields[name]
        many = {"nargs": "+", "metavar": "NAME"} if field.annotation == list[str] else {}
        switch = {"action": "store_true"} if field.annotation is bool else {}
        flag = "--merge-seed" if name == "seed" else _flag(name)  # vLLM has a --seed
        default = None if name == "method" or name in _SETTINGS else field.default
        stated = field.default not in (None, []) and name in _SETTINGS
        summary = f"{field.description} Usually {field.default}." if stated else field.description
        group.add_argument(flag, default=default, help=summary, **many, **switch)
    group.add_argument(
        "--allow-no-api-key", action="store_true", help="Listen beyond loopback with no key."
    )
    make_arg_parser(parser).set_defaults(
        model=None,
        mm_tensor_ipc=None,
        host="127.0.0.1",
        allowed_origins=[],
        enable_offline_docs=True,
        shutdown_timeout=DRAIN_SECONDS,
    )
    return parser


def _check_exposure(args: Namespace) -> None:
    if args.grpc or os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise ValueError("only vLLM's Python HTTP front end runs the plugin's checks")
    if (args.api_server_count or 1) > 1:
        raise ValueError("--api-server-count must be 1: stored scenes live in one process")
    if not (args.uds or _is_loopback(args.host) or api_keys(args) or args.allow_no_api_key):
        raise ValueError(
            f"--host {args.host} is reachable from other machines: "
            "set --api-key (or VLLM_API_KEY), or pass --allow-no-api-key"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _complete(args: Namespace) -> None:
    on_cpu = current_platform.is_cpu()
    gpus = 0 if on_cpu else current_platform.device_count()
    args.encoder_devices = [_device(name, gpus) for name in args.encoder_devices or ()]
    given = {name: getattr(args, name) for name in _DEFAULT_OPTIONS}
    method = args.method or (TUNED if args.merger else Options().method)
    if args.index_model == "none":
        given["focus"] = given["focus"] or 0
    defaults = Options.parse(given | {"seed": args.merge_seed, "method": method})
    flags = {name: getattr(args, name) for name in _SETTINGS if getattr(args, name) is not None}
    if args.index_model == "none":
        flags["index_model"] = None
    if "none" in (args.index_model, args.detector_model):  # objects need both
        flags["detector_model"] = None
    settings = Settings(defaults=defaults, **flags)
    args.model = args.model_tag or args.model or (CPU_MODEL if on_cpu else GPU_MODEL)
    print(f"merge3d: serving {args.model} on the {'CPU' if on_cpu else 'GPU'}", flush=True)

    config = AutoConfig.from_pretrained(args.model, revision=args.revision, trust_remote_code=False)
    family_of(config).check(settings.geometry, settings.geometry_model)
    layout = family_of(config).layout(config, settings.max_frame_tokens)
    if on_cpu and args.dtype == "auto":
        args.dtype = str(cpu_dtype()).removeprefix("torch.")
    settings = choose_sizes(args, settings, config, layout)
    vars(args).update(settings.model_dump(include=set(_SETTINGS)))
    settings.options({}, layout)  # the defaults must be ones that a request could ask for
    if args.merger:
        tensors = read_checkpoint(args.model, revision=args.revision, cache_dir=args.download_dir)
        Merger.load(args.merger, fingerprint(tensors))
    if settings.index_model:
        try:
            Preprocessor(settings.index_model)
        except CheckpointError as error:
            raise ValueError(f"{error}. Give --index-model another, a folder, or none") from None
    if settings.detector_model:
        try:
            DetectorPreprocessor(settings.detector_model)
            read_vocabulary(settings.vocabulary)
        except CheckpointError as error:
            raise ValueError(f"{error}. Give --detector-model another, or none") from None
        except (OSError, UnicodeError) as error:
            raise ValueError(f"--vocabulary cannot be read: {error}") from None
    args.chat_template = chat_template(args, layout)
    architecture = ARCHITECTURE
    if family_of(config).recurrent:
        architecture = RECURRENT_ARCHITECTURE
        if args.enable_prefix_caching is not False:
            args.enable_prefix_caching = True
            args.prefix_match_unit = args.prefix_match_unit or PREFIX_UNIT
    ours = {
        "merge3d": settings.model_dump_json(),
        "architectures": [architecture, *config.architectures],
    }
    args.hf_overrides = args.hf_overrides | ours
    args.api_server_count = None if args.headless else 1
    args.max_model_len = args.max_model_len or context_length(config, layout, settings.max_frames)
    if on_cpu:
        tune_for_cpu(args, kv_values_per_token(config) * value_bytes(args))
    else:
        allocator.keep_freed_memory()  # a GPU waits for the host, so here too
        for name, value in WHOLE_FLOAT32.items() if value_bytes(args) == 4 else ():
            os.environ.setdefault(name, value)
    share_memory(args, on_cpu)


def _device(name: str, gpus: int) -> str:
    known = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if (device := "cuda:0" if name == "cuda" else name) not in known:
        raise ValueError(
            f"--encoder-devices: there is no {name}; the devices are {', '.join(known)}"
        )
    return device
