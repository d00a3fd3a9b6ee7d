"""What users send, on both backbones and through every route that takes frames."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from PIL import Image

from merge3d.encoder import Encoder
from tests.support import media_files
from tests.support.calls import (
    QUESTION,
    A,
    B,
    C,
    assert_error,
    assert_same,
    chat,
    logprobs,
    picture,
    post_chat,
    post_files,
    store,
    user,
)
from tests.support.samples import encode, part

COARSE = {"retention": 0.1, "encoder_retention": 0.05}  # the real encoder is slow on a CPU


def every_route(server, *files):
    parts = [{"type": "input_image", "image_url": part(f)["image_url"]["url"]} for f in files]
    body = {"input": [user(*parts)], "max_output_tokens": 1, "merge3d": COARSE}
    yield post_chat(server, *files, QUESTION, **COARSE)
    yield server.http.post("/v1/responses", json=body)
    yield post_files(server, "/v1/ask", files, question=QUESTION, max_tokens=1, **COARSE)
    yield (stored := post_files(server, "/v1/scenes", files))
    server.http.delete(f"/v1/scenes/{stored.json().get('id')}")  # or the encoder works ahead on it


def seen(server, file):
    """The pixels that the encoders get for a file."""
    route = f"/v1/scenes/{store(server, file)['id']}"
    png = server.http.get(f"{route}/merge.png").content
    server.http.delete(route)
    return np.asarray(Image.open(io.BytesIO(png)), dtype=float)


def test_related_scenes_do_not_share_answers(tiny, tiny_encoder):
    """Each is checked against an encoder that has seen nothing, and an empty prefix cache."""
    requests = [([A, B], 0.3), ([A, C], 0.3), ([B, A], 0.3), ([A, B], 0.2), ([A, "and", B], 0.3)]
    firsts = set()
    for items, retention in requests:
        messages = [user(*items, QUESTION)]
        warm = chat(tiny, messages, retention=retention)
        assert_same(warm, chat(tiny, messages, cold=True, retention=retention))
        firsts.add(logprobs(warm)[0])
        frames = [item for item in items if item != "and"]
        route = f"/v1/scenes/{store(tiny, *frames)['id']}/merge?retention={retention}"
        fresh = Encoder(tiny_encoder.backbone, 0)(frames, retention=retention).plan
        assert tiny.http.get(route).json()["assignment"] == fresh.assignment.tolist()
    assert len(firsts) == len(requests)


def test_the_content_decides_whatever_the_uuid(either):
    for frame in (A, B):
        tagged = chat(either, [user(part(frame) | {"uuid": "same"}, QUESTION)])
        assert_same(tagged, chat(either, [user(frame, QUESTION)], cold=True))
    assert_error(post_chat(either, {"type": "image_url", "image_url": None, "uuid": "same"}), 400)


def test_a_refused_request_does_not_break_the_next(either):
    assert_error(post_chat(either, A, "a b " * 16000, retention=0.4), 400)
    assert_error(
        post_chat(either, A, body={"logprobs": True, "top_logprobs": 99}, retention=0.4), 400
    )
    assert post_chat(either, A, QUESTION, retention=0.4).status_code == 200


def test_a_span_beyond_the_models_positions_is_refused(smol):
    assert_error(post_chat(smol, *[A] * 60, "a " * 4500, retention=0.01), 400, "8192", "positions")


def test_control_tokens_are_refused_by_name(either):
    tiny = either.model == "tiny"
    marker, turn = ("<|image_pad|>", "<|im_end|>") if tiny else ("<image>", "<end_of_utterance>")
    for token in (marker, turn):
        assert_error(post_chat(either, A, f"What is {token}?"), 400, token)
        assert_error(post_chat(either, token[:4], token[4:]), 400, token)
        assert_error(post_files(either, "/v1/ask", [A], question=token), 400, token)
        assert_error(either.http.post("/v1/responses", json={"input": token}), 400, token)
        assert_error(post_chat(either, body={"messages": [{"role": token, "content": "?"}]}), 400)
    other = "<image>" if tiny else "<|image_pad|>"  # the other model's marker is only text
    assert post_chat(either, A, other).status_code == 200


def test_concurrent_scenes_equal_their_lone_runs(either):
    wide, tall = encode(picture(1, (640, 200))), encode(picture(2, (200, 300)))
    requests = [([A], 1), ([A, wide], 0.5), ([tall, B, wide], 0.1), ([tall], 0.01), ([], 1)]

    def ask(request):
        return chat(either, [user(*request[0], QUESTION)], cold=True, retention=request[1])

    with ThreadPoolExecutor(len(requests)) as pool:
        for request, answer in zip(requests, list(pool.map(ask, requests)), strict=True):
            assert_same(answer, ask(request))


@pytest.mark.parametrize("name", media_files.images())
def test_an_image_under_a_wrong_name_equals_its_twin(either, name):
    file, twin, tolerance = media_files.images()[name]
    assert np.abs(seen(either, file) - seen(either, encode(twin))).mean() <= tolerance
    assert [response.status_code for response in every_route(either, file)] == [200] * 4


@pytest.mark.parametrize("name", media_files.videos())
def test_a_video_starts_with_its_first_upright_frame(either, name):
    file, twins = media_files.videos()[name]
    first = seen(either, encode(twins[0]))
    assert np.abs(seen(either, file)[: len(first), : first.shape[1]] - first).mean() < 4


def test_odd_shapes_work_together(either):
    sizes = [(480, 640), (640, 480), (1, 1), (1000, 10)]
    files = [encode(picture(size=size)) for size in sizes]
    files.append(encode(picture(size=(8064, 6048)), "JPEG"))
    assert [response.status_code for response in every_route(either, *files)] == [200] * 4


@pytest.mark.parametrize("name", media_files.broken())
def test_a_broken_file_is_named(either, name):
    file, reason = media_files.broken()[name]
    for response in every_route(either, A, file):
        assert_error(response, 400, "frame 2", reason)


def test_base64(either):
    assert_error(post_chat(either, A, part("data:image/png;base64,@@@")), 400, "frame 2", "base64")
    assert_error(post_chat(either, part("data:image/png,abc")), 400, "frame 1", "not a whole")
    wrapped = part("data:image/png;base64," + base64.encodebytes(A.read_bytes()).decode())
    assert_same(chat(either, [user(wrapped)]), chat(either, [user(A)]))


def test_limits_on_frames_and_pixels(either):
    for response in islice(every_route(either, *[A] * 65), 2):  # the others choose keyframes
        assert_error(response, 400, "65 frames", "limit is 64")
    for response in every_route(either, *[media_files.flat_png(8000, 9000)] * 64):
        assert_error(response, 400, "3,300,000,000")


def test_the_largest_scene_at_the_smallest_retention(either):
    """Distinct frames of the full height would take minutes here, so VG-LLM's are low ones."""
    frame = encode(picture(size=(518, 56)))
    response = post_chat(either, *[frame] * 64, QUESTION, retention=1e-9)
    assert response.headers["X-Visual-Tokens-After"] == "1"


def test_other_media_are_refused(tiny):
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    assert_error(post_chat(tiny, audio), 400, "input_audio")
    assert_error(post_chat(tiny, {"type": "image_embeds", "image_embeds": "AAAA"}), 400, "embeds")
