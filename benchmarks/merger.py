"""What a tuned merger adds to the first token about a known scene, at a ratio that is new to it.

python -m benchmarks.merger FRAMES --merger FILE
"""

from argparse import ArgumentParser
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.footage import Footage
from benchmarks.interfaces import Chat, Request
from merge3d.backbones import CPU_MODEL
from merge3d.markdown import table
from merge3d.options import TUNED
from tests.support.servers import MERGE3D, Server

MERGE_SECONDS = "merge3d_stage_seconds_total:merge"


def timed(server: Server, request: Request, method: str, retention: float) -> tuple[float, float]:
    before = server.metrics()[MERGE_SECONDS]
    seconds = Chat(server, method=method, retention=retention)(request).first_token
    return seconds, server.metrics()[MERGE_SECONDS] - before


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a real capture's frames")
    parser.add_argument("--merger", required=True)
    parser.add_argument("--frames", nargs="+", type=int, default=[4, 16])
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    footage, methods, rows = Footage(args.folder, stride=3), ("merge3d-plus", TUNED), list[Any]()
    with Server([MERGE3D, "serve", CPU_MODEL, "--merger", args.merger]) as server:
        for frames in args.frames:
            request = Request(footage.files("PNG", frames))
            timed(server, request, TUNED, 0.5)
            for retention in (0.3, 0.1):
                ratios = [retention + step / (64 * frames) for step in range(args.repeats)]
                runs = [[timed(server, request, m, ratio) for m in methods] for ratio in ratios]
                for method, own in zip(methods, zip(*runs, strict=True), strict=True):
                    first, merge = map(median, zip(*own, strict=True))
                    row = {"frames": frames, "retention": retention, "method": method}
                    rows.append(row | {"first token (s)": first, "the merge (ms)": 1000 * merge})
    print(table(rows))


if __name__ == "__main__":
    main()
