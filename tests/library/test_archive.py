"""What was stored stays stored: through a kill, a full disk and every later release."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from merge3d.capture.archive import VERSION, Archive, Receipt
from merge3d.capture.keyframes import choose
from merge3d.capture.storing import with_camera
from merge3d.errors import DamagedSceneError, InputError
from merge3d_server.settings import Settings
from merge3d_server.store import SceneStore

STORED = Path(__file__).parents[1] / "stored"
WRITER = """
import os, resource, signal, sys
from dataclasses import replace
from pathlib import Path
from merge3d.capture.archive import Archive
from merge3d.capture.folder import SceneFolder
source, fault = Archive(Path(sys.argv[1])), sys.argv[2]
shot = replace(source.frames([0])[0], depth=bytes)
def picture(count=[0]):
    count[0] += 1
    if fault == "kill" and count[0] == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return os.urandom(2**20)
if fault == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
shots = [replace(shot, key=bytes([n]), picture=picture) for n in range(10)]
if len(sys.argv) > 3:
    with SceneFolder(Path(sys.argv[3])).new_file() as file:
        Archive(file).create("new")
        Archive(file).append(shots, lambda nbytes: None)
source.append(shots, lambda nbytes: None)
"""


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(STORED / "scene-1.sqlite", tmp_path))


def contents(path):
    archive = Archive(path)
    shots = archive.frames(range(archive.header().frames)).values()
    return archive.header(), [(shot, shot.picture(), shot.depth()) for shot in shots]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_opens_whole(tmp_path, version):
    copy = Path(shutil.copy(STORED / f"scene-{version}.sqlite", tmp_path))
    header, frames = contents(copy)
    assert copy.read_bytes() == (STORED / copy.name).read_bytes()
    assert (Archive(copy).receipt("first") is None) == (version == 1)
    shots = [shot for shot, _, _ in frames]
    assert (header.name, header.frames) == ("hall/façade", 4)
    assert [(shot.source, shot.time) for shot in shots] == [
        *(("0.png", None), ("1.png", None), ("walk.mp4", 0), ("walk.mp4", 0.04))
    ]
    assert all(picture.startswith(b"\x89PNG") for _, picture, _ in frames)
    assert shots[0].read_depth().cloud()[..., 2].min() == pytest.approx(-3, abs=0.05)
    assert shots[1].camera.pose is None and frames[1][2] and len(choose(shots, 3)) == 3


@pytest.mark.parametrize("version", range(1, VERSION))
def test_an_earlier_format_is_checked_and_loses_nothing_when_it_is_written_to(tmp_path, version):
    copy = Path(shutil.copy(STORED / f"scene-{version}.sqlite", tmp_path))
    header, before = contents(copy)
    assert Archive(copy).verdict().reason is None
    Archive(copy).keep_receipt("key", Receipt(b"request", 3))
    assert (contents(copy), Archive(copy).receipt("key")) == ((header, before), (b"request", 3))
    first = before[0][0]
    Archive(copy).append([with_camera(first, first.camera.resized(2, 2))], lambda nbytes: None)
    assert "another size" in Archive(copy).verdict().reason  # so the old frame was compared
    Archive(copy).rewrite(list(Archive(copy).unchecked_frames(range(4)).values()))
    assert contents(copy)[1] == before


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_write_that_fails_midway_changes_nothing(copy, fault):
    before, folder = contents(copy), copy.with_name("scenes")

    def held():
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    for extra in ([], [folder]):
        done = subprocess.run(
            [sys.executable, "-c", WRITER, copy, fault, *extra], capture_output=True
        )
        assert done.returncode == -signal.SIGKILL or b"OSError" in done.stderr
        assert contents(copy) == before
    assert (held() > 0) == (fault == "kill")
    store = SceneStore(Settings(scene_dir=str(folder)))
    assert (store.named(), held()) == (([], {}), 0)
    assert store.add("new", [before[1][0][0]]).header.frames == 1


@pytest.mark.parametrize("column", ["picture", "depth"])
@pytest.mark.parametrize("value", ["zeroblob(99)", "NULL", "'text'"])
def test_damaged_bytes_are_never_given_out(copy, column, value):
    with closing(sqlite3.connect(copy)) as db, db:
        db.execute(f"UPDATE files SET {column} = {value}")
    with pytest.raises(DamagedSceneError, match=f"frame 0's {column}"):
        contents(copy)


def test_a_later_format_is_refused_by_name(copy):
    with closing(sqlite3.connect(copy)) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")
    with pytest.raises(InputError, match="later release"):
        Archive(copy).append([], lambda nbytes: None)
