"""What `merge3d serve` chooses and refuses, on vLLM's real configuration code."""

import os
from unittest.mock import patch

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform

from merge3d.backbones import SmolVLM
from merge3d_server.serve import parse


@pytest.fixture(autouse=True)
def environment():
    with patch.dict(os.environ, VLLM_API_KEY=""):
        yield


@pytest.mark.skipif(not current_platform.is_cpu(), reason="a GPU's default is a large download")
def test_defaults_on_a_cpu(capsys):
    args = parse([])
    assert (args.model, args.dtype) == (SmolVLM.checkpoint, "float32")
    assert (args.host, args.port) == ("127.0.0.1", 8000)
    assert f"serving {SmolVLM.checkpoint} on the CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--host", "0.0.0.0"], "--allow-no-api-key"),
        (["--host", ""], "--api-key"),
        (["--retention", "30"], r"retention must be a number in \(0, 1\]"),
        (["--max-frames", "0"], "--max-frames"),
        (["--api-server-count", "2"], "stored scenes"),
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
        (["--pipeline-parallel-size", "2"], "(?i)pipeline parallel"),
        (
            ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2}'],
            "speculative",
        ),
        (["--enable-prompt-embeds"], "prompt-embeds"),
        (["--enable-mm-embeds"], "mm-embeds"),
        (["--limit-mm-per-prompt", '{"image": 4}'], "--max-frames"),
        (["-cc.cudagraph_mm_encoder=true"], "cudagraph_mm_encoder"),
    ],
)
def test_features_that_cannot_work(tiny_path, flags, reason):
    with pytest.raises((ValueError, NotImplementedError), match=reason):
        AsyncEngineArgs.from_cli_args(parse([str(tiny_path), *flags])).create_engine_config()
