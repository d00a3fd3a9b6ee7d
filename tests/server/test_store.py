"""The store of scenes, with no HTTP: crashes, races, damage, quotas and retries."""

import multiprocessing
import random
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from blake3 import blake3

from merge3d.capture.cameras import Camera
from merge3d.capture.stored import StoredFrame
from merge3d.errors import ConflictError, KeyReusedError, UnknownSceneError
from merge3d_server.api.errors import STATUSES, explain
from merge3d_server.settings import MB, Settings
from merge3d_server.store import SceneStore, id_of
from tests.support import history

STORED = Path(__file__).parents[1] / "stored"


def shot(source, nbytes=50_000):
    content = random.Random(source).randbytes(nbytes)
    key = blake3(content).digest()
    return StoredFrame(source, None, (4, 3), key, bytes(576), b"", None, lambda: content)


def sources(store, scene):
    return [each.source for each in store.get(scene).frames().values()]


def held(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture
def store(tmp_path):
    return SceneStore(Settings(scene_dir=str(tmp_path)))


def serve(folder, links):
    """A process with a thread for each link, as a server has one for each request."""
    store = SceneStore(Settings(scene_dir=folder))

    def answer(action, name, names, key):
        if action == "read":
            shots = store.get(name).frames().values()
            assert all(each.picture() == shot(each.source).picture() for each in [*shots][-70:])
            return [each.source for each in shots]
        if action == "delete":
            return store.delete(name)
        (store.add if action == "store" else store.append)(name, list(map(shot, names)), key)

    def work(link):
        while True:
            request = link.recv()
            try:
                link.send((200, answer(*request)))
            except Exception as error:
                status = explain(error).status_code if isinstance(error, tuple(STATUSES)) else 500
                link.send((status, None if status < 500 else [repr(error)]))

    for link in links[1:]:
        threading.Thread(target=work, args=(link,)).start()
    work(links[0])


class Replica:
    def __init__(self, folder, context):
        self._folder, self._context = str(folder), context
        self.start()

    def start(self):
        ours, theirs = zip(*(self._context.Pipe() for _ in range(4)), strict=True)
        self._process = self._context.Process(target=serve, args=(self._folder, theirs))
        self._process.start()
        self._idle = list(ours)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __call__(self, *request):
        idle = self._idle
        link = idle.pop()
        try:
            link.send(request)
            return link.recv()
        except (EOFError, OSError):
            raise ConnectionError from None
        finally:
            idle.append(link)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.heavy
def test_two_processes_that_are_killed_at_random_keep_what_they_acknowledged(tmp_path, seed):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(seed)
    context.set_forkserver_preload([__name__])  # so that a restart takes no time
    replicas = [Replica(tmp_path, context) for _ in range(2)]

    def kill_in_turn(calls):
        for _ in range(30):
            wanted = len(calls) + rng.randrange(5, 40)
            while len(calls) < wanted:
                time.sleep(0.01)
            victim = rng.choice(replicas)
            victim.kill()
            victim.start()

    try:
        calls = history.run(replicas, seed, kill_in_turn)
    finally:
        for replica in replicas:
            replica.kill()
    history.check(calls)
    assert any(call.attempts > 1 for call in calls)
    store = SceneStore(Settings(scene_dir=str(tmp_path)))
    summaries, faults = store.named()
    assert not faults
    for summary in summaries:
        for each in store.get(summary.id).frames().values():
            assert each.picture() == shot(each.source).picture()
        store.delete(summary.id)
    assert held(tmp_path) == 0


@pytest.mark.parametrize("earlier_release", [False, True])
def test_a_connection_to_a_deleted_scene_cannot_harm_the_next_one(store, tmp_path, earlier_release):
    if earlier_release:
        shutil.copy(STORED / "scene-1.sqlite", tmp_path / f"{id_of('lab')}.sqlite")
    else:
        store.add("lab", [shot("old")])
    with closing(sqlite3.connect(store.get("lab").path)) as stale:
        stale.execute("SELECT * FROM scene").fetchall()
        store.delete("lab")
        store.add("lab", [shot("new")])
        archive = store.get("lab")
        with archive.transaction(writing=True):
            archive.append([shot("large", 5 * MB)], lambda nbytes: None)
            stale.execute("SELECT * FROM scene").fetchall()  # which looks for a journal to undo
            assert Path(f"{archive.path}-journal").exists()
    assert sources(store, "lab") == ["new", "large"]


def damage(kind, file):
    whole = (STORED / "scene-1.sqlite").read_bytes()
    file.write_bytes({"junk": b"no database" * 99, "cut": whole[:5000], "foreign": b""}[kind])
    if kind == "foreign":
        with closing(sqlite3.connect(file)) as db:
            db.execute("CREATE TABLE other (x)")


@pytest.mark.parametrize("kind", ["junk", "cut", "foreign"])
@pytest.mark.parametrize("earlier_release", [False, True])
def test_a_damaged_file_is_listed_apart_and_can_be_deleted_or_replaced(
    store, tmp_path, kind, earlier_release
):
    store.add("good", [shot("a")])
    for name in "deleted", "replaced":
        if not earlier_release:
            store.add(name, [shot("a")])
        damage(
            kind, tmp_path / f"{id_of(name)}.sqlite" if earlier_release else store.get(name).path
        )
    summaries, faults = store.named()
    assert [summary.header.name for summary in summaries] == ["good"]
    assert set(faults) == {id_of("deleted"), id_of("replaced")}
    store.delete("deleted")
    store.add("replaced", [shot("b")])
    assert (sources(store, "replaced"), store.named()[1]) == (["b"], {})
    assert len(list(tmp_path.glob("*.damaged"))) == 1


def test_a_locked_file_is_listed_apart_and_can_be_deleted(store):
    for name in "abc":
        store.add(name, [shot(name)])
    with closing(sqlite3.connect(store.get("b").path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        summaries, faults = store.named()
        assert len(summaries) == 2 and "locked" in faults[id_of("b")]
        store.delete("b")
        store.add("b", [shot("again")])
    assert sources(store, "b") == ["again"]


def test_the_quota_refuses_a_write_whole_and_a_deletion_makes_room(tmp_path):
    store = SceneStore(Settings(scene_dir=str(tmp_path), scene_dir_mb=2))
    store.add("first", [shot("a", MB)])
    before = held(tmp_path)
    for write, name in (store.add, "second"), (store.append, "first"):
        with pytest.raises(OSError, match="--scene-dir-mb"):
            write(name, [shot("b"), shot("c", MB)])
        assert held(tmp_path) == before
    store.delete("first")
    assert store.add("second", [shot("b"), shot("c", MB)]).header.frames == 2


def test_by_default_scenes_leave_a_tenth_of_the_disk(store, tmp_path, monkeypatch):
    def small_disk(path):
        return real._replace(free=10 * MB - held(tmp_path))

    real = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    store.add("lab", [shot("a", 8 * MB)])
    with pytest.raises(OSError, match="quota"):
        store.append("lab", [shot("b", 3 * MB // 2)])


@pytest.mark.parametrize("name", [None, "lab"])
def test_a_delete_during_an_append_is_final(store, name):
    scene, late = store.add(name, [shot("a")]).id, shot("b")

    def picture():
        store.delete(scene)
        return late.picture()

    with pytest.raises(UnknownSceneError):
        store.append(scene, [replace(late, picture=picture)])
        store.get(scene)
    with pytest.raises(UnknownSceneError):
        store.get(scene)


@pytest.mark.parametrize("name", [None, "lab"])
def test_a_write_that_comes_again_with_its_key_changes_nothing(store, name):
    first = store.add(name, [shot("a")], "one")
    assert store.add(name, [shot("a")], "one") == first
    grown = store.append(first.id, [shot("b")], "two")
    assert store.append(first.id, [shot("b")], "two") == grown
    with pytest.raises(KeyReusedError):
        store.append(first.id, [shot("c")], "two")
    with pytest.raises(KeyReusedError):
        store.add(name, [shot("c")], "one")
    store.append(first.id, [shot("b")], "three")
    assert sources(store, first.id) == ["a", "b", "b"]


def test_only_new_frames_are_added_and_known_ones_are_repaired(store):
    store.add("lab", [shot("a"), shot("b")])
    with closing(sqlite3.connect(store.get("lab").path)) as db, db:
        db.execute("UPDATE files SET picture = zeroblob(9)")
    again = [replace(shot("a"), source="renamed"), shot("b"), shot("b"), shot("c")]
    assert [store.append("lab", again, only_new=True).added for _ in "12"] == [2, 0]
    assert sources(store, "lab") == ["a", "b", "b", "c"]
    assert store.get("lab").frames()[0].picture() == shot("a").picture()
    moved = replace(shot("c"), voxels=bytes(8), camera=Camera(1, 1, 0, 0, 1, None))
    with pytest.raises(ConflictError, match="c already, with another depth or camera"):
        store.append("lab", [moved], only_new=True)
