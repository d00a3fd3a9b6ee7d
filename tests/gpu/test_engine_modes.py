"""Parity under what vLLM does by default on CUDA, and under its ways of spreading a model."""

import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoProcessor

from merge3d.backbones import CPU_MODEL
from merge3d.layers.weights import read_checkpoint
from tests.support.calls import chat, user
from tests.support.engines import MODES, engine, possible
from tests.support.parity import FIRST, SIXTEEN_BIT_LIMIT, check, check_together, first_token_error

pytestmark = pytest.mark.server
V2 = "V2 runner, async scheduling"


def modes(fast=()):
    skip = pytest.mark.skip(reason="this needs two GPUs, or none")
    return [
        pytest.param(
            mode, marks=[pytest.mark.slow] * (mode not in fast) + [skip] * (not possible(mode))
        )
        for mode in MODES
        if mode != "eager"
    ]


def assert_in_use(server, mode):
    if mode == V2:
        assert "Using V2 Model Runner" in server.log()
    elif "parallel" in mode:
        assert len(server.named("Worker")) == 2
    elif "speculation" in mode:
        assert server.metrics()["vllm:spec_decode_num_draft_tokens_total"] > 0
    else:
        assert re.search("torch.compile took|Warming up model for the compilation", server.log())
    assert len(server.named("Encoder")) == 1


@pytest.mark.parametrize("mode", modes(fast=[V2]))
def test_vgllm(tiny_path, mode):
    with engine(tiny_path, mode) as server:
        check_together(server, ["b", "a_merge30", "a_merge10"] if mode == V2 else FIRST)
        for _ in range(2):  # the second time from the prefix cache
            check(server, "a_merge10")
        assert_in_use(server, mode)


def with_even_heads(folder):
    """SmolVLM2's 15 heads cannot be halved. This is the same function, with each head twice."""
    AutoProcessor.from_pretrained(CPU_MODEL).save_pretrained(folder)
    config, tensors = (
        AutoConfig.from_pretrained(CPU_MODEL),
        read_checkpoint(CPU_MODEL),
    )
    config.text_config.num_attention_heads, config.text_config.num_key_value_heads = 30, 10
    config.save_pretrained(folder)
    for name, x in tensors.items():
        if re.search(r"text_model.*[qkv]_proj", name):
            tensors[name] = torch.cat([x, x])
        elif re.search(r"text_model.*o_proj", name):
            tensors[name] = torch.cat([x / 4, 3 * x / 4], dim=1)
    save_file(tensors, folder / "model.safetensors")
    return folder


def check_smolvlm(server, reference, views, retentions, tolerance=1e-3):
    for retention in retentions:
        for question in ("What color is the sofa?", "Say: a red sofa, a red sofa, a red sofa"):
            messages = [user("Look.", views[0], " And then: ", *views[1:], question)]
            completion = chat(server, messages, 8, retention=retention, method="merge3d")
            reference.check(completion, messages, retention, tolerance)


@pytest.mark.parametrize("mode", modes())
def test_smolvlm(reference, views, mode, tmp_path):
    model = with_even_heads(tmp_path) if mode == "tensor parallel" else CPU_MODEL
    with engine(model, mode) as server:
        check_smolvlm(server, reference, views, [0.3] if mode == V2 else [1, 0.3])
        assert_in_use(server, mode)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_vgllm_in_16_bits(tiny_path, dtype):
    with engine(tiny_path, "eager", dtype) as server:
        assert max(first_token_error(server, case) for case in "abcd") < SIXTEEN_BIT_LIMIT


@pytest.mark.slow
def test_smolvlm_in_bfloat16(reference, views):
    """Unmerged: rounding may choose other tokens to keep."""
    with engine(CPU_MODEL, "eager", "bfloat16") as server:
        check_smolvlm(server, reference, views, [1], tolerance=0.5)
