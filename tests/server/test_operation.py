"""Limits, hang-ups and shutdown, on servers of their own."""

import random
from contextlib import ExitStack

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from merge3d.errors import InputError
from merge3d.layers.weights import fingerprint, read_checkpoint
from merge3d.merge.tuned import Merger
from merge3d_client import Client
from tests.library.test_tune import MERGER
from tests.support.calls import (
    A,
    assert_error,
    chat,
    endless,
    gone,
    logprobs,
    post_chat,
    post_files,
    store,
    until,
    user,
)
from tests.support.samples import encode, part
from tests.support.servers import MERGE3D, Server

ENDLESS = endless()


@pytest.fixture(scope="module")
def small(checkpoint, clip_path):
    """Low limits, other defaults, and a checkpoint that leaves its tied head out."""
    file = checkpoint() / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if k != "lm_head.weight"}, file)
    merger = Merger.load(MERGER, fingerprint(read_checkpoint(str(checkpoint()))))
    merger.fingerprint = fingerprint(load_file(file))
    merger.save(file.with_name("merger"))
    flags = ["--max-requests", 3, "--max-body-mb", 1, "--scene-store-mb", 1, "--retention", 0.5]
    flags += ["--allowed-local-media-path", A.parent, "--dtype", "float32", "--fit", "crop"]
    flags += ["--index-model", clip_path, "--detector-model", "none"]
    flags += ["--merger", file.with_name("merger"), "--allowed-origins", '["https://app.example"]']
    with Server([MERGE3D, "serve", file.parent, *flags]) as server:
        yield server


def noise(seed, side):
    return encode(Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side**2)))


def test_a_merger_is_the_default_and_leaves_the_exact_model_alone(small, tiny):
    def answers(frames=1, **options):
        methods, messages = ({}, {"method": "merge3d-plus"}), [user(*[A] * frames, "?")]
        return [logprobs(chat(small, messages, **options, **method)) for method in methods]

    for options, same in [({}, False), ({"retention": 1}, True)]:
        tuned, plus = answers(**options)
        assert (tuned == pytest.approx(plus, abs=1e-4)) == same
    tuned, plus = answers(4, retention=1, encoder_retention=0.5)
    assert tuned != pytest.approx(plus, abs=1e-4)
    options = small.http.get(f"/v1/scenes/{store(small, A)['id']}/merge").json()["options"]
    assert (options["method"], options["fit"]) == ("merge3d-tuned", "crop")
    assert_error(post_chat(tiny, A, method="merge3d-tuned"), 400, "--merger")


def test_a_page_that_is_allowed_may_post(small):
    sent = small.http.post(
        "/tokenize", json={"prompt": "?"}, headers={"Origin": "https://app.example"}
    )
    assert sent.status_code == 200


def test_the_servers_retention_is_the_default_on_every_route(small):
    responses = [
        post_chat(small, part(A.as_uri())),
        post_chat(small, A, method="randomzip"),
        post_files(small, "/v1/ask", [A], question="?", max_tokens=1),
    ]
    assert [response.headers["X-Visual-Tokens-After"] for response in responses] == ["126"] * 3
    assert len(small.http.get(f"/v1/scenes/{store(small, A)['id']}/merge").json()["kept"]) == 126
    assert post_chat(small, A, retention=1).headers["X-Visual-Tokens-After"] == "252"


def test_a_body_of_unstated_length_is_cut_off_at_the_limit(small):
    chunks, headers = (b" " * 2**16 for _ in range(17)), {"Content-Type": "application/json"}
    assert_error(
        small.http.post("/v1/chat/completions", content=chunks, headers=headers), 413, "1 MB"
    )


def test_the_client_uploads_an_evicted_scene_again(small):
    scene = Client(small.url).scene(A)
    answer, first = scene.ask("?", max_tokens=4, temperature=0).read(), scene.id
    for seed in range(3):
        store(small, noise(seed, 400))
    assert_error(small.http.get(f"/v1/scenes/{first}/merge"), 404, "evicted")
    assert scene.ask("?", max_tokens=4, temperature=0).read() == answer
    assert scene.id != first
    assert_error(post_files(small, "/v1/scenes", [noise(0, 585)]), 400, "store's 1 MB")
    with pytest.raises(InputError, match="limit is 1 MB"):
        scene.append(noise(0, 700))


def test_a_full_queue_answers_503_and_hanging_up_frees_it(small):
    before = small.metrics()["vllm:generation_tokens_total"]
    with ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(small.http.stream("POST", "/v1/chat/completions", json=ENDLESS))
        refused = post_chat(small, A)
        assert_error(refused, 503, "3 requests")
        assert refused.headers["Retry-After"] == "1"
        assert small.healthy()
    until(lambda: post_chat(small, A).status_code == 200)
    until(lambda: small.metrics()["vllm:num_requests_running"] == 0)
    assert small.metrics()["vllm:generation_tokens_total"] - before < ENDLESS["max_tokens"]


def test_sigterm_finishes_running_streams_and_leaves_no_worker(small):
    """The last test on this server."""
    processes, body = small.processes(), ENDLESS | {"max_tokens": 800}
    with small.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        small.process.terminate()
        until(lambda: not small.healthy())
        *_, last, done = filter(None, lines)
    assert '"finish_reason":"length"' in last and done == "data: [DONE]"
    assert small.process.wait(60) == 0
    until(lambda: gone(processes))
