"""The routes and their options."""

import io
import json

import pytest
from PIL import Image

from merge3d_server.metrics import STAGES
from tests.support import media_files
from tests.support.calls import (
    QUESTION,
    A,
    B,
    C,
    assert_error,
    assert_same,
    chat,
    post_chat,
    post_files,
    sdk,
    store,
    user,
)
from tests.support.samples import part

GREEDY = {"temperature": 0, "max_tokens": 6}


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def test_every_route_gives_the_same_answer_streamed_and_not(either):
    client, options = sdk(either), {"retention": 0.2, "method": "visionzip-2d"}
    request = {"model": either.model, "temperature": 0, "extra_body": {"merge3d": options}}
    messages = [user(A, QUESTION)]
    whole = client.chat.completions.create(**request, messages=messages, max_tokens=6)
    wanted = whole.choices[0].message.content
    chunks = client.chat.completions.create(**request, messages=messages, max_tokens=6, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted

    image = {"type": "input_image", "image_url": part(A)["image_url"]["url"]}
    request["input"] = [
        {"role": "user", "content": [image, {"type": "input_text", "text": QUESTION}]}
    ]
    response = client.responses.create(**request, max_output_tokens=6)
    assert (response.output_text, response.usage.input_tokens) == (
        wanted,
        whole.usage.prompt_tokens,
    )
    events = client.responses.create(**request, max_output_tokens=6, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == wanted

    form = {"question": QUESTION, **GREEDY, **options}
    assert text_of(post_files(either, "/v1/ask", [A], **form)) == wanted
    *lines, done = (
        post_files(either, "/v1/ask", [A], **form, stream=True).text.strip().split("\n\n")
    )
    *chunks, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == wanted
    assert (last["usage"]["prompt_tokens"], done) == (whole.usage.prompt_tokens, "data: [DONE]")

    stored = part(f"scene:{store(either, A)['id']}")
    assert text_of(post_chat(either, stored, QUESTION, body=GREEDY, **options)) == wanted


def test_options_in_the_model_name(tiny):
    messages = [user(A, B, QUESTION)]
    assert_same(chat(tiny, messages, model="tiny@0.1"), chat(tiny, messages, retention=0.1))
    named = chat(tiny, messages, model="tiny@0.1:visionzip-2d")
    assert_same(named, chat(tiny, messages, retention=0.1, method="visionzip-2d"))
    assert_error(post_chat(tiny, A, body={"model": "tiny@7"}), 400, "retention", "(0, 1]")
    assert_error(post_chat(tiny, A, body={"model": "tiny@0.1:zip"}), 400, "method")
    assert_error(post_chat(tiny, A, body={"model": "tiny@0.1"}, retention=0.2), 400, "twice")
    assert_error(post_chat(tiny, A, body={"model": "other@0.1"}), 404, "other")


@pytest.mark.parametrize("frames", [1, 3, 7])
def test_the_prompt_shrinks_by_exactly_n_minus_k(either, frames):
    items = [A] * frames + [QUESTION]
    total = frames * (252 if either.model == "tiny" else 64)
    whole = post_chat(either, *items).json()["usage"]["prompt_tokens"]
    for thousandths in (1, 290, 333, 999):
        response = post_chat(either, *items, retention=thousandths / 1000)
        kept = max(1, total * thousandths // 1000)
        assert response.json()["usage"]["prompt_tokens"] == whole - total + kept
        counts = [int(response.headers[f"X-Visual-Tokens-{x}"]) for x in ("Before", "After")]
        assert counts == [total, kept]


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        *(("retention", value, "(0, 1]") for value in (0, -1, 30, float("nan"), True, "30%")),
        ("encoder_retention", 1.5, "(0, 1]"),
        ("method", "tome", "visionzip-2d"),
        ("fit", "stretch", "pad or crop"),
        ("seed", 0.5, "integer"),
        ("seed", 2**64, "integer"),
        ("focus", 17, "0 to 16"),
        ("show", "last", "-1 is the newest"),
        ("retension", 0.5, "retention"),
    ],
)
def test_a_bad_option_is_named_on_every_route(either, name, value, hint):
    scene = f"/v1/scenes/{store(either, A)['id']}"
    bodies = {
        "/v1/chat/completions": {"messages": [user(A)], "stream": True},
        "/v1/responses": {"input": "text alone"},
    }
    for route, body in bodies.items():
        content = json.dumps(body | {"merge3d": {name: value}})
        headers = {"Content-Type": "application/json"}
        assert_error(either.http.post(route, content=content, headers=headers), 400, name, hint)
    assert_error(post_files(either, "/v1/ask", [A], question="?", **{name: value}), 400, name, hint)
    for route in (f"{scene}/merge", f"{scene}/merge.png"):
        assert_error(either.http.get(route, params={name: value}), 400, name, hint)


def test_no_option_is_silently_ignored(tiny):
    assert_error(post_chat(tiny, A, body={"retention": 0.1}), 400, "retention", "misplaced")
    nested = {"chat_template_kwargs": {"merge3d": {"retention": 0.1}}}
    assert_error(post_chat(tiny, A, body=nested), 400, "misplaced")
    assert_error(post_chat(tiny, A, body={"merge3d": 0.1}), 400, "object")
    assert_error(post_files(tiny, "/v1/scenes", [A], retention=0.1), 400, "retention")
    body = {"messages": [user(A, QUESTION)], "merge3d": {"retention": 0.1}}
    wanted = post_chat(tiny, A, QUESTION, retention=0.1).json()["usage"]["prompt_tokens"]
    assert tiny.http.post("/tokenize", json=body).json()["count"] == wanted


def test_an_option_of_another_model_is_refused(smol):
    assert_error(post_chat(smol, A, fit="crop"), 400, "fit", "VG-LLM")


def test_each_option_changes_the_answer(tiny):
    variants = [{}, {"retention": 0.2}, {"encoder_retention": 0.5}, {"fit": "crop"}]
    variants += [{"method": m} for m in ("visionzip-2d", "visionzip-3d", "randomzip", "merge3d")]
    variants += [{"method": "randomzip", "seed": 1}, {"frame_labels": True}]
    messages = [user(*[A.with_name("d0.png")] * 4, QUESTION)]
    answers = [chat(tiny, messages, **{"retention": 0.3} | options) for options in variants]
    assert len({answer.choices[0].logprobs.content[0].logprob for answer in answers}) == len(
        variants
    )


def test_a_video_is_32_frames_on_every_route(tiny):
    clip = media_files.videos()["h264"][0]
    by_url = post_chat(tiny, part(clip, "video_url", "video/mp4"), QUESTION, retention=0.05)
    form = {"question": QUESTION, "retention": 0.05, "max_tokens": 2, "temperature": 0}
    assert text_of(by_url) == text_of(post_files(tiny, "/v1/ask", [clip], **form))
    stored = store(tiny, clip)
    assert stored["frames"] == 32
    assert stored["visual_tokens"] == int(by_url.headers["X-Visual-Tokens-Before"])


def test_a_stored_scene_serves_either_fit_and_mixes_with_frames(tiny):
    portrait = A.with_name("d0.png")
    scene = part(f"scene:{store(tiny, portrait, B)['id']}")
    for fit in ("pad", "crop"):
        stored = chat(tiny, [user(scene, C, QUESTION)], cold=True, fit=fit)
        assert_same(stored, chat(tiny, [user(portrait, B, C, QUESTION)], fit=fit))


@pytest.mark.parametrize("method", ["merge3d", "visionzip-3d", "merge3d-plus"])
def test_the_merge_route_equals_the_library(tiny, tiny_encoder, method):
    options = {"retention": 0.1, "method": method}
    merge = tiny.http.get(f"/v1/scenes/{store(tiny, A, B, C)['id']}/merge", params=options).json()
    plan = tiny_encoder([A, B, C], **options).plan
    assert (merge["kept"], merge["assignment"]) == (plan.kept.tolist(), plan.assignment.tolist())
    assert (merge["frames"], merge["rows"], merge["columns"]) == (3, 14, 18)


def test_the_picture_marks_the_kept_tokens(tiny):
    scene, options = f"/v1/scenes/{store(tiny, A)['id']}", {"retention": 0.1}
    plain, marked = (
        Image.open(io.BytesIO(tiny.http.get(f"{scene}/merge.png", params=p).content))
        for p in ({}, options)
    )
    centres = [(20 * (token % 18) + 10, 20 * (token // 18) + 10) for token in range(252)]
    clear = [i for i, xy in enumerate(centres) if plain.getpixel(xy) == marked.getpixel(xy)]
    assert clear == tiny.http.get(f"{scene}/merge", params=options).json()["kept"]


def test_a_deleted_scene_is_a_404_everywhere(tiny):
    scene, twin = store(tiny, A)["id"], store(tiny, A)["id"]
    assert scene != twin
    assert tiny.http.delete(f"/v1/scenes/{scene}").status_code == 200
    assert_error(tiny.http.delete(f"/v1/scenes/{scene}"), 404, "scene")
    assert_error(post_chat(tiny, part(f"scene:{scene}"), body={"stream": True}), 404, "scene")
    image = {"type": "input_image", "image_url": f"scene:{scene}", "detail": "auto"}
    assert_error(tiny.http.post("/v1/responses", json={"input": [user(image)]}), 404, "scene")
    for route in ("merge", "merge.png"):
        assert_error(tiny.http.get(f"/v1/scenes/{scene}/{route}"), 404, "scene")
    assert post_chat(tiny, part(f"scene:{twin}")).status_code == 200


def test_metrics_count_tokens_and_bytes(tiny):
    before = tiny.metrics()
    post_chat(tiny, A, B, retention=0.25).raise_for_status()
    after = tiny.metrics()
    names = [f"merge3d_visual_tokens_{moment}_total" for moment in ("before", "after")]
    assert [after[name] - before[name] for name in names] == [504, 126]
    assert all(after[f"merge3d_cache_bytes:{cache}"] > 0 for cache in ("encoder", "frames"))
    assert all(value > 0 for name, value in after.items() if "merge3d_stage_seconds" in name)
    assert all(after[f"merge3d_stage_duration_seconds_count:{stage}"] > 0 for stage in STAGES)
    assert after["merge3d_queue_wait_seconds_count"] > 0


def test_the_docs_describe_our_routes(tiny):
    assert "static/swagger-ui-bundle.js" in tiny.http.get("/docs").text
    spec = tiny.http.get("/openapi.json").json()
    schemas = spec["components"]["schemas"]
    assert "merge3d" in schemas["ChatRequest"]["properties"]
    assert {"frames", "question", "retention", "fit"} < set(schemas["AskForm"]["properties"])
    assert list(spec["paths"]["/v1/ask"]["post"]["requestBody"]["content"]) == [
        "multipart/form-data"
    ]
    assert "422" not in spec["paths"]["/v1/ask"]["post"]["responses"]
