"""Qwen3.5, whose layers keep a state, against transformers. Its template thinks first."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from merge3d_client import Client
from tests.server.test_qwen import FRAMES, clip
from tests.support.calls import QUESTION, assert_same, chat, user
from tests.support.engines import engine
from tests.support.qwen import TEMPLATE, write_qwen
from tests.support.qwen_reference import Reference
from tests.support.servers import MERGE3D, Server

HITS = "vllm:prefix_cache_hits_total"
THINKING = TEMPLATE.replace("assistant\\n' if add_gen", "assistant\\n<think>\\n' if add_gen")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, clip_path):
    folder = write_qwen(tmp_path_factory.mktemp("qwen3_5"), "qwen3_5", THINKING)
    flags = ["--dtype", "float32", "--max-num-batched-tokens", 61, "--max-num-seqs", 8]
    flags += ["--index-model", clip_path, "--detector-model", "none", "--reasoning-parser", "qwen3"]
    with Server([MERGE3D, "serve", folder, *flags]) as server:
        yield server, Reference(folder)
        assert server.healthy(), server.log()[-9000:]


def test_it_equals_transformers_in_chunks_and_after_a_hit(qwen):
    server, reference = qwen
    for retention in 1, 0.25:
        for question in QUESTION, "Another question, of another length?", QUESTION:
            reference.check(server, [*FRAMES, question], retention)
    reference.check(server, ["See", clip(7), "?"])
    reference.check(server, [clip(8), "?"], 0.25)


def test_requests_at_once_keep_their_own_states(qwen):
    def ask(frame):
        return chat(qwen[0], [user(frame, "?")], 12, cold=True)

    with ThreadPoolExecutor(3) as pool:
        for frame, together in zip(FRAMES, list(pool.map(ask, FRAMES)), strict=True):
            assert_same(together, ask(frame))


@pytest.mark.parametrize("retention", [1, 0.5])
def test_a_new_question_and_a_follow_up_keep_the_overview(qwen, retention):
    server = qwen[0]
    overview = ["Kept: ", *FRAMES]
    length = chat(server, [user(*overview)], 1, True, retention=retention).usage.prompt_tokens
    first = user(*overview, "Where is the door, and which way does it open? " * 3)
    chat(server, [first], retention=retention, focus=1)
    reply = {"role": "assistant", "content": "There."}
    for messages in [user(*overview, "And the sofa?")], [first, reply, user("Why?")]:
        before = server.metrics()[HITS]
        answer = chat(server, messages, retention=retention, focus=1)
        assert server.metrics()[HITS] - before > length - 48
        assert_same(answer, chat(server, messages, cold=True, retention=retention, focus=1))


def test_thoughts_stay_out_of_the_answer_and_its_format_begins_after_them(qwen):
    server, reference = qwen
    end = reference.processor.tokenizer.convert_tokens_to_ids("</think>")
    scene = Client(server.url).scene(FRAMES)
    thinking = scene.ask("?", max_tokens=5, temperature=0, logit_bias={end: -100})
    assert thinking.read() == "" and thinking.reasoning
    fenced = '```json\n[{"bbox_2d": [1, 2, 3, 4], "label": "door"}]\n```'
    dictated = {"structured_outputs": {"choice": [fenced]}}
    answer = scene.ask(
        "?", max_tokens=99, temperature=0, logit_bias={end: 100}, extra_body=dictated
    )
    assert answer.read() == fenced and answer.boxes == json.loads(fenced[8:-4])


@pytest.mark.slow
def test_a_mixture_of_experts(tmp_path):
    reference = Reference(write_qwen(tmp_path, "qwen3_5_moe"))
    with engine(tmp_path, "eager") as server:
        for retention in (1, 0.25):
            reference.check(server, [*FRAMES[:2], "?"], retention)
