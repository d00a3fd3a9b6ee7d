"""What the adapters rely on in vLLM, where a change there could otherwise go unnoticed."""

import dataclasses
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor

from merge3d.backbones import FAMILIES
from merge3d.prompt import FrameTokens, Prompt
from merge3d_server.adapters import api, engine
from merge3d_server.engine.item import prompt_positions
from tests.support.calls import A, B, user

on_a_cpu = pytest.mark.skipif(not api.current_platform.is_cpu(), reason="this is a CPU's worker")


def parameters(function):
    return list(inspect.signature(function).parameters)


@on_a_cpu
def test_every_borrowed_name_exists():
    assert all(getattr(engine, name) for names in engine.BORROWED.values() for name in names)
    for family in FAMILIES.values():
        assert family.language in engine.ModelRegistry.get_supported_archs()
        if family.deep_language:
            forward = engine.model_class(*family.deep_language).__init__
            assert parameters(forward) == ["self", "vllm_config", "prefix"]


@pytest.mark.parametrize(
    ("function", "first"),
    [
        (OnlineRenderer.preprocess_chat, "self request messages"),
        (api.HfRenderer.render_messages, "self messages params"),
        (api.HfRenderer.render_messages_async, "self messages params"),
        (api.HfRenderer._tokenize_prompt, "self prompt params"),
        (api.HfRenderer._render_with_timeout, "self"),
        (api.HfRenderer._truncate_expanded_prompt, "self engine_input params"),
        (api.EngineArgs._resolve_device_ids, "self"),
        (api.get_max_tokens, "max_model_len max_tokens input_length default_sampling_params"),
        (InputProcessor._validate_prompt_len, "self prompt_len prompt_type"),
        (InputProcessor.process_inputs, "self request_id prompt params supported_tasks"),
        (AsyncLLM.is_sleeping, "self"),
        (engine.inputs.PlaceholderRange, "offset length is_embed"),
    ],
)
def test_what_is_overridden_or_called_by_position_keeps_its_parameters(function, first):
    assert parameters(function)[: len(first.split())] == first.split()


def test_the_watchdogs_question_goes_through_the_engines_own_loop():
    assert "self.engine_core." in inspect.getsource(AsyncLLM.is_sleeping)


@on_a_cpu
def test_the_cpus_overrides_override_something():
    assert parameters(engine.CPUWorker.sample_tokens) == ["self", "grammar_output"]
    assert parameters(engine.CPUWorker.load_model)[0] == "self"
    source = inspect.getsource(engine.Scheduler.schedule)
    assert "scheduler_config.long_prefill_token_threshold" in source  # it is read at every step


@on_a_cpu
def test_a_replayed_step_renews_all_that_attention_reads():
    from vllm.v1.attention.backends import cpu_attn

    from merge3d_server.engine.cpu_replay import _CHANGING

    source = inspect.getsource(cpu_attn.CPUAttentionBackendImpl)
    # The first is the recording's own count of streams. The others are fixed in these models.
    fixed = {"num_actual_tokens", "causal", "dynamic_causal", "encoder_cache"}
    assert set(re.findall(r"attn_metadata\.(\w+)", source)) == {*_CHANGING, *fixed}
    assert {*_CHANGING} < {
        field.name for field in dataclasses.fields(cpu_attn.CPUAttentionMetadata)
    }


@on_a_cpu
def test_a_step_that_cannot_be_replayed_is_refused():
    from merge3d_server.engine.cpu_replay import _Recorder, _Step

    with pytest.raises(RuntimeError, match="reads new_table"):
        _Step(None, torch.zeros(1), torch.zeros(1), SimpleNamespace(new_table=torch.zeros(1)))
    with pytest.raises(AssertionError, match="cannot be replayed"), _Recorder():
        torch.ones(1).item()


def test_replayed_steps_equal_a_prefill_of_the_same_tokens(tiny):
    """Streams end at different times and cross blocks, so each recording meets changed tables."""
    digits = tiny.http.post("/tokenize", json={"prompt": "0123456789"}).json()["tokens"]

    def ask(messages, **more):
        body = {"messages": messages, "merge3d": {"retention": 0.1}, "repetition_penalty": 1}
        return tiny.http.post("/v1/chat/completions", json=body | more).raise_for_status().json()

    def check(length):
        asked = [user("x" * length, A, B, "?")]
        reply = ask(asked, max_tokens=length, allowed_token_ids=digits, logprobs=True, seed=length)
        (choice,) = reply["choices"]
        said = {"role": "assistant", "content": choice["message"]["content"]}
        going_on = {"add_generation_prompt": False, "continue_final_message": True}
        read = ask([*asked, said], max_tokens=1, prompt_logprobs=0, **going_on)["prompt_logprobs"]
        prefilled = [next(iter(step.values()))["logprob"] for step in read[-length:]]
        replayed = [step["logprob"] for step in choice["logprobs"]["content"]]
        assert replayed == pytest.approx(prefilled, abs=1e-3)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [20, 70, 110]))


@pytest.mark.parametrize("kept", [range(18), [0, 7, 17], [5, 6, 12]])
def test_items_give_back_the_prompts_positions_and_carry_their_hash(kept):
    grid = torch.cartesian_prod(*map(torch.arange, (1, 2, 3))).T
    frame = FrameTokens.of(0, grid)
    whole = Prompt.of([5, frame, 6, frame, 7, 7, frame, 8])
    kept = torch.tensor(kept)
    prompt, rows = whole.keep(kept), torch.arange(len(kept))[:, None]
    segments = whole.segments(kept, [(6, "a", rows[kept < 6]), (12, "b", rows[kept >= 6])])
    sent = engine.engine_input(prompt.ids.tolist(), segments)
    columns = (sent[name]["image"] for name in ("mm_kwargs", "mm_placeholders", "mm_hashes"))
    items = [
        SimpleNamespace(data=data, mm_position=place, identifier=key)
        for data, place, key in zip(*columns, strict=True)
    ]
    positions, shift = prompt_positions(len(prompt.ids), items)
    assert torch.equal(positions, prompt.positions) and len(prompt.ids) + shift == prompt.end
    assert torch.equal(torch.cat([item.data["scene_rows"].data for item in items]), rows)
    request = SimpleNamespace(mm_features=items)
    keys, _ = kv_cache_utils._gen_mm_extra_hash_keys(request, 0, items[1].mm_position.offset, 0)
    assert [key[1] for key in keys] == [items[0].identifier]
