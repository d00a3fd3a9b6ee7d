"""The ways that vLLM can run a model, as flags and variables. Each works on a CPU too."""

import json
import os
from pathlib import Path

import torch

from tests.support.servers import MERGE3D, Server

_V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
_V2_PATH = [
    str(Path(__file__).with_name("v2_on_cpu")),
    *os.environ.get("PYTHONPATH", "").split(":"),
]
_V2_ON_A_CPU = {"PYTHONPATH": ":".join(filter(None, _V2_PATH)), "TRITON_INTERPRET": "1"}
_TWO_RANKS_ON_A_CPU = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
_NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1})
# Flags, and what a CPU needs beside them. On a GPU every mode but the first has CUDA graphs.
MODES: dict[str, tuple[list[object], dict[str, str]]] = {
    "eager": (["--enforce-eager"], {}),
    "V2 runner, async scheduling": (["--async-scheduling"], _V2 | _V2_ON_A_CPU),
    "compiled": (["-cc.mode=3"], {}),
    "tensor parallel": (["--tensor-parallel-size", 2], _TWO_RANKS_ON_A_CPU),
    "pipeline parallel": (["--pipeline-parallel-size", 2], _TWO_RANKS_ON_A_CPU),
    "n-gram speculation": (["--speculative-config", _NGRAM], {}),
}


def possible(mode: str) -> bool:
    return "parallel" not in mode or torch.cuda.device_count() != 1


def engine(model: object, mode: str, dtype: str = "float32", *more: str) -> Server:
    flags, on_a_cpu = MODES[mode]
    flags = [*flags, *more, "--dtype", dtype, "--max-frames", 4, "--max-model-len", 1024]
    flags += ["--max-num-batched-tokens", 97, "--max-num-seqs", 8, "--index-model", "none"]
    env = {} if torch.cuda.is_available() else on_a_cpu
    return Server([MERGE3D, "serve", model, *flags], env, timeout=1800)
