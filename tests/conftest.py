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
from tests.support.clip import write_clip, write_owl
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
BESIDE_SMALL_SERVERS = "benchmarks", "check", "formats", "media", "objects", "store", "twins"


def pytest_itemcollected(item):
    """`run.sh` has one process for the small servers, and one for SmolVLM2. They share the rest."""
    chosen = getattr(item, "callspec", None) and item.callspec.params.get("either")
    used = {*item.fixturenames, chosen}
    if used & set(SERVERS):
        item.add_marker("server")
    if used & {"smol", "smol_encoder"}:
        item.add_marker("heavy")
    elif (
        item.get_closest_marker("server")
        or item.path.stem.removeprefix("test_") in BESIDE_SMALL_SERVERS
    ):
        item.add_marker("second_half")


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
def owl_path(tmp_path_factory):
    return write_owl(tmp_path_factory.mktemp("owl"))


@pytest.fixture(scope="session")
def tiny_encoder(tiny_path):
    return Encoder.load(str(tiny_path), "cpu")


@pytest.fixture(scope="session")
def tiny(tiny_path, clip_path, owl_path):
    """Tiny VG-LLM with a key, and otherwise the default settings but for short prefill chunks."""
    command = [MERGE3D, "serve", tiny_path, "--served-model-name", "tiny", "--dtype", "float32"]
    command += ["--max-num-batched-tokens", 200, "--max-num-seqs", 32, "--stall-seconds", 3]
    command += ["--mm-tensor-ipc", "torch_shm"]  # as on a GPU
    command += ["--index-model", clip_path, "--detector-model", owl_path]
    no_compiler = {"CXX": "/absent", "TORCHINDUCTOR_CACHE_DIR": str(tiny_path / "kernels")}
    with Server(command, no_compiler, KEY) as s:
        yield s
        assert s.healthy(), s.log()[-20000:]


@pytest.fixture(scope="session")
def smol():
    """The real SmolVLM2 weights."""
    command = [MERGE3D, "serve", CPU_MODEL, "--dtype", "float32", "--max-num-seqs", 16]
    command += ["--allowed-hosts", "robot.example", "--kv-cache-memory-bytes", "720M"]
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
