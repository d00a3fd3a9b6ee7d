"""What was stored stays stored: through a kill, a full disk and every later release."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from merge3d.capture.archive import VERSION, Archive, NameTakenError, UnknownSceneError
from merge3d.capture.keyframes import choose
from merge3d.errors import InputError

STORED = Path(__file__).parents[1] / "stored"
WRITER = """
import os, resource, signal, sys
from dataclasses import replace
from pathlib import Path
from merge3d.capture.archive import Archive
source, fault = Archive(Path(sys.argv[1])), sys.argv[2]
shot = replace(source.shots([0])[0], depth=bytes)
def picture(count=[0]):
    count[0] += 1
    if fault == "kill" and count[0] == 9:
        os.kill(os.getpid(), signal.SIGKILL)
    return os.urandom(2**20)
if fault == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
shots = [replace(shot, key=bytes([n]), picture=picture) for n in range(10)]
if len(sys.argv) > 3:
    Archive(Path(sys.argv[3])).create("new", shots)
source.append(shots, 99, 2**30)
"""


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(STORED / "scene-1.sqlite", tmp_path))


def contents(path):
    archive = Archive(path)
    shots = archive.shots(range(archive.header().frames)).values()
    return archive.header(), [(shot, shot.picture(), shot.depth()) for shot in shots]


def test_format_1_opens_whole(copy):
    header, frames = contents(copy)
    shots = [shot for shot, _, _ in frames]
    assert (header.name, header.frames) == ("hall/façade", 4)
    assert [(shot.source, shot.time) for shot in shots] == [
        *(("0.png", None), ("1.png", None), ("walk.mp4", 0), ("walk.mp4", 0.04))
    ]
    assert all(picture.startswith(b"\x89PNG") for _, picture, _ in frames)
    assert shots[0].measured().cloud()[..., 2].min() == pytest.approx(-3, abs=0.05)
    assert shots[1].camera.pose is None and frames[1][2] and len(choose(shots, 3)) == 3


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_write_that_fails_midway_changes_nothing(copy, fault):
    before, new = contents(copy), copy.with_name("new.sqlite")
    for extra in ([], [new]):
        done = subprocess.run(
            [sys.executable, "-c", WRITER, copy, fault, *extra], capture_output=True
        )
        assert done.returncode == -signal.SIGKILL or b"sqlite3.OperationalError" in done.stderr
        assert contents(copy) == before
    with pytest.raises(UnknownSceneError):
        Archive(new).header()
    assert Archive(new).create("new", [before[1][0][0]]).frames == 1
    with pytest.raises(NameTakenError):
        Archive(new).create("new", [])


def test_a_later_format_is_refused_by_name(copy):
    with closing(sqlite3.connect(copy)) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")
    with pytest.raises(InputError, match="later release"):
        Archive(copy).append([], 99, 2**30)
