"""`make demo`: render a room, start a server, stream an answer about it, and stop."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.servers import MERGE3D, Server
from examples.room import render

QUESTION = "Describe the furniture in this room."


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        render(Path(folder))
        print("Starting the server. The first run also downloads the weights.", flush=True)
        with Server([MERGE3D, "serve"], timeout=3600) as server:
            print(f"Model: {server.model}\nQuestion: {QUESTION}\n", flush=True)
            ask = [MERGE3D, "ask", folder, "-q", QUESTION, "--url", server.url]
            return subprocess.call([*ask, "--retention", "0.3", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
