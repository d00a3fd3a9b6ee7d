"""Bodies as clients spell them, fields that cannot work, and requests that could harm others."""

import base64
import gzip
import io
import json
import socket
import zlib
from urllib.parse import quote, quote_from_bytes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from merge3d_client import Client
from merge3d_server import register
from merge3d_server.api.body import JsonBody
from merge3d_server.prompting.urls import Urls
from tests.support import twins
from tests.support.calls import (
    QUESTION,
    A,
    assert_error,
    assert_same,
    chat,
    picture,
    post_chat,
    post_files,
    store,
    user,
)
from tests.support.hostile import CHAT, refusals
from tests.support.samples import encode, part

ASKED = {"max_tokens": 2, "temperature": 0, "logprobs": True}
CHOICE = {"structured_outputs": {"choice": ["yes", "no"]}}


def score(response):
    assert response.status_code == 200, response.text
    return pytest.approx(response.json()["choices"][0]["logprobs"]["content"][0]["logprob"], 1e-4)


def spellings(content):
    text, start = base64.b64encode(content).decode(), "data:image/png;base64,"
    return [
        *(start + text, start + text.rstrip("="), start + quote(text, safe="")),
        start + base64.urlsafe_b64encode(content).decode(),
        start + base64.encodebytes(content).decode().replace("\n", "\r\n"),
        *(f" DATA:image/png; BASE64, {text}\n", f"data:;base64,{text}"),
        f'data:video/webm; codecs="vp8, opus";name=a.webm;base64,{text}',
        "data:image/png," + quote_from_bytes(content),
    ]


@given(st.binary(min_size=1, max_size=9), st.sampled_from([1, 3000]), st.integers(1, 5000))
def test_a_url_survives_any_spelling_and_any_split(seed, times, step):
    for url in spellings(content := (seed + b"\xff\xfe") * times + seed):
        sent = json.dumps({"url": url, "text": url}).replace("/", "\\/").replace("=", "\\u003d")
        body, step = JsonBody(), max(step, len(sent) // 50)
        for at in range(0, len(sent), step):
            body.feed(sent[at : at + step].encode(), last=at + step >= len(sent))
        fields = json.loads(body.text)
        assert fields["text"] == url
        assert (
            b"".join(chunk for _, chunk in Urls([], "").chunks(fields["url"], body.payload))
            == content
        )


def test_megabytes_of_escaped_base64():
    content, body = bytes(range(251, 256)) * 2**19, JsonBody()
    sent = json.dumps({"url": spellings(content)[4]}).replace("+", "\\u002B")
    body.feed(sent.encode(), last=True)
    assert len(body.text) < 100
    url = json.loads(body.text)["url"]
    assert b"".join(chunk for _, chunk in Urls([], "").chunks(url, body.payload)) == content


@given(
    st.sampled_from(["", '"', "\\", '\\"x', "\\\\", '", "url": "' + "B" * 1100]),
    st.integers(1, 4000),
)
def test_only_a_content_parts_media_leave_the_json(ending, step):
    long, media = "A" * 1500 + ending, "data:image/png;base64," + "C" * 3000
    parts = [{"type": "text", "text": long, "source_url": long}, part(media)]
    schema = {"url": long, "image_url": {"url": long}}
    request = {"metadata": {"curl": long}, "messages": [user(*parts)], "tools": [schema]}
    sent, body = json.dumps(request).encode(), JsonBody()
    for at in range(0, len(sent), step):
        body.feed(sent[at : at + step], last=at + step >= len(sent))
    body.put_back_text()
    parsed = json.loads(body.text)
    link = parsed["messages"][0]["content"][1]["image_url"]
    assert b"".join(body.payload(link["url"].partition(",")[2])) == b"C" * 3000
    link["url"] = media
    assert parsed == request


def test_a_long_value_under_any_other_url_key_stays_text(tiny):
    tool = {"name": "open", "parameters": {"type": "object", "default": {"url": "word " * 300}}}
    body = {"messages": [user(A, "?")], "tools": [{"type": "function", "function": tool}]}
    ids = tiny.http.post("/tokenize", json=body).json()["tokens"]
    assert "word " * 300 in tiny.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]


def test_bodies_as_clients_send_them(tiny):
    wanted = score(post_chat(tiny, A, QUESTION, body=ASKED))
    bare = base64.b64encode(A.read_bytes()).decode()
    for url in [*spellings(A.read_bytes()), bare]:
        assert score(post_chat(tiny, part(url), QUESTION, body=ASKED)) == wanted.expected
    text = json.dumps({"messages": [user(A, QUESTION)]} | ASKED).encode()
    for content, headers in [
        (text, {}),
        (text, {"Content-Type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + text, {"Content-Type": "text/plain"}),
        (gzip.compress(text[:99]) + gzip.compress(text[99:]), {"Content-Encoding": "gzip"}),
        (zlib.compress(text), {"Content-Encoding": "deflate"}),
    ]:
        assert score(tiny.http.post(CHAT, content=content, headers=headers)) == wanted.expected
    packed = {"Content-Encoding": "gzip"}
    assert_error(tiny.http.post(CHAT, content=text, headers=packed), 400, "gzip")
    assert_error(tiny.http.post(CHAT, content=gzip.compress(text)[:-9], headers=packed), 400, "gz")
    assert_error(tiny.http.post(CHAT, content=text, headers={"Content-Encoding": "br"}), 415)
    for route in (CHAT, "/tokenize", "/detokenize", "/v1/responses", "/v1/ask", "/v1/scenes"):
        for body in ({}, {"data": {"a": "b"}}, {"files": {"a": b"b"}}):
            assert_error(tiny.http.post(route, **body), 400)
    form = tiny.http.build_request("POST", "/v1/scenes", files={"frames": A.read_bytes()})
    headers = packed | {"Content-Type": form.headers["Content-Type"]}
    stored = tiny.http.post("/v1/scenes", content=gzip.compress(form.read()), headers=headers)
    assert stored.json()["frames"] == 1


def test_videos_in_urls_and_animations_on_each_route(tiny):
    def count(url, kind="video_url"):
        body = {"messages": [user(part(url, kind))], "merge3d": {"retention": 1}}
        return tiny.http.post("/tokenize", json=body).raise_for_status().json()["count"]

    for case in ("url-codecs-comma", "url-frame-list", "url-unpadded"):
        plain, odd = map(count, twins.pair(case))
        assert plain == odd
    movie, gif = twins.pair("animated-gif")
    assert count(gif) == count(movie) > count(gif, "image_url") == count(encode(twins.scene()))
    assert (store(tiny, gif)["frames"], store(tiny, gif, gif)["frames"]) == (8, 2)


def test_the_client_sends_open_files_and_images_with_their_metadata(tiny):
    def seen(source):
        (scene := Client(tiny.url, tiny.key).scene(source)).upload()
        return tiny.http.get(f"/v1/scenes/{scene.id}/merge.png").content

    with A.open("rb") as file:
        assert seen(file) == seen([file]) == seen(bytearray(A.read_bytes())) == seen(A)
    for case in ("display-p3", "exif-mistyped", "float-tiff", "grey-thermal"):
        content = twins.pair(case)[1]
        assert seen(Image.open(io.BytesIO(content))) == seen(content)


def test_requests_that_could_harm_others_are_refused(tiny):
    for route, body, headers, word in refusals(megabytes=9).values():
        response = tiny.http.post(route, content=body, headers=headers)
        assert_error(response, 413 if response.status_code == 413 else 400, word)
    assert post_chat(tiny, A).status_code == 200


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_truncation_keeps_the_right_end_of_a_long_text(tiny, side):
    body = {"truncate_prompt_tokens": 40, "truncation_side": side, "return_token_ids": True}
    short, long = (
        post_chat(tiny, "first " + "door " * times + "last", body=body).json()["prompt_token_ids"]
        for times in (100, 100_000)
    )
    assert short == long


def test_a_stalled_upload_is_ended(tiny):
    with socket.create_connection(("127.0.0.1", tiny.port), timeout=60) as connection:
        connection.sendall(
            f"POST /v1/ask HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {tiny.key}\r\n"
            "Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 9\r\n\r\n--b".encode()
        )
        assert post_chat(tiny, A).status_code == 200
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_a_strangers_page_gets_nothing_done(tiny):
    def post(**headers):
        return tiny.http.post("/v1/scenes", files={"frames": A.read_bytes()}, headers=headers)

    for origin in ("https://elsewhere.example", "null", "http://127.0.0.1:1"):
        assert_error(post(Origin=origin), 403, "--allowed-origins")
        assert_error(tiny.http.post(CHAT, content="{}", headers={"Origin": origin}), 403)
    picture = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}
    assert_error(tiny.http.get("/v1/scenes/x/merge.png", headers=picture), 403)
    assert post(Origin=tiny.url).status_code == 200
    assert post(Origin="https://proxy.example", **{"Sec-Fetch-Site": "same-origin"}).is_success


@pytest.mark.parametrize(
    "fields",
    [
        *({"store": True}, {"previous_response_id": "resp_1"}, {"modalities": ["text", "audio"]}),
        *({"web_search_options": {}}, {"functions": [{"name": "f"}]}, {"verbosity": "low"}),
        *({"allowed_token_ids": [5]} | CHOICE, CHOICE | {"use_beam_search": True}),
        {"response_format": {"type": "json_object"}, "use_beam_search": True},
        {"use_beam_search": True, "n": 30, "stream": True},
    ],
)
def test_a_field_with_no_effect_is_named(tiny, fields):
    assert_error(post_chat(tiny, A, body=fields), 400, next(iter(fields)))


def test_responses_are_not_kept(tiny):
    def post(**fields):
        return tiny.http.post("/v1/responses", json={"input": "?", "max_output_tokens": 1} | fields)

    for name, value in {"store": True, "previous_response_id": "r", "conversation": "c"}.items():
        assert_error(post(**{name: value}), 400, name)
    assert_error(post(tools=[{"type": "web_search"}]), 400, "web_search")
    assert post(store=False, user="u", metadata={"a": "b"}, service_tier="auto").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_echo_repeats_the_last_turn(tiny, stream):
    body = {"echo": True, "add_generation_prompt": False, "stream": stream}
    response = post_chat(tiny, A, "my words", body=body, retention=0.1)
    assert '"content":"my words' in response.text and '"error"' not in response.text


def test_system_and_developer_messages_keep_their_frames_and_text(either):
    def tokens(role):
        turns = [user(A, "Look.") | {"role": "system"}, {"role": role, "content": "Be brief."}]
        body = {"messages": [*turns, user("?")]}
        return either.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]

    assert tokens("developer") == tokens("system")


def test_the_engine_holds_one_copy_of_a_scene():
    from vllm import SamplingParams
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.request import Request

    from merge3d.prompt import FrameTokens, Prompt
    from merge3d_server.adapters.engine import engine_input

    def request(key):
        whole = Prompt.of([FrameTokens.of(0, torch.zeros(3, 1, dtype=torch.long))])
        sent = engine_input([0], whole.segments(torch.arange(1), [(1, key, torch.ones(1, 4))]))
        item, place = sent["mm_kwargs"]["image"][0], sent["mm_placeholders"]["image"][0]
        feature = MultiModalFeatureSpec(item, "image", sent["mm_hashes"]["image"][0], place)
        core = EngineCoreRequest("r", [0], [feature], SamplingParams(), None, 0, None, None, None)
        return Request.from_engine_core_request(core, None).mm_features[0].data

    register()
    first = request("a")
    assert request("a") is first and request("b") is not first


def test_an_error_names_the_file(tiny):
    assert_error(post_files(tiny, "/v1/scenes", [A, b"text"]), 400, "frame 2 of 2 (frame.png)")


def test_a_refused_request_of_many_new_frames_starts_no_encoder(tiny):
    frames = [encode(picture(7000 + seed, (518, 56))) for seed in range(6)]
    before = tiny.metrics()["merge3d_frames_encoded_total"]
    assert_error(post_chat(tiny, *frames, "?", body={"top_p": 7}), 400, "top_p")
    assert tiny.metrics()["merge3d_frames_encoded_total"] == before
    assert_error(post_chat(tiny, *frames, frames[0][:-99], "?"), 400, "frame 7")
    new = [encode(picture(7010 + seed, (518, 56))) for seed in range(6)]
    assert_same(chat(tiny, [user(*new)]), chat(tiny, [user(*new)], cold=True))
