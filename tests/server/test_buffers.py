"""Rows in shared memory: a buffer is used again only when nobody can still read it."""

import os
import socket
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.multiprocessing

from merge3d_server.encoding import buffers
from tests.support.calls import assert_same, chat, picture, until, user
from tests.support.samples import encode


@pytest.fixture
def send():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        lender = buffers.Lender(theirs)
        yield lambda rows: buffers.borrow(ours, lender.lend(rows))


def rows(value, count=1000):
    return torch.full((count, 300), value, dtype=torch.bfloat16)


def buffer_of(tensor):
    return os.fstat(tensor.untyped_storage()._get_shared_fd()).st_ino


def mapped(pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "merge3d-rows" in line}


def test_rows_arrive_whole_at_any_size_and_layout(send):
    for sent in rows(1, 1), torch.randn(700, 301), torch.randn(700, 301).half().T.repeat(2, 1):
        assert torch.equal(send(sent), sent)


def test_a_buffer_waits_for_its_last_reader(send):
    first = send(rows(1))
    place, on_its_way = buffer_of(first), ForkingPickler.dumps(first)  # as vLLM's queue sends it
    del first
    second = send(rows(2))
    arrived = ForkingPickler.loads(on_its_way)[:5]
    third = send(rows(3))
    assert [x.unique().item() for x in (arrived, second, third)] == [1, 2, 3]
    del arrived
    until(lambda: buffer_of(send(rows(4, 990))) == place)


def test_idle_buffers_are_given_up(send, monkeypatch):
    monkeypatch.setattr(buffers, "SPARE_BYTES", 2**21)
    before, held = mapped(), [send(rows(value)) for value in range(9)]
    assert len(mapped() - before) == 9
    held.clear()
    send(rows(9))
    assert len(mapped() - before) == 3


def test_the_engine_reads_the_encoders_own_memory(tiny):
    frames = [encode(picture(seed, (518, 518))) for seed in (901, 902)]
    (engine,), (encoder,) = tiny.named("Engine"), tiny.named("Encoder")
    body = {"messages": [user(*frames, "?")], "stream": True, "ignore_eos": True}
    with tiny.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        assert mapped(engine.pid) & mapped(encoder.pid)
    assert_same(*(chat(tiny, body["messages"], cold=True) for _ in range(2)))
