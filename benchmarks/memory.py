"""The server's peak memory: for refusals, for decoding, and as a scene grows.

Tiny VG-LLM, with low frames so that a CPU finishes. At 320 frames one head's global attention map
would take 9 GB, and a map of all visual tokens 500 MB.
"""

import json
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from benchmarks.interfaces import Ask, Request
from benchmarks.measure import peak_mb, reset_peak
from benchmarks.refusals import cost
from benchmarks.soak import tiny_server
from merge3d.markdown import table
from tests.support.calls import picture, user
from tests.support.hostile import CHAT, refusals
from tests.support.samples import encode, unseen_files
from tests.support.servers import Server

Rows = Iterator[dict[str, Any]]
FRAMES = 32, 80, 160, 320
SIZE = 1036, 112
FLAGS = f"--max-frames {FRAMES[-1]} --encoder-cache-mb 0 --frame-cache-mb 0 --max-model-len 32768"


def refusing(server: Server) -> Rows:
    for name, (route, body, headers, _) in refusals(megabytes=512).items():
        yield {"request": name} | cost(server, route, body, headers)


def decoding(server: Server) -> Rows:
    """At the model's size, 40 of these frames are 23 MB. Decoded, each is 12 MB."""
    for kind in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"):
        file = encode(picture(size=(2000, 1500)), kind, speed=10, enc_params={"preset": "fast"})
        body = json.dumps({"messages": [user(*[file] * 40)], "merge3d": {"retention": 0.01}})
        row = cost(server, "/tokenize", body.encode(), {})
        yield {"40 frames of 3 megapixels": kind, "growth MB": row["growth MB"]}
    photo = encode(picture().resize((16320, 12240), 0), "JPEG")
    row = cost(server, "/tokenize", json.dumps({"messages": [user(*[photo] * 4)]}).encode(), {})
    yield {"40 frames of 3 megapixels": "4 JPEGs of 200", "growth MB": row["growth MB"]}


def choices(server: Server) -> Rows:
    asked = {"messages": [user(*unseen_files("PNG", 32, SIZE))], "max_tokens": 2}
    for n in (1, 1, 128):
        row = cost(server, CHAT, json.dumps(asked | {"n": n}).encode(), {})
        yield {"n": n, "status": row["status"], "growth MB": row["growth MB"]}


def scenes(server: Server) -> Rows:
    pids = [process.pid for process in server.processes()]
    idle = sum(map(reset_peak, pids))
    for frames in FRAMES:
        for method in ("visionzip-3d", "merge3d-plus"):
            Ask(server, retention=0.1, method=method)(Request(unseen_files("PNG", frames, SIZE)))
        extra = sum(map(peak_mb, pids)) - idle
        yield {"frames": frames, "peak MB over idle": round(extra), "per frame": extra / frames}


def main() -> None:
    parts = {part.__name__: part for part in (scenes, refusing, decoding, choices)}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as folder, tiny_server(folder, FLAGS) as server:
        Ask(server, retention=0.1)(Request(unseen_files("PNG", 1, SIZE)))
        for name in chosen:
            print(table(list(parts[name](server))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
