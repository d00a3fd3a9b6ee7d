"""Random stores, appends, deletes and reads from several clients, checked against the replies.

A replica is a function (action, name, sources, key) that gives a status and, for a read, the
sources of the scene's frames. It raises `ConnectionError` if it dies before it has answered.
"""

import io
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
from PIL import Image

from tests.support.calls import until
from tests.support.samples import encode

NAMES = "crash one", "crash two"
ACTIONS = {"store": 3, "append": 6, "delete": 1, "read": 3}
STATUSES = {"store": (200, 409), "append": (200, 404), "delete": (200, 404), "read": (200, 404)}


@dataclass
class Call:
    action: str
    name: str
    sources: list[str] = field(default_factory=list)  # those sent, or those read
    start: float = field(default_factory=time.monotonic)
    end: float = 0
    status: int = 0
    attempts: int = 0


def picture_of(source, size=(518, 28)):
    """Noise, so that a few frames overflow SQLite's cache and reach the file before the commit."""
    return Image.frombytes("RGB", size, random.Random(source).randbytes(3 * size[0] * size[1]))


def run(replicas, seed, meanwhile, clients=4):
    """Clients work until `meanwhile` returns. A call that gets no answer is sent again."""
    calls, going = [], True

    def make(call, key, rng):
        while not call.status:
            call.attempts += 1
            try:
                call.status, read = rng.choice(replicas)(call.action, call.name, call.sources, key)
            except ConnectionError:
                time.sleep(0.01)
        call.end, call.sources = time.monotonic(), read or call.sources
        calls.append(call)

    def client(number):
        rng, count = random.Random(f"{seed} {number}"), 0
        while going:
            (action,) = rng.choices(list(ACTIONS), list(ACTIONS.values()))
            key, count = f"{seed}-{number}-{count}", count + 1
            frames = rng.choice([1, 2, 3, 60]) if action in ("store", "append") else 0
            make(Call(action, rng.choice(NAMES), [f"{key}.{i}" for i in range(frames)]), key, rng)

    with ThreadPoolExecutor(clients) as pool:
        working = [pool.submit(client, number) for number in range(clients)]
        try:
            meanwhile(calls)
        finally:
            going = False
        for future in working:
            future.result()
    for name in NAMES:
        make(Call("read", name), "", random.Random(seed))
    return calls


def wait_for_more(calls, count):
    wanted = len(calls) + count
    until(lambda: len(calls) >= wanted)


def check(calls):
    assert not [call for call in calls if call.status not in STATUSES[call.action]]
    assert {call.action for call in calls if call.status == 200} == set(ACTIONS)
    for name in NAMES:
        own = [call for call in calls if call.name == name]
        writes = {call.sources[0]: call for call in own if call.action in ("store", "append")}
        # One whose answer was lost may have taken effect, whatever its next attempt was told.
        deletes = [c for c in own if c.action == "delete" and (c.status == 200 or c.attempts > 1)]
        for read in (call for call in own if call.action == "read"):
            _check_read(read, writes, deletes)


def _check_read(read, writes, deletes):
    seen = [writes[source] for source in read.sources if source in writes]
    assert read.sources == [source for write in seen for source in write.sources], "a torn write"
    assert len(set(read.sources)) == len(read.sources), "a write took effect twice"
    assert [write.action for write in seen] == ["store", *["append"] * len(seen)][: len(seen)]
    for write in seen:
        assert write.status == 200 or write.attempts > 1, "a refused write took effect"
        later = [d for d in deletes if d.status == 200 and write.end < d.start < d.end < read.start]
        assert not later, "a deleted scene came back"
    for write in writes.values():
        if write.status == 200 and write.end < read.start and write.sources[0] not in read.sources:
            excuses = [d for d in deletes if d.end > write.start and d.start < read.end]
            assert excuses, "an acknowledged write was lost"


def over_http(current_server):
    """A replica that is whichever server the function gives."""

    def replica(action, name, sources, key):
        http, route = current_server().http, f"/v1/scenes/{name}"
        files = [("frames", (source, encode(picture_of(source)))) for source in sources]
        sent = {"files": files, "headers": {"Idempotency-Key": key}}
        try:
            if action == "store":
                return http.post("/v1/scenes", data={"name": name}, **sent).status_code, None
            if action == "append":
                return http.post(f"{route}/frames", **sent).status_code, None
            if action == "delete":
                return http.delete(route).status_code, None
            reply = http.get(f"{route}/frames")
        except httpx.TransportError:
            raise ConnectionError from None
        return reply.status_code, [frame["source"] for frame in reply.json().get("data", ())]

    return replica


def check_pictures(server):
    """Every frame that is left is the one that was sent. Then the scenes are deleted."""
    for name in NAMES:
        route = f"/v1/scenes/{name}"
        for frame in server.http.get(f"{route}/frames").json().get("data", ()):
            stored = server.http.get(f"{route}/frames/{frame['index']}").raise_for_status()
            pixels = Image.open(io.BytesIO(stored.content)).tobytes()
            assert pixels == picture_of(frame["source"]).tobytes()
        server.http.delete(route)
