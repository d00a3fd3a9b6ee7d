"""Storing, indexing, search, objects and export, through HTTP, the client and the command.

python -m benchmarks.features CAPTURE... [--laps N]

With `--laps`, the last capture is also repeated so many times, which makes a long one.
"""

import shutil
import subprocess
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from benchmarks.captures import seconds
from merge3d.backbones import CPU_MODEL
from merge3d.capture.formats import read_files
from merge3d.markdown import table
from merge3d_client import Client
from tests.support.servers import MERGE3D, Server

Steps = dict[str, Callable[[], object]]


def over_http(url: str, packed: Path, out: Path) -> Steps:
    http = httpx.Client(base_url=f"{url}/v1/scenes", timeout=None)

    def get(route: str, **query: str) -> bytes:
        return http.get(f"/timed/{route}", params=query).raise_for_status().content

    def store() -> None:
        with packed.open("rb") as file:
            sent = http.post(f"{url}/v1/scenes", data={"name": "timed"}, files={"capture": file})
        sent.raise_for_status()

    return {
        "store": store,
        "search": lambda: get("search", query="a window"),
        "objects": lambda: get("objects", query="chair"),
        "export": lambda: out.write_bytes(get("export")),
    }


def by_client(url: str, packed: Path, out: Path) -> Steps:
    client = Client(url, timeout=None)
    return {
        "store": lambda: client.store("timed", packed),
        "search": lambda: client.open("timed").search("a door"),
        "objects": lambda: client.open("timed").objects("table"),
        "export": lambda: client.open("timed").export(out),
    }


def by_command(url: str, packed: Path, out: Path) -> Steps:
    def run(*words: object) -> None:
        command = [MERGE3D, "scenes", *map(str, words), "--url", url]
        subprocess.run(command, check=True, capture_output=True)

    return {
        "store": lambda: run("add", packed, "--name", "timed", "--no-wait"),
        "search": lambda: run("search", "timed", "a lamp"),
        "objects": lambda: run("objects", "timed", "sofa"),
        "export": lambda: run("export", "timed", out),
    }


def measure(url: str, packed: Path, out: Path) -> Iterator[dict[str, Any]]:
    """Only the first way finds the pictures new to the index. Each asks for other things."""
    client = Client(url, timeout=None)
    for name, way in {"HTTP": over_http, "client": by_client, "command": by_command}.items():
        steps = way(url, packed, out)
        times = {"store": seconds(steps.pop("store"))}
        scene, start = client.open("timed"), time.perf_counter()
        while not scene.describe()["indexed"]:
            time.sleep(0.25)
        times["index"] = time.perf_counter() - start
        times |= {step: seconds(run) for step, run in steps.items()}
        yield {"frames": scene.frames, "through": name} | times
        scene.delete()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("captures", nargs="+", type=Path, help="folders")
    parser.add_argument("--laps", type=int)
    parser.add_argument("--url", help="of a server that is running, in place of a new one")
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        url = args.url or stack.enter_context(Server([MERGE3D, "serve", CPU_MODEL])).url
        rows: list[dict[str, Any]] = []
        for capture in args.captures:
            packed = Path(shutil.make_archive(str(folder / "capture"), "zip", capture))
            rows += measure(url, packed, folder / "out.zip")
        if args.laps:
            long = Client(url, timeout=None).store("long", read_files(capture) * args.laps)
            long.export(packed)
            long.delete()
            rows += measure(url, packed, folder / "out.zip")
        print(table(rows))


if __name__ == "__main__":
    main()
