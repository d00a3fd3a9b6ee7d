"""`merge3d serve`: vLLM's server, started in this process with safe defaults."""

import os
import sys
from importlib import import_module

from merge3d_server import MODE, SERVING, allocator

VLLM_VERSION = "0.32"  # the adapters rely on its internals


def main(argv: list[str]) -> None:
    allocator.share_one_heap()
    # vLLM reads these as it is imported.
    plugins = [name for name in os.environ.get("VLLM_PLUGINS", "").split(",") if name]
    os.environ["VLLM_PLUGINS"] = ",".join(dict.fromkeys([*plugins, MODE]))
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_MAX_N_SEQUENCES", "128")  # OpenAI's limit on `n`
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ[SERVING] = "1"
    installed = import_module("vllm").__version__
    if not installed.startswith(f"{VLLM_VERSION}."):
        sys.exit(f"merge3d serve: this needs vLLM {VLLM_VERSION}, and {installed} is installed")

    from merge3d_server.adapters import api as vllm
    from merge3d_server.api.shutdown import faults
    from merge3d_server.flags import parse

    vllm.cli_env_setup()
    args = parse(argv)
    vllm.configure_logging_from_args(args)
    vllm.validate_parsed_serve_args(args)
    vllm.ServeSubcommand.cmd(args)
    if faults:
        sys.exit(f"merge3d serve: {faults[0]}")
