"""Each kind of capture's distances, the check on real captures, and memory as a capture grows.

python -m benchmarks.formats SCENES
"""

import json
import subprocess
import sys
import tempfile
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.captures import seconds
from benchmarks.measure import peak_mb, reset_peak
from benchmarks.soak import tiny_server
from merge3d.capture.check import check_all
from merge3d.capture.formats import read_files
from merge3d.capture.slips import FLIP
from merge3d.capture.storing import with_camera
from merge3d.markdown import table
from merge3d_client import Client
from tests.support import bags, kinds
from tests.support.measuring import frames_of, worst_error
from tests.support.servers import MERGE3D, Server

Rows = Iterator[dict[str, Any]]
COUNTS = 510, 4092  # frames
SLIPS = {
    "flipped axes": lambda c: c._replace(pose=(c.pose @ FLIP).tolist()),
    "inverted poses": lambda c: c._replace(pose=np.linalg.inv(c.pose).tolist()),
    "depth x5": lambda c: c._replace(depth_scale=5 * c.depth_scale),
    "depth /5": lambda c: c._replace(depth_scale=c.depth_scale / 5),
    "depth x1.3": lambda c: c._replace(depth_scale=1.3 * c.depth_scale),
    "focal x0.72": lambda c: c._replace(fx=0.72 * c.fx, fy=0.72 * c.fy),
    "focal x0.85": lambda c: c._replace(fx=0.85 * c.fx, fy=0.85 * c.fy),
    "intrinsics x2": lambda c: c.resized(2, 2),
}
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"""


def distances(client: Client, folder: Path) -> Rows:
    kinds.main(folder)
    sources = {}
    for file in folder.glob("*.truth.json"):
        truth = json.loads(file.read_text())
        sources[folder / truth["open"]] = truth
    for name, depth in product(("1.bag", "2", "2.mcap"), ("16UC1", "32FC1", "compressed", "raw")):
        sources[bags.record(folder / f"{depth}-{name}", depth)] = kinds.truth(kinds.SMALL)
    errors, refused = [], []
    for path, truth in sources.items():
        scene = client.scene(path)
        if scene.describe()["metres"]:
            errors.append(worst_error(lambda i, at, s=scene: s.locate(i, pixel=at).point, truth))
        else:
            refused.append(truth.get("stated", True))
    row = {"kinds with metres": len(errors), "worst error (cm)": 100 * max(errors)}
    yield row | {"with a reason": len(refused), "of those, with stated geometry": sum(refused)}


def checking(client: Client, scenes: Path) -> Rows:
    """A stretch is 3 to 20 of a capture's frames, at any stride up to 20."""
    for folder in sorted(path.parent for path in scenes.glob("*/cameras.json")):
        frames = frames_of(folder)
        stretches = [
            frames[start::stride][:length]
            for length, stride in product((3, 5, 8, 20), (1, 2, 3, 7, 20))
            for start in range(0, len(frames) - (length - 1) * stride, 3)
        ]
        alarms = [check_all(some) != (None, set()) for some in [frames, *stretches]]
        missed = [
            name
            for name, slip in SLIPS.items()
            if not check_all([with_camera(f, slip(f.camera)) for f in frames]).reason
        ]
        storing = seconds(partial(client.store, folder.name, folder))
        client.delete(folder.name)
        yield {
            "capture": folder.name,
            "frames": len(frames),
            "false alarms, whole and in stretches": f"{sum(alarms)} of {len(alarms)}",
            "slips missed": ", ".join(missed) or "none",
            "check (ms)": 1000 * seconds(partial(check_all, frames)),
            "storing (ms)": 1000 * storing,
        }


def memory(server: Server, scenes: Path, folder: Path) -> Rows:
    """The command's peak, and that of the server's API process over its size at the start."""
    api, walk = server.processes()[0].pid, read_files(scenes / "walk")

    def cost(work: str, count: int, *command: object) -> dict[str, Any]:
        reset_peak(api)
        words = [sys.executable, "-c", PEAK, *map(str, command)]
        done = subprocess.run(words, capture_output=True, check=True)
        row = {"work": work, "frames": count, "the command (MB)": float(done.stdout)}
        return row | {"the server (MB)": peak_mb(api) - idle}

    def run(work: str, count: int, *words: object) -> dict[str, Any]:
        return cost(work, count, MERGE3D, "scenes", *words, "--url", server.url)

    client, idle = Client(server.url), reset_peak(api)
    for count in COUNTS:
        bag, zipped = bags.record(folder / f"{count}.bag", repeats=count // 6), folder / "walk.zip"
        client.store("walk", (walk * 30)[:count])
        yield run("export", count, "export", "walk", zipped)
        yield run("add its zip", count, "add", zipped, "--name", "zip")
        route = f"{server.url}/v1/scenes"
        yield cost("post it", count, "curl", "-f", route, "-Fname=posted", f"-Fcapture=@{zipped}")
        yield run("add a bag", count, "add", bag, "--name", "bag")
        for name in "walk", "zip", "posted", "bag":
            client.delete(name)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, help="real captures, one of which is a long walk")
    scenes = parser.parse_args().scenes
    warnings.simplefilter("ignore")
    with (
        tempfile.TemporaryDirectory() as folder,
        tiny_server(
            folder, f"--hang-seconds 9999 --index-model none --scene-dir {folder}"
        ) as server,
    ):
        server.named("Encoder")[0].suspend()  # or it would work ahead on each upload
        client, work = Client(server.url), Path(folder, "kinds")
        for rows in distances(client, work), checking(client, scenes), memory(server, scenes, work):
            print(table(list(rows)), end="\n\n", flush=True)
        server.kill()


if __name__ == "__main__":
    main()
