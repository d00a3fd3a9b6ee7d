import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from examples.room import render
from merge3d.backbones import CPU_MODEL
from merge3d.encoder import Encoder
from merge3d_server import allocator
from tests.support.clip import write_clip
from tests.support.kit import KIT, write_checkpoint
from tests.support.parity import Reference
from tests.support.servers import MERGE3D, Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

KEY = "test-key-5f1c"
SERVERS = "smol", "tiny", "small", "qwen", "server"  # the fixtures that start one


def fixtures_of(item):
    chosen = getattr(item, "callspec", None) and item.callspec.params.get("either")
    return {*item.fixturenames, chosen}


def group_of(item):
    """Tests that share a server or large weights go to one of pytest's processes, in order."""
    used = fixtures_of(item)
    if used & {"smol", "smol_encoder"}:
        return "smol"
    if used & {"tiny", "small"}:
        return "tiny"
    return item.path.stem if used & set(SERVERS) else None


def pytest_itemcollected(item):
    if fixtures_of(item) & set(SERVERS):
        item.add_marker("server")
    if group := group_of(item):
        item.add_marker("heavy")
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """A process gives up SmolVLM2's gigabytes before it goes on to other tests."""
    leaves_smol = nextitem and group_of(item) == "smol" != group_of(nextitem)
    if not (leaves_smol and "PYTEST_XDIST_WORKER" in os.environ):
        return None
    item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    allocator.release_freed_memory()
    return True


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A folder with formula weights, with any changes to its config."""

    def make(name="tiny-v2", shard_mb=5000, dtype=None, **changes):
        folder = tmp_path_factory.mktemp(name)
        write_checkpoint(KIT / "models" / name, folder, dtype, shard_mb)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_path(checkpoint):
    return checkpoint()


@pytest.fixture(scope="session")
def clip_path(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def tiny_encoder(tiny_path):
    return Encoder.load(str(tiny_path), "cpu")


@pytest.fixture(scope="session")
def tiny(tiny_path, clip_path):
    """Tiny VG-LLM with a key, and otherwise the default settings but for short prefill chunks."""
    command = [MERGE3D, "serve", tiny_path, "--served-model-name", "tiny", "--dtype", "float32"]
    command += ["--max-num-batched-tokens", 200, "--max-num-seqs", 32, "--stall-seconds", 3]
    command += ["--mm-tensor-ipc", "torch_shm"]  # as on a GPU
    command += ["--index-model", clip_path]
    no_compiler = {"CXX": "/absent", "TORCHINDUCTOR_CACHE_DIR": str(tiny_path / "kernels")}
    with Server(command, no_compiler, KEY) as s:
        yield s
        assert s.healthy(), s.log()[-20000:]


@pytest.fixture(scope="session")
def smol():
    """The real SmolVLM2 weights."""
    command = [MERGE3D, "serve", CPU_MODEL, "--dtype", "float32", "--max-num-seqs", 16]
    command += ["--allowed-hosts", "robot.example"]
    with Server([*command, "--max-num-batched-tokens", 100], timeout=1800) as server:
        yield server
        assert server.healthy(), server.log()[-20000:]


@pytest.fixture(scope="session")
def views(tmp_path_factory):
    return render(tmp_path_factory.mktemp("room"), views=3)


@pytest.fixture(scope="session")
def smol_encoder():
    return Encoder.load(CPU_MODEL, "cpu")


@pytest.fixture(scope="session")
def reference(smol_encoder, views):
    return Reference(smol_encoder, views)


@pytest.fixture(params=["tiny", "smol"])
def either(request):
    """Each backbone's server. Whatever a test does to it, it must stay healthy."""
    server = request.getfixturevalue(request.param)
    yield server
    assert server.healthy()


@pytest.fixture(scope="session")
def program():
    def find(name):
        path = os.pathsep.join([os.environ["PATH"], str(Path(sys.prefix, "tools", "bin"))])
        if found := shutil.which(name, path=path):
            return found
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return find
