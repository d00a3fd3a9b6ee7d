"""How the server's peak memory grows with a scene, up to ten times the usual 32 frames.

Tiny VG-LLM, with low frames so that a CPU finishes. At 320 frames one head's global attention map
would take 9 GB, and a map of all visual tokens 500 MB.
"""

import tempfile

from benchmarks.interfaces import Ask, Request
from benchmarks.measure import peak_mb, reset_peak
from benchmarks.soak import tiny_server
from merge3d.markdown import table
from tests.support.samples import unseen_files

FRAMES = 32, 80, 160, 320
SIZE = 1036, 112
FLAGS = f"--max-frames {FRAMES[-1]} --encoder-cache-mb 0 --frame-cache-mb 0"


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder, tiny_server(folder, FLAGS) as server:
        pids = [process.pid for process in server.processes()]
        Ask(server, retention=0.1)(Request(unseen_files("PNG", 1, SIZE)))
        idle = sum(map(reset_peak, pids))
        for frames in FRAMES:
            for method in ("merge3d", "visionzip-3d", "merge3d-plus"):
                Ask(server, retention=0.1, method=method)(
                    Request(unseen_files("PNG", frames, SIZE))
                )
            extra = sum(map(peak_mb, pids)) - idle
            rows.append(
                {"frames": frames, "peak MB over idle": round(extra), "per frame": extra / frames}
            )
    print(table(rows))


if __name__ == "__main__":
    main()
