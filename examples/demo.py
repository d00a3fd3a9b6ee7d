"""`make demo`: start a server, store a rendered walk, ask two questions, and stop."""

import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from examples.room import record, walk

MERGE3D = Path(sys.executable).with_name("merge3d")
QUESTIONS = "What color is the lamp shade?", "What color is the door?"


def listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def main() -> int | str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    print("Starting the server. The first run also downloads the weights.", flush=True)
    with TemporaryDirectory() as folder, TemporaryFile("w+", errors="replace") as log:
        serve = [MERGE3D, "serve", "--port", str(port), "--scene-dir", f"{folder}/scenes"]
        no_key = os.environ | {"VLLM_API_KEY": ""}
        server = subprocess.Popen(serve, stdout=log, stderr=log, env=no_key)
        try:
            record(Path(folder, "walk"), walk())
            while not listening(port):
                if server.poll() is not None:
                    log.seek(0)
                    return f"The server did not start:\n{log.read()[-8000:]}"
                time.sleep(0.2)
            commands = [["scenes", "add", f"{folder}/walk", "--name", "lab"]]
            commands += [["ask", "scene:lab", "-q", text, *sys.argv[1:]] for text in QUESTIONS]
            for command in commands:
                print(f"\n$ merge3d {shlex.join(command)}", flush=True)
                url = f"http://127.0.0.1:{port}"
                if code := subprocess.call([str(MERGE3D), *command, "--url", url]):
                    return code
            return 0
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    sys.exit(main())
