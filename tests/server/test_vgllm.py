"""Tiny VG-LLM through HTTP, against the outputs of the authors' code."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from tests.support import history
from tests.support.calls import (
    A,
    B,
    C,
    assert_logprobs,
    assert_same,
    chat,
    gone,
    sdk,
    tokens,
    until,
    user,
)
from tests.support.kit import CASES, KIT, expected
from tests.support.parity import FIRST, check, check_together, messages
from tests.support.servers import MERGE3D, Server


def rewrite(folder, change):
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("case", FIRST)
def test_cold_and_again_from_the_prefix_cache(tiny, case):
    check(tiny, case)
    before = tiny.metrics()["vllm:prefix_cache_hits_total"]
    check(tiny, case)
    assert tiny.metrics()["vllm:prefix_cache_hits_total"] > before


def test_all_cases_in_one_batch(tiny):
    check_together(tiny, FIRST * 2)


def test_the_checkpoints_repetition_penalty_applies_by_default(tiny):
    completion = sdk(tiny).chat.completions.create(
        model="tiny", messages=messages("a"), max_tokens=8, temperature=0,
        extra_body={"return_token_ids": True},
    )  # fmt: skip
    assert tokens(completion) == expected("a")["penalised_tokens"].tolist()


def test_frame_labels_equal_typed_ones(tiny):
    frames = [KIT / frame for frame in CASES["c"]["frames"]]
    completion = chat(tiny, [user(*frames, CASES["c"]["question"])], 8, frame_labels=True)
    assert tokens(completion) == expected("c")["greedy_tokens"].tolist()


def test_grounding_with_structured_output(tiny):
    number = {"type": "integer", "minimum": 0, "maximum": 9}
    box = {"type": "array", "items": number, "minItems": 9, "maxItems": 9}
    schema = {
        "type": "object",
        "properties": {"frame": number, "bbox_3d": box},
        "required": ["frame", "bbox_3d"],
        "additionalProperties": False,
    }
    completion = sdk(tiny).chat.completions.create(
        model="tiny",
        messages=[user(A, B, "Find the ball.")],
        max_tokens=600,
        temperature=1,
        seed=0,
        response_format={"type": "json_schema", "json_schema": {"name": "box", "schema": schema}},
        extra_body={"merge3d": {"retention": 0.3, "frame_labels": True}},
    )
    assert len(json.loads(completion.choices[0].message.content)["bbox_3d"]) == 9


@pytest.fixture(scope="module")
def server(checkpoint, tiny, clip_path):
    """The older layout in shards, with tiny chunks and KV cache. It shares `tiny`'s scenes."""
    flags = ["--max-num-batched-tokens", 37, "--max-num-seqs", 8, "--max-model-len", 1024]
    flags += ["--num-gpu-blocks-override", 34, "--block-size", 32, "--dtype", "float32"]
    command = [
        MERGE3D,
        "serve",
        checkpoint("tiny-v1", shard_mb=8),
        *flags,
        *("--index-model", clip_path, "--detector-model", "none"),
    ]
    with Server(command, {"XDG_DATA_HOME": tiny.data.name}) as server:
        yield server


def test_layout_v1_in_shards_with_tiny_chunks_and_preemption(server, tiny):
    """The KV cache holds one long request, so a batch of them keeps being preempted."""
    check_together(server, FIRST)
    # A chunk of 37 ends at every offset in and around the scene.
    for length in range(37):
        prompt = [user("x" * length, A, "then", B, "Why?")]
        assert_same(chat(server, prompt, retention=0.05), chat(tiny, prompt, retention=0.05))

    def long_answer(host, retention):
        body = {"messages": [user(A, B, C, "Why?")], "merge3d": {"retention": retention}}
        body |= {"max_tokens": 200, "ignore_eos": True, "temperature": 0}
        return host.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]

    ratios = [0.2, 0.21, 0.22, 0.23]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda r: long_answer(server, r), ratios))
    assert server.metrics()["vllm:num_preemptions_total"] > 0
    assert answers == [long_answer(tiny, r) for r in ratios]


def test_a_server_that_is_killed_loses_no_scene_and_leaves_no_process(server, tiny):
    """The last test on that server."""
    processes = server.processes()

    def kill(calls):
        history.wait_for_more(calls, 40)
        server.process.kill()
        history.wait_for_more(calls, 10)

    replicas = [history.over_http(lambda: tiny), history.over_http(lambda: server)]
    history.check(history.run(replicas, 0, kill))
    history.check_pictures(tiny)
    until(lambda: gone(processes))


@pytest.mark.slow
def test_last_frame_as_origin_with_an_untied_head_compiled_and_profiled(checkpoint):
    folder = checkpoint(reference_frame="last", tie_word_embeddings=False)
    rewrite(folder, lambda tensors: tensors["lm_head.weight"].mul_(2))
    flags = ["--max-frames", 3, "-cc.mode=2", "-cc.backend=eager", "--dtype", "float32"]
    with Server([MERGE3D, "serve", folder, *flags]) as server:
        assert "profiled with 1 image items" in server.log()
        assert server.metrics()["merge3d_cache_bytes:encoder"] == 0
        completion = chat(server, messages("e"), 8)
        assert tokens(completion) == expected("e")["greedy_tokens"].tolist()
        assert_logprobs(completion, (2 * expected("e")["step_logits"]).log_softmax(-1))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.k_proj.weight",  # a part of a tensor that vLLM packs
        "visual.blocks.3.mlp.up_proj.bias",
    ],
)
@pytest.mark.slow
@pytest.mark.server
def test_a_missing_tensor_stops_the_start(checkpoint, name):
    server = Server(
        [
            MERGE3D,
            "serve",
            rewrite(checkpoint(), lambda tensors: tensors.pop(name)),
            "--index-model",
            "none",
        ]
    )
    assert server.process.wait(300) != 0
    assert f"lacks the tensor {name}" in server.log()
