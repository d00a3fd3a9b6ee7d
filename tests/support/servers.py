"""Start and stop a server on loopback."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

MERGE3D = str(Path(sys.executable).with_name("merge3d"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """Starts at once. `wait`, or entering it, returns when it is healthy."""

    def __init__(
        self,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        key: str | None = None,
        timeout: float = 600,
    ) -> None:
        self.port, self.key, self._timeout = free_port(), key, timeout
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=timeout)
        self._log = tempfile.NamedTemporaryFile(prefix="merge3d-", suffix=".log")  # noqa: SIM115
        self.data = tempfile.TemporaryDirectory(prefix="merge3d-")  # never the user's own scenes
        self._started = time.perf_counter()
        self.process = subprocess.Popen(
            [*map(str, command), "--port", str(self.port)],
            env={
                **os.environ,
                "VLLM_API_KEY": key or "",
                "XDG_DATA_HOME": self.data.name,
                **(env or {}),
            },
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def wait(self) -> Self:
        while not self.healthy():
            if (
                self.process.poll() is not None
                or time.perf_counter() - self._started > self._timeout
            ):
                self.kill()
                raise RuntimeError(f"the server did not start:\n{self.log()[-8000:]}")
            time.sleep(0.2)
        self.start_seconds = time.perf_counter() - self._started
        self.model = self.http.get("/v1/models").json()["data"][0]["id"]
        return self

    def healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/health", timeout=5).status_code == 200
        return False

    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def metrics(self) -> dict[str, float]:
        """Samples by name; ours with a label as `name:label`."""
        samples = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                labels = sample.labels.values() if sample.name.startswith("merge3d") else ()
                samples[":".join([sample.name, *labels])] = sample.value
        return samples

    def processes(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def named(self, title: str) -> list[psutil.Process]:
        """The processes whose title holds `title`, such as Engine or Encoder."""
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if title in process.name() and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def resident_bytes(self) -> int:
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def kill(self) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.kill()

    def __enter__(self) -> Self:
        try:
            return self.wait()
        except KeyboardInterrupt:
            self.kill()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()
