"""The compose files, and the real balancer on its shipped configuration."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from merge3d.backbones import CPU_MODEL, GPU_MODEL
from merge3d_client import Client
from tests.support import history
from tests.support.calls import A, endless, until
from tests.support.servers import MERGE3D, Server, free_port

DOCKER = Path(__file__).parents[2] / "docker"


@pytest.mark.parametrize(
    ("file", "model", "gpus"),
    [
        ("compose.yaml", GPU_MODEL, 1),
        ("compose.cpu.yaml", CPU_MODEL, 0),
        ("compose.replicas.yaml", GPU_MODEL, 2),
    ],
)
def test_compose_files(program, file, model, gpus):
    def config(key, **variables):
        command = [program("docker-compose"), "-f", DOCKER / file, "config", "--format", "json"]
        env = os.environ | {"MERGE3D_API_KEY": key} | variables
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert "set MERGE3D_API_KEY" in config("").stderr
    servers = [s for s in json.loads(config("secret").stdout)["services"].values() if "build" in s]
    assert sum("deploy" in server for server in servers) == gpus
    for server in servers:
        assert (server["command"], server["environment"]["VLLM_API_KEY"]) == ([model], "secret")
        assert (server["restart"], server["volumes"][0]["target"]) == ("unless-stopped", "/cache")
        assert (
            server["build"]["args"]["VLLM_IMAGE"]
            == f"vllm/vllm-openai{'' if gpus else '-cpu'}:v0.32.0"
        )
    older = config("secret", MERGE3D_VLLM_TAG="v0.32.0-cu129", VLLM_ENABLE_CUDA_COMPATIBILITY="1")
    for server in (s for s in json.loads(older.stdout)["services"].values() if "deploy" in s):
        assert server["build"]["args"]["VLLM_IMAGE"] == "vllm/vllm-openai:v0.32.0-cu129"
        assert server["environment"]["VLLM_ENABLE_CUDA_COMPATIBILITY"] == "1"


def test_each_compose_file_builds_an_image_of_its_own(program):
    names = []
    for file in DOCKER.glob("compose*.yaml"):
        command = [program("docker-compose"), "-f", file, "config", "--images"]
        env = os.environ | {"MERGE3D_API_KEY": "secret"}
        names += subprocess.check_output(command, env=env, text=True).split()
    assert len(names) == len(set(names)) == 5


def test_the_containers_health_check(tiny):
    def check(port):
        return subprocess.run(
            [sys.executable, DOCKER / "health.py", str(port)], capture_output=True
        )

    assert (check(tiny.port).returncode, check(free_port()).returncode) == (0, 1)


def replica_of(first, model, *flags):
    command = [MERGE3D, "serve", model, "--dtype", "float32", "--index-model", "none", *flags]
    return Server(command, {"XDG_DATA_HOME": first.data.name}, first.key)


@pytest.mark.slow
def test_two_servers_that_are_killed_in_turn_keep_what_they_acknowledged(tiny, tiny_path):
    servers = [replica_of(tiny, tiny_path).wait() for _ in range(2)]

    def kill_in_turn(calls):
        for turn in range(6):
            history.wait_for_more(calls, 30)
            servers[turn % 2].process.kill()
            servers[turn % 2] = replica_of(tiny, tiny_path).wait()

    try:
        replicas = [history.over_http(lambda i=i: servers[i]) for i in range(2)]
        calls = history.run(replicas, 1, kill_in_turn, clients=3)
    finally:
        for server in servers:
            server.kill()
    history.check(calls)
    history.check_pictures(tiny)


def test_two_replicas_behind_the_balancer(program, tiny, tiny_path):
    haproxy, url = program("haproxy"), f"http://127.0.0.1:{(port := free_port())}"
    with ExitStack() as stack:
        second = stack.enter_context(replica_of(tiny, tiny_path, "--hang-seconds", 3))
        addresses = {"LISTEN": port, "REPLICA_0": tiny.port, "REPLICA_1": second.port}
        env = {name: f"127.0.0.1:{number}" for name, number in addresses.items()}
        balancer = stack.enter_context(
            subprocess.Popen([haproxy, "-f", DOCKER / "haproxy.cfg"], env=env)
        )
        stack.callback(balancer.terminate)
        until(
            lambda: (
                subprocess.run([sys.executable, DOCKER / "health.py", str(port)]).returncode == 0
            )
        )

        # Affinity: no scene is ever uploaded twice, and both replicas get some.
        client = Client(url, tiny.key, max_retries=0)
        scenes = [client.scene(A) for _ in range(20)]

        def ask(scene):
            return scene.ask("?", max_tokens=3, temperature=0, retention=0.1).read()

        answers = set(map(ask, scenes))
        ids = [scene.id for scene in scenes]
        assert len(answers | set(map(ask, scenes))) == 1
        assert ids == [scene.id for scene in scenes]
        doomed = [s for s in scenes if second.http.get(f"/v1/scenes/{s.id}/merge").is_success]
        safe = [scene for scene in scenes if scene not in doomed]
        assert doomed and safe

        # A stream on each replica: the first tokens arrive while it is still running.
        def stream(scene, max_tokens):
            headers = scene._headers | {"Authorization": f"Bearer {tiny.key}"}
            body = endless() | {"max_tokens": max_tokens}
            request = httpx.stream(
                "POST", f"{url}/v1/chat/completions", json=body, headers=headers, timeout=99
            )
            lines = stack.enter_context(request).iter_lines()
            assert next(lines).startswith("data: ")
            return lines

        served = tiny.metrics()["merge3d_visual_tokens_before_total"]
        lost, survivor = stream(doomed[0], 20000), stream(safe[0], 300)
        assert second.metrics()["vllm:num_requests_running"] == 1
        second.named("Engine")[0].suspend()  # which it notices, and then it ends
        assert '"error"' in "".join(lost)
        assert second.process.wait(60) != 0 and "the engine hung" in second.log()
        assert "data: [DONE]" in list(survivor)
        assert tiny.metrics()["merge3d_visual_tokens_before_total"] == served + 252  # no replay

        assert set(map(ask, doomed + safe)) == answers
        assert all((scene.id in ids) == (scene in safe) for scene in scenes)
