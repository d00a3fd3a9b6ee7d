"""Encoder processes behind a real server: sharing, cancelling and dying. The tests run in order."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.calls import (
    assert_error,
    assert_same,
    chat,
    endless,
    gone,
    post_chat,
    store,
    until,
    user,
)
from tests.support.parity import check
from tests.support.samples import part, unseen_files
from tests.support.servers import MERGE3D, Server

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny_path):
    flags = ["--encoder-devices", "cpu", "cpu", "--dtype", "float32", "--max-model-len", 21000]
    flags += ["--hang-seconds", 4, "--index-model", "none"]
    with Server([MERGE3D, "serve", tiny_path, *flags]) as server:
        yield server


@pytest.fixture
def clients():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def small(frames=2):
    return unseen_files("PNG", frames, (518, 56))


def large():
    """Takes minutes, so a test that waits for its end times out."""
    return unseen_files("PNG", 64, (64, 64))


def count(server, name):
    return server.metrics()[f"merge3d_{name}_total"]


@contextmanager
def gains(server, **wanted):
    before = {name: count(server, name) for name in wanted}
    yield
    assert {name: count(server, name) - before[name] for name in wanted} == wanted


def until_encoding(server, before):
    until(lambda: count(server, "frames_encoded") > before)


def busy(server):
    return [process for process in server.named("Encoder") if process.cpu_percent(0.3) > 5]


def test_a_scene_goes_to_the_process_that_knows_it(server, clients):
    scenes = [small(4), small(4)]
    with gains(server, frames_encoded=8, scenes_encoded=2):
        for retention in (0.5, 0.4, 0.3):
            asked = [clients.submit(post_chat, server, *s, retention=retention) for s in scenes * 2]
            assert [future.result().status_code for future in asked] == [200] * 4
            scenes.reverse()
    with gains(server, frames_encoded=2):
        for frames in scenes:
            post_chat(server, *frames[1:], *small(1)).raise_for_status()


def test_with_no_index_nothing_is_chosen_by_a_question(server):
    scene = store(server, *small(1) * 70)["id"]
    assert post_chat(server, part(f"scene:{scene}"), "Why?", show=[-1]).headers["X-Frames"] == "33"
    assert_error(post_chat(server, *small(), focus=1), 400, "--index-model")
    assert_error(server.http.get(f"/v1/scenes/{scene}/search?query=door"), 400, "--index-model")
    assert_error(server.http.get(f"/v1/scenes/{scene}/objects"), 400, "--detector-model")
    server.http.delete(f"/v1/scenes/{scene}")


def test_a_follow_up_needs_no_encoder_process(server):
    post_chat(server, *(frames := small()), "What?", retention=0.5)
    for process in (processes := server.named("Encoder")):
        process.suspend()
    try:
        assert post_chat(server, *frames, "Why?", retention=0.5).status_code == 200
    finally:
        for process in processes:
            process.resume()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "word"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 7}, "top_p"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"logprobs": True, "top_logprobs": 400}, "logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"truncate_prompt_tokens": 40}, ""),
    ],
)
def test_a_bad_request_is_refused_before_any_encoder_runs(server, body, word, stream):
    with gains(server, frames_encoded=0):
        assert_error(post_chat(server, *small(), body=body | {"stream": stream}), 400, word)


def test_too_long_a_prompt_and_counting_tokens_run_no_encoder(server):
    with gains(server, frames_encoded=0):
        assert_error(post_chat(server, *large(), "x" * 900), 400, "21000")
        body = {"messages": [user(*small())], "merge3d": {"retention": 0.5}}
        assert server.http.post("/tokenize", json=body).json()["count"] > 36
        image = {"type": "input_image", "image_url": part(small(1)[0])["image_url"]["url"]}
        body = {"input": [user(image | {"detail": "auto"})], "top_p": 0, "stream": True}
        assert_error(server.http.post("/v1/responses", json=body), 400, "top_p")


def test_an_upload_is_encoded_ahead_and_its_deletion_stops_that(server):
    with gains(server, frames_encoded=3, scenes_encoded=1):
        before, scene = count(server, "scenes_encoded"), store(server, *small(3))["id"]
        until(lambda: count(server, "scenes_encoded") > before)
        post_chat(server, part(f"scene:{scene}"), retention=0.2).raise_for_status()
    with gains(server, scenes_encoded=0):
        before, scene = count(server, "frames_encoded"), store(server, *large())["id"]
        until_encoding(server, before)
        server.http.delete(f"/v1/scenes/{scene}")
        until(lambda: not busy(server))


@pytest.mark.parametrize("route", [CHAT, "merge", "merge.png"])
def test_a_hang_up_stops_the_encoder(server, route):
    scene, before = store(server, *large())["id"], count(server, "frames_encoded")
    until_encoding(server, before)
    with gains(server, scenes_encoded=0):
        with pytest.raises(httpx.ReadTimeout):
            if route == CHAT:
                server.http.post(CHAT, json={"messages": [user(part(f"scene:{scene}"))]}, timeout=1)
            else:
                server.http.get(f"/v1/scenes/{scene}/{route}?retention=0.1", timeout=1)
        until(lambda: not busy(server))
    assert count(server, "frames_encoded") - before < 64


@pytest.mark.parametrize("fate", ["killed", "out of memory"])
def test_an_encoders_death_costs_only_its_own_requests(server, clients, fate):
    wanted = chat(server, prompt := [user(*small(), "Why?")], retention=0.5)
    with (
        gains(server, encoder_restarts=1),
        server.http.stream("POST", CHAT, json=endless()) as stream,
    ):
        lines = filter(None, stream.iter_lines())
        next(lines)
        before = count(server, "frames_encoded")
        doomed = clients.submit(post_chat, server, *large(), body={"stream": True})
        until_encoding(server, before)
        (victim,) = busy(server)
        if fate == "killed":
            victim.kill()
        else:
            victim.rlimit(resource.RLIMIT_DATA, (1, 1))
        assert_error(doomed.result(), 503, "encoder", "again")
        assert doomed.result().headers["Retry-After"]
        assert server.healthy() and server.metrics()["vllm:num_requests_running"] == 1
        assert all('"delta"' in next(lines) for _ in range(50))
    assert_same(chat(server, prompt, cold=True, retention=0.5), wanted)
    until(lambda: len(server.named("Encoder")) == 2)


def test_hung_encoders_are_replaced_and_a_request_waits_for_the_new_ones(server):
    until(lambda: not busy(server))  # one that is still loading would get much longer
    before = count(server, "encoder_restarts")
    for process in server.named("Encoder"):
        process.suspend()
    assert_error(post_chat(server, *small()), 503, "hung", "again")
    until(lambda: count(server, "encoder_restarts") == before + 2)
    check(server, "a_merge30")


def test_a_dead_engine_ends_the_server_even_during_a_merge(server, clients):
    scene, before = store(server, *large())["id"], count(server, "frames_encoded")
    merging = clients.submit(server.http.get, f"/v1/scenes/{scene}/merge?retention=0.1")
    until_encoding(server, before + 1)
    processes = server.processes()
    server.named("Engine")[0].kill()
    assert_error(merging.result(), 503, "engine died")
    assert server.process.wait(60) != 0
    assert "the engine died" in server.log()
    until(lambda: gone(processes))
