"""What a large cold scene does to everyone else, on SmolVLM2. Flags go to `merge3d serve`."""

import secrets
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from statistics import median

import httpx

from benchmarks.interfaces import Chat, Request
from merge3d.backbones import CPU_MODEL
from merge3d.markdown import table
from tests.support.samples import part, unseen_files
from tests.support.servers import MERGE3D, Server

ROUTE = "/v1/chat/completions"
LARGE, KNOWN, REPEATS = 32, 16, 3
RETENTION = 0.1


@contextmanager
def stream(server: Server) -> Iterator[list[float]]:
    """Keeps an answer streaming, and lists when its tokens arrive."""
    body = {"messages": [{"role": "user", "content": "Count."}], "stream": True}
    body |= {"max_tokens": 8000, "ignore_eos": True}
    times: list[float] = []
    stop = threading.Event()

    def read(lines: Iterator[str]) -> None:
        while not stop.is_set() and next(lines, None):
            times.append(time.perf_counter())

    with server.http.stream("POST", ROUTE, json=body) as response, ThreadPoolExecutor(1) as reader:
        lines = filter(None, response.raise_for_status().iter_lines())
        next(lines)
        reader.submit(read, lines)
        try:
            yield times
        finally:
            stop.set()


def small_requests(server: Server, known: list[bytes], retention: float) -> dict[str, float]:
    chat, question = Chat(server, retention=RETENTION), f"Is {secrets.randbelow(99)} on the wall?"
    return {
        "follow-up": chat(Request(known, question)).first_token,
        "known scene at a new ratio": Chat(server, retention=retention)(Request(known)).first_token,
        "one cold frame": chat(Request(unseen_files("PNG", 1))).first_token,
    }


def hang_up(server: Server, size: tuple[int, int] = (640, 480), after: float = 4) -> float:
    """Seconds from a hang-up until the server's processes are idle."""
    content = [*map(part, unseen_files("PNG", LARGE, size)), {"type": "text", "text": "?"}]
    with suppress(httpx.ReadTimeout):
        server.http.post(
            ROUTE, json={"messages": [{"role": "user", "content": content}]}, timeout=after
        )
    start, processes = time.perf_counter(), server.processes()
    while True:
        idle_since, used = time.perf_counter(), sum(sum(p.cpu_times()[:2]) for p in processes)
        time.sleep(0.2)
        if sum(sum(p.cpu_times()[:2]) for p in processes) - used < 0.05:
            return idle_since - start


def measure(server: Server, ratios: Iterator[float]) -> dict[str, float]:
    chat, known = Chat(server, retention=RETENTION), unseen_files("PNG", KNOWN)
    times = {f"{KNOWN} cold frames, alone": chat(Request(known)).first_token}
    times |= {f"{k}, alone": v for k, v in small_requests(server, known, next(ratios)).items()}
    alone = chat(Request(known, tokens=65))
    times["a token, alone"] = (alone.total - alone.first_token) / 64
    request = Request(unseen_files("PNG", LARGE))
    with stream(server) as tokens, ThreadPoolExecutor(1) as client:
        large = client.submit(chat, request)
        time.sleep(4)
        busy = small_requests(server, known, next(ratios))
        times[f"{LARGE} cold frames, beside the others"] = large.result().first_token
    gaps = [later - earlier for earlier, later in pairwise(tokens)]
    times |= {f"{name}, meanwhile": seconds for name, seconds in busy.items()}
    times |= {"a token, meanwhile": median(gaps), "longest gap in the stream": max(gaps)}
    return times | {"work after a hang-up": hang_up(server)}


def main() -> None:
    with Server([MERGE3D, "serve", CPU_MODEL, *sys.argv[1:]], timeout=1800) as server:
        Chat(server, retention=RETENTION)(Request(unseen_files("PNG", 2), tokens=4))  # warm-up
        ratios = (RETENTION + step / 500 for step in range(1, 99))
        runs = [measure(server, ratios) for _ in range(REPEATS)]
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    print(table([{"seconds": k, "median": median(v), "worst": max(v)} for k, v in columns.items()]))


if __name__ == "__main__":
    main()
