"""Closed by default. Every URL here points at a listener that the test itself has started."""

import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest
import torch

from merge3d.errors import InputError
from merge3d.prompt import FrameTokens, Prompt
from merge3d_server import register
from merge3d_server.adapters.engine import engine_input
from merge3d_server.prompting.urls import Urls
from tests.support.calls import QUESTION, A, assert_error, post_chat
from tests.support.samples import part


def fetch(urls, url):
    return b"".join(chunk for _, chunk in urls.chunks(url))


@pytest.fixture
def host():
    """Serves a frame at /frame and a redirect to it at /moved, and lists what was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/frame")
            self.end_headers()
            self.wfile.write(A.read_bytes())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_nothing_is_fetched_by_default(either, host):
    url, asked = host
    for kind in ("image_url", "video_url"):
        assert_error(post_chat(either, part(f"{url}/frame", kind)), 400, "not allowed")
        assert_error(post_chat(either, part(A.as_uri(), kind)), 400, "--allowed-local-media-path")
    image = {"role": "user", "content": [{"type": "input_image", "image_url": f"{url}/frame"}]}
    assert_error(either.http.post("/v1/responses", json={"input": [image]}), 400, "not allowed")
    post_chat(either, {"type": "text", "text": "?", "uuid": "u", "image_url": {"url": f"{url}/x"}})
    assert asked == []


def test_an_allowed_host_is_fetched_but_its_redirects_are_not_followed(host):
    url, asked = host
    urls = Urls(["127.0.0.1"], "")
    assert fetch(urls, f"{url}/frame") == A.read_bytes()
    with pytest.raises(InputError, match="redirects"):
        list(urls.chunks(f"{url}/moved"))
    with pytest.raises(InputError, match="not allowed"):
        list(urls.chunks(f"{url}/frame".replace("127.0.0.1", "127.0.0.1@localhost")))
    assert asked == ["/frame", "/moved"]


def test_only_files_under_the_allowed_folder_are_read(tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "a b.png").write_bytes(b"inside")
    (tmp_path / "outside.png").write_bytes(b"outside")
    (allowed / "link.png").symlink_to(tmp_path / "outside.png")
    urls = Urls([], str(allowed))
    assert fetch(urls, (allowed / "a b.png").as_uri()) == b"inside"
    for name in ("../outside.png", "link.png"):
        with pytest.raises(InputError, match="allowed only"):
            list(urls.chunks(f"{allowed.as_uri()}/{name}"))


def test_the_key_covers_all_but_health_and_the_two_pages(tiny):
    paths = [*tiny.http.get("/openapi.json").json()["paths"], "/invocations", "/static/other"]
    assert {"/tokenize", "/metrics", "/v1/ask"} < set(paths)
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        with httpx.Client(base_url=tiny.url, headers=headers) as anonymous:
            for path in set(paths) - {"/health"}:
                for method in ("GET", "POST", "DELETE", "OPTIONS"):
                    assert_error(anonymous.request(method, path), 401, "API key")
            for path in (
                "/health",
                "/",
                "/playground.js",
                "/playground.css",
                "/docs",
                "/openapi.json",
            ):
                assert anonymous.get(path).status_code == 200
    assert tiny.http.post("/invocations", json={}).status_code == 404


def test_with_no_key_it_answers_only_to_names_that_no_page_can_take(smol):
    def status(server, host, path="/v1/scenes"):
        return server.http.get(path, headers={"Host": host}).status_code

    for host in ("localhost:8000", "app.localhost", "[::1]:8000", "192.0.2.7", "merge3d:8000"):
        assert status(smol, host) == 200, host
    assert status(smol, "Robot.Example.:8000") == 200  # which --allowed-hosts names
    for host in ("page.example", "localhost.page.example:80", "127.0.0.1.page.example."):
        assert (status(smol, host), status(smol, host, "/")) == (403, 403), host
        assert status(smol, host, "/health") == 200
    same_origin = {"Host": "page.example", "Origin": "http://page.example"}
    assert_error(smol.http.delete("/v1/scenes/lab", headers=same_origin), 403, "--allowed-hosts")


def test_with_a_key_it_answers_to_any_name(tiny):
    assert tiny.http.get("/v1/scenes", headers={"Host": "page.example"}).status_code == 200


def test_other_sites_cannot_read_answers(tiny):
    response = tiny.http.get("/v1/models", headers={"Origin": "https://elsewhere.example"})
    assert "access-control-allow-origin" not in response.headers


def test_it_listens_on_loopback_and_sends_no_statistics(tiny):
    sockets = [c for process in tiny.processes() for c in process.net_connections()]
    assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} <= {"127.0.0.1", "::1"}
    # A process that has set its title shows no environment.
    assert {p.environ().get("VLLM_NO_USAGE_STATS") for p in tiny.processes()} - {None} == {"1"}


def test_a_crash_report_is_whole_but_for_a_scenes_rows():
    from vllm.logging_utils import dump_input

    register()
    whole = Prompt.of([1, FrameTokens.of(0, torch.zeros(3, 1, dtype=torch.long)), 2])
    segments = whole.segments(torch.arange(1), [(1, "key", torch.ones(1, 4))])
    scene = engine_input([1, 0, 2], segments)["mm_kwargs"]

    def logged(inputs):
        return dump_input.logger.filter(logging.makeLogRecord({"msg": "%s", "args": (inputs,)}))

    assert not logged(str(scene))
    assert logged("mm_features=[{'pixel_values': ...}] of a stock model")


def test_the_log_holds_no_frames_questions_or_keys(tiny):
    post_chat(tiny, A, "private words")
    post_chat(tiny, A, "private words", retention=9)
    post_chat(tiny, A, {"type": "text", "text": None, "note": "private words"})
    frame = part(A)["image_url"]["url"][200:240]
    assert "/v1/chat/completions" in tiny.log()
    assert not [
        secret for secret in ("private words", QUESTION, frame, tiny.key) if secret in tiny.log()
    ]


def test_an_oversized_body_is_refused_from_its_header(either):
    with socket.create_connection(("127.0.0.1", either.port), timeout=30) as connection:
        connection.sendall(
            f"POST /v1/ask HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {either.key}\r\n"
            f"Content-Length: {3 * 2**30}\r\n\r\n".encode()
        )
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
