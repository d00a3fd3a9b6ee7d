"""Good, bad and abandoned requests at once, against tiny VG-LLM on loopback.

The encoder is killed three times. Exits non-zero on a 5xx other than 503, an answer unlike its lone
run, or growing memory.
"""

import gzip
import json
import random
import socket
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import mean
from typing import Any

import httpx
from tqdm import tqdm

from benchmarks.measure import MB
from merge3d.options import METHODS
from tests.support import twins
from tests.support.calls import user
from tests.support.hostile import refusals
from tests.support.kit import KIT, write_checkpoint
from tests.support.samples import part, unseen_files
from tests.support.servers import MERGE3D, Server

Body = dict[str, Any]
ROUTE = "/v1/chat/completions"
GZIP = {"Content-Encoding": "gzip"}
SIZES = (300, 40), (320, 60), (400, 100)  # low frames keep the encoders' share small
GROWTH_LIMIT = 0.01  # from the third quarter's mean memory to the fourth's
# Small caches fill within the first half, and keep evicting.
FLAGS = "--encoder-cache-mb 32 --frame-cache-mb 16 --max-requests 14 --kv-cache-memory-bytes 64M"
FLAGS += " --stall-seconds 3"


def good(rng: random.Random) -> Body:
    frames = [unseen_files("PNG", 1, rng.choice(SIZES))[0] for _ in range(rng.randint(1, 3))]
    content = [*map(part, frames)]
    content.insert(rng.randint(1, len(content)), {"type": "text", "text": "Where is the sofa?"})
    options = {
        "retention": rng.choice([1, 0.5, 0.3, 0.1]),
        "method": rng.choice(METHODS),
        "encoder_retention": rng.choice([1, 1, 0.5]),
    }
    messages = [{"role": "user", "content": content}]
    fixed = {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
    fixed |= {rng.choice(["logprobs", "echo", "include_reasoning"]): True}
    return {"messages": messages, "merge3d": options, **fixed}


def spoiled(body: Body, rng: random.Random) -> Body:
    def adding(*parts: Any) -> Body:
        return {
            "messages": [{"role": "user", "content": [*body["messages"][0]["content"], *parts]}]
        }

    frame = unseen_files("PNG", 1, SIZES[0])[0]
    faults: list[Body] = [
        {"merge3d": {"retention": 30}},
        {"merge3d": {"retension": 0.1}},
        {"max_tokens": 10**7},
        {"store": True},
        {"structured_outputs": {"choice": ["a"]}, "allowed_token_ids": [5]},
        {"response_format": {"type": "json_object"}, "use_beam_search": True},
        adding(part(frame[: len(frame) // 2])),
        adding(part(b"%PDF-1.7")),
        adding(*[part(frame)] * 64),
        adding({"type": "text", "text": "<|image_pad|>"}),
    ]
    return body | rng.choice(faults)


class Soak:
    def __init__(self, server: Server, scenes: int) -> None:
        self._server, rng = server, random.Random(0)
        self._bodies = [good(rng) for _ in range(scenes)]
        self._hostile = list(refusals(megabytes=9).values())
        self._odd = [twins.pair(case)[1] for case in twins.cases() if "folder" not in case]
        self._lone = [self._tokens(self._post(body)) for body in tqdm(self._bodies, "lone runs")]

    def request(self, seed: int) -> str:
        """One request, and what became of it. Faults start with FAULT."""
        rng = random.Random(seed)
        index, kind = rng.randrange(len(self._bodies)), rng.random()
        body = self._bodies[index] | {"cache_salt": str(rng.randrange(3))}
        if kind < 0.15:
            return self._abandon(good(rng), rng)
        if kind > 0.99:
            return self._stall()
        if kind > 0.96:
            route, content, headers, _ = rng.choice(self._hostile)
            response = self._server.http.post(route, content=content, headers=headers)
            wanted, outcome = (400, 413), "hostile request refused"
        elif kind > 0.9:
            read = {"messages": [user(part(rng.choice(self._odd), "video_url"))]}
            response = self._server.http.post("/tokenize", json=read)
            wanted, outcome = (200, 200), "unusual file read"
        elif kind < 0.35:
            response = self._post(spoiled(body, rng))
            wanted, outcome = (400, 400), "bad request refused"
        else:
            response, wanted, outcome = self._post(body, packed=kind > 0.8), (200, 200), ""
        if response.status_code == 503 and "Retry-After" in response.headers:
            time.sleep(float(response.headers["Retry-After"]))
            return (
                f"503 with Retry-After: {'encoder' if 'encoder' in response.text else 'queue full'}"
            )
        if response.status_code not in wanted:
            return f"FAULT: status {response.status_code}: {response.text[:200]}"
        if outcome:
            return outcome
        same = self._tokens(response) == self._lone[index]
        return "answer equal to its lone run" if same else "FAULT: answer unlike its lone run"

    def _abandon(self, body: Body, rng: random.Random) -> str:
        """Hang up while the frames are read, in the queue, or in mid-stream."""
        body |= {"stream": True, "max_tokens": 2000, "ignore_eos": True}
        timeout = httpx.Timeout(60, read=rng.choice([0.01, 0.2, 60]))
        stream = self._server.http.stream("POST", ROUTE, json=body, timeout=timeout)
        with suppress(httpx.ReadTimeout), stream as response:
            if response.status_code not in (200, 503):
                return f"FAULT: status {response.status_code}"
            next(response.iter_lines())
        return "abandoned"

    def _stall(self) -> str:
        with socket.create_connection(("127.0.0.1", self._server.port), timeout=60) as connection:
            head = f"POST {ROUTE} HTTP/1.1\r\nAuthorization: Bearer {self._server.key}\r\n"
            connection.sendall(f"{head}Host: soak\r\nContent-Length: 99\r\n\r\n{{".encode())
            status = connection.recv(12)[-3:].decode()
        return "stalled upload ended" if status in ("408", "503") else f"FAULT: status {status}"

    def _post(self, body: Body, packed: bool = False) -> httpx.Response:
        if packed:  # and with no content type
            content = gzip.compress(json.dumps(body).encode())
            return self._server.http.post(ROUTE, content=content, headers=GZIP)
        return self._server.http.post(ROUTE, json=body)

    def _tokens(self, response: httpx.Response) -> list[int]:
        return response.raise_for_status().json()["choices"][0]["token_ids"]


def tiny_server(folder: str, flags: str) -> Server:
    write_checkpoint(KIT / "models" / "tiny-v2", Path(folder), None, 5000)
    return Server([MERGE3D, "serve", folder, "--dtype", "float32", *flags.split()])


def kill_an_encoder(server: Server) -> None:
    for _ in range(600):  # the last one's successor may still be starting
        if encoders := server.named("Encoder"):
            return encoders[0].kill()
        time.sleep(0.1)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--kills", type=int, default=3, help="spread over the first half")
    args = parser.parse_args()
    kills = {args.requests * (n + 1) // (2 * args.kills + 2) for n in range(args.kills)}
    outcomes, memory = Counter[str](), []
    with tempfile.TemporaryDirectory() as folder, tiny_server(folder, FLAGS) as server:
        soak = Soak(server, max(1, args.requests // 10))
        with ThreadPoolExecutor(args.clients) as clients:
            for outcome in tqdm(
                clients.map(soak.request, range(args.requests)), "soak", args.requests
            ):
                outcomes[outcome] += 1
                memory.append(server.resident_bytes() / MB)
                if len(memory) in kills:
                    kill_an_encoder(server)
        restarts = int(server.metrics()["merge3d_encoder_restarts_total"])
        outcomes["encoder restarts" if restarts == args.kills else "FAULT: restarts"] = restarts
        if not server.healthy():
            outcomes["FAULT: unhealthy at the end"] += 1

    quarters = [mean(memory[i * len(memory) // 4 : (i + 1) * len(memory) // 4]) for i in range(4)]
    if quarters[3] > quarters[2] * (1 + GROWTH_LIMIT):
        outcomes["FAULT: memory grows"] += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:6} {outcome}")
    print("mean resident MB by quarter:", *map(round, quarters))
    sys.exit(any(outcome.startswith("FAULT") for outcome in outcomes))


if __name__ == "__main__":
    main()
