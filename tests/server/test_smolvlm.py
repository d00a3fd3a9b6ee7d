"""The real SmolVLM2 weights through HTTP and the OpenAI SDK, against plain transformers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support.calls import assert_error, assert_logprobs, chat, post_chat, store, tokens, user
from tests.support.samples import part

KITCHEN = Path(__file__).parents[3] / "shared/scenes/kitchen/frames"
QUESTION = "What color is the sofa?"


def test_2d_scores_are_the_last_layers_attention(reference):
    patches = reference.tower.attentions[0].mean((1, 2)).view(3, 8, 4, 8, 4)
    wanted = patches.mean((2, 4)).flatten()
    torch.testing.assert_close(reference.signals.score_2d, wanted, rtol=1e-3, atol=0)


def test_retention_1_equals_an_ordinary_forward(smol, reference, views):
    messages = [user(*views, QUESTION)]
    completion = chat(smol, messages, max_tokens=8)
    answer = tokens(completion)
    output = reference.model(reference.ids(messages, answer)[None], pixel_values=reference.pixels)
    assert_logprobs(completion, output.logits[0, -len(answer) :].log_softmax(-1))
    assert "red" in completion.choices[0].message.content


@pytest.mark.parametrize("retention", [1, 0.3, 0.1])
def test_cold_then_with_prefix_hits(smol, reference, views, retention):
    """The server prefills 100 tokens at a time, so the uncompressed scene spans three chunks."""
    for question in (QUESTION, "Is there a lamp?"):
        before = smol.metrics()["vllm:prefix_cache_hits_total"]
        messages = [user("Look.", views[0], " And then: ", *views[1:], question)]
        reference.check(
            chat(smol, messages, retention=retention, method="merge3d"), messages, retention
        )
    assert smol.metrics()["vllm:prefix_cache_hits_total"] > before


def test_mixed_ratios_in_one_batch(smol, reference, views):
    messages, ratios = [user(*views, QUESTION)], [1, 0.6, 0.3, 0.1]
    with ThreadPoolExecutor(4) as pool:
        answers = list(
            pool.map(
                lambda r: chat(smol, messages, cold=True, retention=r, method="merge3d"), ratios
            )
        )
    for retention, completion in zip(ratios, answers, strict=True):
        reference.check(completion, messages, retention)


def test_a_later_turn_adds_frames(smol, reference, views):
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A room."}]}
    messages = [user(views[0], "What is this?"), reply, user(*views[1:], QUESTION)]
    reference.check(chat(smol, messages, retention=0.3, method="merge3d"), messages, 0.3)


def test_a_later_exact_frame_keeps_the_prefix_of_the_earlier_ones(smol, reference, views):
    first = user("Again: ", *views[:2], "What is this?")
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A room."}]}
    length = chat(smol, [first], 1).usage.prompt_tokens
    messages, before = [first, reply, user(views[2], QUESTION)], smol.metrics()
    reference.check(chat(smol, messages), messages)
    hits = "vllm:prefix_cache_hits_total"
    assert smol.metrics()[hits] - before[hits] == length // 32 * 32


def test_text_only(smol, reference):
    messages = [user("What is the capital of France?")]
    reference.check(chat(smol, messages, retention=0.3, method="merge3d"), messages)


def test_encoder_retention_keeps_the_answer(smol, views):
    messages = [user(*views, views[0], QUESTION)]
    exact, fast = (chat(smol, messages, 8, encoder_retention=r) for r in (1, 0.375))
    assert "red" in fast.choices[0].message.content
    assert fast.choices[0].logprobs != exact.choices[0].logprobs


@pytest.mark.skipif(not KITCHEN.exists(), reason="the kitchen scene is not distributed")
def test_the_kitchen_cabinets_are_red_and_a_second_ratio_runs_no_encoder(smol):
    messages = [user(*sorted(KITCHEN.iterdir())[::2], "What color are the cabinets?")]
    assert "red" in chat(smol, messages, 12, retention=0.3).choices[0].message.content.lower()
    before = smol.metrics()
    chat(smol, messages, retention=0.1)
    gained = {
        name: value - before[name] for name, value in smol.metrics().items() if name in before
    }
    assert gained["merge3d_scene_cache_hits_total"] == 1
    assert gained["merge3d_stage_seconds_total:2d"] == gained["merge3d_stage_seconds_total:3d"] == 0
    assert gained["merge3d_frames_decoded_total"] == 0


@pytest.mark.slow
def test_an_answer_ends_at_the_models_last_position(smol, views):
    """Merged, these 64 frames take few tokens, and still more than half of the 8,192 positions."""
    options, body = (
        {"retention": 0.001, "encoder_retention": 0.05},
        {"max_tokens": 40, "ignore_eos": True},
    )
    frames = [part(f"scene:{store(smol, *[views[0]] * 64)['id']}")]
    unmerged = smol.http.post("/tokenize", json={"messages": [user(*frames, " a")]}).json()["count"]
    room = 8192 - unmerged
    answer = post_chat(smol, *frames, " a" * (room - 4), body=body, **options).json()
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (
        5,
        "length",
    )
    refused = post_chat(smol, *frames, " a" * (room + 1), body=body, **options)
    assert_error(refused, 400, "8192 positions")
