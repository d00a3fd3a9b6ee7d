"""What it costs the server to refuse a request: its growth, and the longest wait for /health."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.measure import MB, peak_mb, reset_peak
from tests.support.servers import Server

SPARE_MB, HEALTH_SECONDS = 200, 1  # the targets, beside three times the body


def cost(server: Server, route: str, body: bytes, headers: dict[str, str]) -> dict[str, Any]:
    pids, done = [process.pid for process in server.processes()], threading.Event()

    def longest_wait() -> float:
        waits = [0.0]
        with httpx.Client(timeout=60) as http:
            while not done.wait(0.01):
                waits.append(http.get(f"{server.url}/health").elapsed.total_seconds())
        return max(waits)

    with ThreadPoolExecutor(1) as pool:
        wait, held, start = pool.submit(longest_wait), sum(map(reset_peak, pids)), time.time()
        pieces = (body[at : at + MB] for at in range(0, len(body), MB))
        try:
            status = server.http.post(route, content=pieces, headers=headers).status_code
        finally:
            done.set()
    growth = sum(map(peak_mb, pids)) - held
    met = growth <= 3 * len(body) / MB + SPARE_MB and wait.result() <= HEALTH_SECONDS
    return {
        "body MB": round(len(body) / MB, 1),
        "status": status,
        "seconds": round(time.time() - start, 2),
        "growth MB": round(growth),
        "/health (s)": round(wait.result(), 2),
        "targets": "met" if met else "MISSED",
    }
