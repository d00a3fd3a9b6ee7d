"""Requests and files that the server tests share."""

import secrets
import time
from collections import Counter

import numpy as np
import openai
import psutil
import pytest
from PIL import Image

from tests.support.kit import KIT
from tests.support.samples import part

A, B, C = (KIT / "frames" / f"a{i}.png" for i in range(3))
QUESTION = "What is in this room?"


class Tally(Counter):
    """Adds up what the library reports."""

    def __call__(self, name, amount):
        self[name] += amount


def until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("the condition never came true")


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def endless():
    return {
        "messages": [user(A, "Go on.")],
        "stream": True,
        "max_tokens": 20000,
        "ignore_eos": True,
    }


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key or "-", max_retries=0)


def picture(seed=0, size=(320, 240)):
    """Smooth, so that lossy formats keep it, and with no symmetry."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def user(*items):
    """A user turn. Strings are text, dicts are parts, and anything else is a frame."""
    return {"role": "user", "content": [_content(item) for item in items]}


def _content(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return item if isinstance(item, dict) else part(item)


def post_chat(server, *items, body=None, **options):
    request = {"messages": [user(*items)], "max_tokens": 2, "temperature": 0, "merge3d": options}
    return server.http.post("/v1/chat/completions", json=request | (body or {}))


def post_files(server, route, files, **fields):
    contents = [file if isinstance(file, bytes) else file.read_bytes() for file in files]
    uploads = [("frames", ("frame.png", content, "image/png")) for content in contents]
    return server.http.post(route, files=uploads, data=fields)


def store(server, *files):
    return post_files(server, "/v1/scenes", files).raise_for_status().json()


def chat(server, messages, max_tokens=4, cold=False, model=None, **options):
    """A greedy answer through the SDK. `cold` keeps it from hitting vLLM's prefix cache."""
    body = {"merge3d": options, "repetition_penalty": 1, "return_token_ids": True}
    body |= {"return_tokens_as_token_ids": True}
    return sdk(server).chat.completions.create(
        model=model or server.model,
        messages=messages,
        temperature=0,
        max_tokens=max_tokens,
        logprobs=True,
        top_logprobs=5,
        extra_body=body | ({"cache_salt": secrets.token_hex(8)} if cold else {}),
    )


def tokens(completion):
    return completion.choices[0].token_ids


def logprobs(completion):
    return [
        top.logprob for step in completion.choices[0].logprobs.content for top in step.top_logprobs
    ]


def assert_same(ours, theirs):
    assert tokens(ours) == tokens(theirs)
    assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=1e-3)


def assert_logprobs(completion, wanted, tolerance=1e-3):
    """Each step's five best tokens have the log probabilities in `wanted` [steps, vocabulary]."""
    for step, row in zip(completion.choices[0].logprobs.content, wanted, strict=True):
        for top in step.top_logprobs:
            token = int(top.token.removeprefix("token_id:"))
            assert top.logprob == pytest.approx(float(row[token]), abs=tolerance), (top, row[token])


def assert_error(response, status, *words):
    assert response.status_code == status, response.text[:500]
    message = response.json()["error"]["message"]
    assert all(word in message for word in words), message
