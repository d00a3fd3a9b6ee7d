"""What `merge3d serve` chooses and refuses, on vLLM's real configuration code."""

import json
import os
from unittest.mock import patch

import pytest
import torch
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from merge3d.backbones import CPU_MODEL
from merge3d_server.flags import parse
from merge3d_server.machine import cpu, sizes
from merge3d_server.machine.encoders import engine_share
from merge3d_server.machine.setup import setup_of
from merge3d_server.serve import main
from tests.vgllm.make_checkpoint import CHAT_TEMPLATE


@pytest.fixture(autouse=True)
def environment():
    with patch.dict(os.environ, VLLM_API_KEY=""):
        yield


@pytest.mark.skipif(not current_platform.is_cpu(), reason="a GPU's default is a large download")
@pytest.mark.parametrize(("native", "dtype"), [(False, "float32"), (True, "bfloat16")])
def test_defaults_on_a_cpu(capsys, monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    args = parse([])
    assert (args.model, args.dtype) == (CPU_MODEL, dtype)
    assert (args.host, args.port) == ("127.0.0.1", 8000)
    assert f"serving {CPU_MODEL} on the CPU" in capsys.readouterr().out
    assert os.environ["KMP_BLOCKTIME"] and os.environ["GOMP_SPINCOUNT"]


@pytest.mark.parametrize("version", ["0.31.2", "0.320.0", "0.36.0"])
def test_another_vllm_is_refused(monkeypatch, version):
    monkeypatch.setattr("vllm.__version__", version)
    with pytest.raises(SystemExit, match=f"needs vLLM 0.32, and {version} is installed"):
        main([])


def test_the_set_up_changes_with_whatever_could_change_an_answer(checkpoint, monkeypatch):
    def setup(*flags):
        args = parse([str(folder), *flags])
        return setup_of(args, AsyncEngineArgs.from_cli_args(args).create_model_config())

    folder = checkpoint()
    usual = setup()
    assert setup("--port", "9", "--api-key", "secret", "--scene-dir", "elsewhere") == usual
    changed = [
        setup("--quantization", "compressed-tensors"),
        setup("--chat-template", "Hello. " + CHAT_TEMPLATE),
        setup("--kv-cache-dtype", "fp8"),
        setup("--override-generation-config", '{"repetition_penalty": 2}'),
    ]
    os.utime(folder / "model.safetensors", (0, 0))
    changed.append(setup())
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    changed.append(setup())
    assert len({usual, *changed}) == 7


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--host", "0.0.0.0"], "--allow-no-api-key"),
        (["--host", ""], "--api-key"),
        (["--retention", "30"], r"retention must be a number in \(0, 1\]"),
        (["--max-frames", "0"], "--max-frames"),
        (["--index-model", "facebook/dinov2-small"], "index model.*cannot be loaded.*or none"),
        (["--detector-model", "google/siglip-base-patch16-224"], "detector.*not OWL-ViT.*or none"),
        (["--vocabulary", "absent.txt"], "--vocabulary cannot be read"),
        (["--index-model", "none", "--focus", "2"], "focus needs an index"),
        (["--api-server-count", "2"], "stored scenes"),
        (["--encoder-devices", "cpu", "cuda:99"], "no cuda:99; the devices are cpu"),
        (["--chat-template", "{{ messages[0].role }}"], "marks 0 of 2 frames.*--chat-template"),
    ],
)
def test_bad_flags(tiny_path, flags, reason):
    with pytest.raises(SystemExit, match=reason):
        parse([str(tiny_path), *flags])


@pytest.mark.parametrize("flags", [["--api-key", "secret"], ["--allow-no-api-key"]])
def test_a_key_or_the_flag_opens_other_addresses(tiny_path, flags):
    assert parse([str(tiny_path), "--host", "0.0.0.0", *flags]).host == "0.0.0.0"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"geometry_encoder_type": "pi3"}, "pi3"), ({"architectures": ["Other"]}, "not supported")],
)
def test_unsupported_checkpoints(checkpoint, changes, reason):
    with pytest.raises(SystemExit, match=reason):
        parse([str(checkpoint(**changes))])


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--speculative-config", '{"method": "ngram_gpu", "num_speculative_tokens": 2}'], "ngram"),
        (["--enable-prompt-embeds"], "prompt-embeds"),
        (["--enable-mm-embeds"], "mm-embeds"),
        (["--limit-mm-per-prompt", '{"image": 4}'], "--max-frames"),
        (["-cc.cudagraph_mm_encoder=true"], "cudagraph_mm_encoder"),
    ],
)
def test_features_that_cannot_work(tiny_path, flags, reason):
    with pytest.raises((ValueError, NotImplementedError), match=reason):
        AsyncEngineArgs.from_cli_args(parse([str(tiny_path), *flags])).create_engine_config()


def test_of_two_chat_templates_the_processors_is_chosen(checkpoint):
    file = checkpoint() / "tokenizer_config.json"
    text_only = "{% for turn in messages %}{{ turn['role'] + turn['content'] }}{% endfor %}"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": text_only}))
    assert parse([str(file.parent)]).chat_template == CHAT_TEMPLATE
    file.with_name("chat_template.json").unlink()
    with pytest.raises(SystemExit, match="cannot write a prompt with frames"):
        parse([str(file.parent)])


@pytest.mark.skipif(not current_platform.is_cpu(), reason="these are a CPU's settings")
def test_a_containers_limits_set_the_threads_and_the_stores(monkeypatch):
    """vLLM reads the limits from the control group, which a test cannot portably create."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cpu, "available_cpu_count", lambda: 3)
    for module in cpu, sizes:
        monkeypatch.setattr(module, "get_cgroup_memory_limit", lambda: 8 * 2**30)
    for name in ("OMP_NUM_THREADS", "VLLM_CPU_OMP_THREADS_BIND"):
        os.environ.pop(name, None)
    args = parse(["--frame-cache-mb", "300"])
    assert (os.environ["OMP_NUM_THREADS"], os.environ["VLLM_CPU_OMP_THREADS_BIND"]) == (
        "3",
        "nobind",
    )
    assert (args.encoder_cache_mb, args.scene_store_mb, args.frame_cache_mb) == (1024, 1024, 300)
    assert args.kv_cache_memory_bytes < 1.1 * 2**30


def test_the_engine_gets_what_the_encoders_leave_of_the_fullest_card():
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    assert engine_share(0.9, []) == 0.9
    needs = [(first, 0.2), (second, 0.3), (first, 0.2)]
    assert engine_share(0.9, needs) == pytest.approx(0.5)
    with pytest.raises(ValueError, match=r"40% of the GPU.*--max-frames"):
        engine_share(0.35, needs)


@pytest.mark.skipif(not current_platform.is_cpu(), reason="this is a CPU's scheduler")
def test_a_prompt_is_cut_into_short_steps_only_beside_a_stream(tiny_path):
    args = parse([str(tiny_path), "--no-enable-prefix-caching"])
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    config.cache_config.num_gpu_blocks = 500
    spec = FullAttentionSpec(block_size=32, num_kv_heads=2, head_size=64, dtype=torch.float32)
    cache = KVCacheConfig(500, [], [KVCacheGroupSpec(["layer"], spec)])
    scheduler = config.scheduler_config.get_scheduler_cls()(
        config, cache, StructuredOutputManager(config), block_size=32
    )

    def step(*arrivals):
        for name in arrivals:
            scheduler.add_request(Request(name, [ord(name)] * 900, SamplingParams(), None))
        return scheduler.schedule().num_scheduled_tokens

    assert step("a") == {"a": 900}
    scheduler.requests["a"].append_output_token_ids(1)
    assert step("b", "c") == {"a": 1, "b": 16, "c": 16}
