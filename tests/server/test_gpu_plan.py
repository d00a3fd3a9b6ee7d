"""What `merge3d serve` chooses for cards of each size. No GPU is needed to work that out."""

import json
import math
import os
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from merge3d.backbones import VGLLM
from merge3d_server import allocator, machine
from merge3d_server.adapters.api import current_platform
from merge3d_server.flags import parse
from merge3d_server.machine import gpu_plan
from merge3d_server.machine.gpu_plan import GB, Card, Deployment, Sizes
from merge3d_server.settings import MB
from tests.support.kit import KIT, read_manifest
from tests.support.qwen import config_of, write_qwen

# What cards of each nominal size report, in GiB: a T4, an L4, an L40S and an H100.
CARDS = {16: 15.0, 24: 22.5, 48: 45.0, 80: 79.6}
FULL_SIZE = KIT / "models/vgllm-4b"


@pytest.fixture(scope="module")
def default_model():
    config = AutoConfig.from_pretrained(FULL_SIZE)
    return Deployment(config, VGLLM.layout(config), vggt=True)


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    """Full-size configs beside tiny weights, which `parse` does not read."""
    vgllm, qwen = checkpoint(), write_qwen(tmp_path_factory.mktemp("qwen"), "qwen3_vl")
    tiny = json.loads((vgllm / "config.json").read_text())
    ids = {name: value for name, value in tiny.items() if name.endswith("_token_id")}
    full = json.loads((FULL_SIZE / "config.json").read_text())
    (vgllm / "config.json").write_text(json.dumps(full | ids))
    large = config_of("8B")
    large.architectures = ["Qwen3VLForConditionalGeneration"]
    large.save_pretrained(qwen)
    return {"vgllm": str(vgllm), "qwen": str(qwen)}


@pytest.fixture
def on_cards(monkeypatch, folders):
    """`parse`, on a machine that reports these cards."""

    def parse_on(sizes, model, *flags):
        facts = {
            "is_cpu": lambda: False,
            "device_count": lambda: len(sizes),
            "get_device_total_memory": lambda index=0: CARDS[sizes[index]] * GB,
            "visible_device_id_to_physical_device_id": lambda index: index,
        }
        for name, fact in facts.items():
            monkeypatch.setattr(current_platform, name, fact)
        monkeypatch.setattr(allocator, "keep_freed_memory", lambda: None)
        monkeypatch.setattr(machine.sizes, "get_cgroup_memory_limit", lambda: None)
        with patch.dict(os.environ):
            return parse([folders[model], *flags])

    return parse_on


def plan_of(args):
    return Sizes(args.max_frames, args.encoder_batch, args.encoder_cache_mb)


def test_the_estimate_agrees_with_what_an_h200_measured(default_model):
    assert default_model.encoder_bytes(Sizes(64, 32, 0)) / GB == pytest.approx(15.7, rel=0.05)


def test_parameters_are_counted_from_the_config(default_model):
    shapes = read_manifest(FULL_SIZE / "manifest.json")
    true = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("model."))
    assert sum(gpu_plan.language_parameters(default_model.config)) == pytest.approx(true, rel=0.01)
    for kind in "8B", "qwen3_vl_moe":
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(config := config_of(kind))
        true = model.num_parameters() - model.model.visual.num_parameters()
        assert sum(gpu_plan.language_parameters(config)) == pytest.approx(true, rel=0.01)


@pytest.mark.parametrize(
    ("size", "wanted"),
    [(24, Sizes(32, 8, 1024)), (48, Sizes(64, 32, 2048)), (80, Sizes(64, 32, 2048))],
)
def test_the_default_model_on_each_card(on_cards, capsys, size, wanted):
    args = on_cards([size], "vgllm")
    assert plan_of(args) == wanted and str(wanted) in capsys.readouterr().out
    assert args.max_model_len == wanted.max_frames * (324 + 16) + 8192


def test_where_nothing_fits_it_says_what_would(on_cards):
    with pytest.raises(SystemExit, match=r"15 GB.*a card of 1\d GB.*fp8.*--encoder-devices cuda:1"):
        on_cards([16], "vgllm")
    assert on_cards([16], "vgllm", "--quantization", "fp8").max_frames >= 8
    assert on_cards([16, 16], "vgllm", "--encoder-devices", "cuda:1").max_frames == 64
    with pytest.raises(SystemExit, match=r"What would.*--max-frames 32 --encoder-batch 8"):
        on_cards([24], "vgllm", "--max-frames", "200")


def test_the_operators_flags_hold(on_cards):
    assert plan_of(on_cards([80], "vgllm", "--encoder-cache-mb", "99")) == (64, 32, 99)
    assert on_cards([24], "vgllm", "--keyframes", "40").max_frames == 40
    assert plan_of(on_cards([16], "vgllm", *str(Sizes(4, 1, 0)).split())) == (4, 1, 0)


def test_a_larger_card_never_gets_a_worse_plan(default_model):
    ranks = [
        gpu_plan.CHOICES.index(default_model.choose([Card(n * GB)], {})) for n in range(20, 150)
    ]
    assert ranks == sorted(ranks, reverse=True)


def test_a_follow_up_on_the_largest_exact_qwen_scene_fits_the_merged_cache(on_cards):
    args = on_cards([80], "qwen")
    assert args.merged_cache_mb * MB > 1.1 * args.max_frames * 512 * 4 * 4096 * 2


@pytest.mark.parametrize(
    ("stated", "bits"),
    [
        (None, None),
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "awq", "bits": 4}, 4),
        ({"config_groups": {"all": {"weights": {"num_bits": 8}}}}, 8),
    ],
)
def test_quantised_checkpoints(stated, bits):
    config = config_of("qwen3_vl")
    config.quantization_config = stated
    assert gpu_plan.weight_bits(config, None) == bits
