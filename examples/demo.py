"""`make demo`: render a room, start a server, stream an answer about it, and stop."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from examples.room import render

MERGE3D = Path(sys.executable).with_name("merge3d")
QUESTION = "Describe the furniture in this room."


def listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def main() -> int | str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    print("Starting the server. The first run also downloads the weights.", flush=True)
    with TemporaryDirectory() as folder, TemporaryFile("w+", errors="replace") as log:
        serve = [MERGE3D, "serve", "--port", str(port)]
        no_key = os.environ | {"VLLM_API_KEY": ""}
        server = subprocess.Popen(serve, stdout=log, stderr=log, env=no_key)
        try:
            render(Path(folder))
            while not listening(port):
                if server.poll() is not None:
                    log.seek(0)
                    return f"The server did not start:\n{log.read()[-8000:]}"
                time.sleep(0.2)
            print(f"Question: {QUESTION}\n", flush=True)
            ask = [MERGE3D, "ask", folder, "-q", QUESTION, "--retention", "0.3", *sys.argv[1:]]
            return subprocess.call([*ask, "--url", f"http://127.0.0.1:{port}"])
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    sys.exit(main())
