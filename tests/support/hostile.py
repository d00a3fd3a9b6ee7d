"""Requests that could harm other clients. Each must be refused at little cost."""

import gzip
import json

from tests.support.calls import A, user
from tests.support.media_files import flat_png
from tests.support.samples import part

CHAT, MB = "/v1/chat/completions", 2**20


def refusals(megabytes):
    """Name to (route, body, headers, a word of the reason). Large bodies have this size."""
    words, some = "door " * (megabytes * MB // 5), "door " * (min(megabytes, 6) * MB // 5)
    turn, asked = {"role": "user", "content": "a"}, {"messages": [user(A, "?")]}
    bodies = {
        "long text": (CHAT, {"messages": [user(words)]}, "too long"),
        "text under the size limit": (CHAT, {"messages": [user(some)]}, "context"),
        "long text to /tokenize": ("/tokenize", {"prompt": some}, "context"),
        "long instructions": ("/v1/responses", {"input": "?", "instructions": some}, "context"),
        "100,000 messages": (CHAT, {"messages": [turn] * 100_000}, "messages"),
        "60,000 inputs": ("/v1/responses", {"input": [turn] * 60_000}, "messages"),
        "8,000 messages": (CHAT, {"messages": [user("a b c d")] * 8000}, "context"),
        "8,000 wrong inputs": ("/v1/responses", {"input": [{}] * 8000}, "input"),
        "60,000 parts": (CHAT, {"messages": [user(*["a b"] * 60_000)]}, "too long"),
        "60,000 wrong parts": ("/v1/responses", {"input": [user(*[{}] * 60_000)]}, ""),
        "a long list of wrong values": (CHAT, asked | {"stop_token_ids": ["a"] * 190_000}, ""),
        "millions of tokens": ("/detokenize", {"tokens": [1] * 2 * MB}, "too long"),
        "8,000 wrong messages": (CHAT, {"messages": [{"role": 1}] * 8000}, "messages"),
        "60,000 wrong tools": ("/v1/responses", {"input": "?", "tools": [{}] * 60_000}, "tools"),
        "a large n": (CHAT, asked | {"n": 10_000}, "128"),
        "a large file that is no video": (
            CHAT,
            {"messages": [user(part(bytes(megabytes * MB * 3 // 4), "video_url"))]},
            "frame 1",
        ),
        "a huge PNG": (CHAT, {"messages": [user(flat_png(13000, 13000))]}, "80,000,000"),
    }
    cases = {
        name: (route, json.dumps(body).encode(), {}, word)
        for name, (route, body, word) in bodies.items()
    }
    bomb = gzip.compress(bytes(16 * MB)) * 256
    return cases | {"a gzip bomb": (CHAT, bomb, {"Content-Encoding": "gzip"}, "limit")}
