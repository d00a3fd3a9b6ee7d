"""Whatever passes validation must not raise in the worker, which would end the server."""

import secrets
from decimal import Decimal

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from merge3d.capture.formats.reading import CaptureOptions
from merge3d.options import METHODS
from tests.support.calls import A, B, picture, post_chat, store, user
from tests.support.samples import encode

SHARE = st.one_of(st.floats(0, 1, exclude_min=True), st.sampled_from([1, 0.999, 0.5, 1e-9]))
OPTIONS = st.fixed_dictionaries(
    {"retention": SHARE, "method": st.sampled_from(METHODS)},
    optional={
        "encoder_retention": SHARE,
        "seed": st.integers(-(2**63), 2**63 - 1),
        "frame_labels": st.booleans(),
        "keyframes": st.integers(1, 3),
        "focus": st.integers(0, 1),
    },
)
SIZE = st.tuples(st.integers(1, 900), st.integers(1, 200))
FRAME = st.builds(lambda seed, size: encode(picture(seed, size)), st.integers(0, 3), SIZE)
TEXT = st.text(max_size=12)


def check(server, items, options):
    """vLLM raises unless the rows fill the placeholder, so a 200 shows that they do."""
    response = post_chat(server, *items, **options)
    assert response.status_code == 200, response.text
    before, after = (int(response.headers[f"X-Visual-Tokens-{x}"]) for x in ("Before", "After"))
    if not options.get("focus"):
        assert after == max(1, int(Decimal(str(options["retention"])) * before))
    whole = {"messages": [user(*items)], "merge3d": options | {"retention": 1}}
    length = server.http.post("/tokenize", json=whole).json()["count"]
    assert response.json()["usage"]["prompt_tokens"] == length - before + after


@settings(max_examples=60)
@given(
    items=st.tuples(st.lists(FRAME | TEXT, max_size=4), FRAME, st.lists(TEXT, max_size=1)),
    options=OPTIONS,
    fit=st.sampled_from(["pad", "crop"]),
)
def test_vgllm(tiny, items, options, fit):
    check(tiny, [*items[0], items[1], *items[2]], options | {"fit": fit})


@settings(max_examples=5)
@given(items=st.tuples(st.lists(FRAME | TEXT, max_size=2), FRAME), options=OPTIONS)
def test_smolvlm(smol, items, options):
    check(smol, [*items[0], items[1]], options)


def test_a_seed_gives_one_answer_however_the_prompt_is_chunked(tiny):
    body = {"seed": 7, "temperature": 1, "max_tokens": 12, "cache_salt": "seeded"}
    chunked, from_the_prefix_cache = (
        post_chat(tiny, A, B, "?", body=body).raise_for_status().json()["choices"] for _ in "12"
    )
    assert chunked == from_the_prefix_cache


TOKEN_IDS = st.lists(st.sampled_from([0, 5, 99, -1, 10**7]), max_size=3)
SAMPLING = {
    "seed": st.sampled_from([0, -1, 2**63 - 1]),
    "temperature": st.sampled_from([0, 1e-9, 1, 2]),
    "n": st.integers(1, 3),
    "top_p": st.sampled_from([1e-9, 0.5]),
    "top_k": st.sampled_from([-1, 1, 10**7]),
    "min_p": st.sampled_from([0.1, 1]),
    "min_tokens": st.integers(0, 2),
    "presence_penalty": st.sampled_from([-2, 2]),
    "repetition_penalty": st.sampled_from([1e-9, 2]),
    "logprobs": st.just(True),
    "prompt_logprobs": st.integers(0, 2),
    "echo": st.just(True),
    "stream": st.just(True),
    "use_beam_search": st.just(True),
    "truncate_prompt_tokens": st.sampled_from([-1, 5, 150]),
    "logit_bias": TOKEN_IDS.map(lambda ids: dict.fromkeys(ids, 100)),
    "allowed_token_ids": TOKEN_IDS,
    "stop_token_ids": TOKEN_IDS,
    "logprob_token_ids": TOKEN_IDS,
    "bad_words": st.just(["a b"]),
    "response_format": st.just({"type": "json_object"}),
}


def is_faulty(body):
    """By vLLM's rules and ours. Every other body must be answered."""
    get, beams, grammar = body.get, "use_beam_search" in body, "response_format" in body
    lists = [name for name in body if name.endswith("token_ids") or name == "logit_bias"]
    unknown_token = any(token in (-1, 10**7) for name in lists for token in body[name])
    lost_in_beams = (
        *("logit_bias", "allowed_token_ids", "stop_token_ids", "bad_words", "min_tokens"),
        *("presence_penalty", "response_format", "logprob_token_ids"),
    )
    return any(
        [
            unknown_token,
            get("truncate_prompt_tokens") in (5, 150),  # the scene does not fit
            get("stream") and get("prompt_logprobs"),
            get("logprob_token_ids") and not get("logprobs"),
            grammar and (get("allowed_token_ids") or get("bad_words")),
            beams and any(map(get, lost_in_beams)),
            not beams and get("allowed_token_ids") == [],
            not beams and get("temperature") == 0 and get("n", 1) > 1,
        ]
    )


@settings(max_examples=120)
@given(data=st.data(), names=st.lists(st.sampled_from(list(SAMPLING)), max_size=4, unique=True))
def test_vllms_own_parameters_with_a_chunked_scene(tiny, data, names):
    body = {"temperature": 1, "cache_salt": secrets.token_hex(8)}
    body |= {name: data.draw(SAMPLING[name], label=name) for name in names}
    response = post_chat(tiny, A, B, "?", body=body, retention=0.5)
    assert response.status_code == (400 if is_faulty(body) else 200), response.text[:300]
    assert tiny.healthy()


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/v1/ask"),
        ("POST", "/v1/scenes"),
        ("POST", "/v1/scenes/{scene_id}/frames"),
        ("GET", "/v1/scenes/{scene_id}"),
        ("GET", "/v1/scenes/{scene_id}/frames"),
        ("DELETE", "/v1/scenes/{scene_id}"),
        ("GET", "/v1/scenes/{scene_id}/objects"),
        ("GET", "/v1/scenes/{scene_id}/merge"),
        ("GET", "/v1/scenes/{scene_id}/merge.png"),
    ],
)
def test_schemathesis_finds_no_server_error(tiny, method, path):
    operation = schemathesis.openapi.from_dict(tiny.http.get("/openapi.json").json())[path][method]
    modes = schemathesis.GenerationMode
    frame = encode(picture(size=(518, 56)))
    scene, statuses = store(tiny, frame)["id"], set()

    @settings(max_examples=30)
    @given(
        case=st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes),
        real=st.booleans(),
    )
    def call(case, real):
        # Random bytes and ids stop at the first check, so half the cases get real ones.
        if real and "scene_id" in path:
            case.path_parameters = {"scene_id": scene}
        if real and isinstance(case.body, dict):
            for name in "capture", *CaptureOptions.model_fields:  # which do not go with frames
                case.body.pop(name, None)
            case.body |= {"frames": [frame]} | ({"max_tokens": 2} if path == "/v1/ask" else {})
        response = case.call(base_url=tiny.url, headers={"Authorization": f"Bearer {tiny.key}"})
        case.validate_response(response, checks=[not_a_server_error])
        statuses.add(response.status_code)

    call()
    assert 200 in statuses and statuses & {400, 404}
    assert tiny.healthy()
