"""Captures, keyframes, appending, names and `locate`: over HTTP, the client and the command."""

import asyncio
import io
import json
import math
import re
import resource
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import httpx2
import numpy as np
import openai
import pytest
from PIL import Image

from merge3d.errors import InputError, InputWarning
from merge3d_client import AsyncClient, Client
from merge3d_server.settings import Settings
from merge3d_server.store import SceneStore, id_of
from tests.clients.test_clients import run
from tests.library.test_archive import STORED
from tests.support import captures, media_files
from tests.support.calls import (
    QUESTION,
    A,
    B,
    assert_error,
    assert_same,
    chat,
    picture,
    post_chat,
    post_files,
    store,
    user,
)
from tests.support.captures import DOOR, cameras, depth_image, project, views
from tests.support.samples import encode, part
from tests.support.servers import MERGE3D

LOW = [encode(picture(seed, (259, 14))) for seed in range(1000, 1070)]  # 18 tokens each


def post_capture(server, route, shots, depths=None, **fields):
    depths = [encode(depth_image(shot)) for shot in shots] if depths is None else depths
    files = [("frames", (f"{i}.png", encode(shot.image))) for i, shot in enumerate(shots)]
    files += [("depths", ("d.png", depth)) for depth in depths]
    return server.http.post(
        route, files=files, data={"cameras": json.dumps(cameras(shots))} | fields
    )


def encoded(server):
    return server.metrics()["merge3d_frames_encoded_total"]


@pytest.fixture
def client(tiny):
    return Client(tiny.url, tiny.key)


@pytest.fixture
def room(tmp_path):
    captures.tum(tmp_path / "room", views())
    return tmp_path / "room"


def test_depth_and_poses_steer_the_merge_on_every_route(tiny, tiny_encoder, tmp_path):
    captures.native(tmp_path, views())
    moved = [*views()[:2], views()[2]._replace(depth=0 * views()[2].depth)]
    ids = [post_capture(tiny, "/v1/scenes", shots).json()["id"] for shots in (views(), moved)]
    ids.append(store(tiny, *(encode(shot.image) for shot in views()))["id"])
    plans = [tiny.http.get(f"/v1/scenes/{i}/merge?retention=0.1").json()["assignment"] for i in ids]
    assert plans[0] == tiny_encoder(tmp_path, retention=0.1).plan.assignment.tolist()
    assert len(set(map(tuple, plans))) == 3
    asked = {"question": QUESTION, "retention": 0.1, "temperature": 0, "max_tokens": 6}
    sent = post_capture(tiny, "/v1/ask", views(), **asked).json()
    stored = post_chat(
        tiny, part(f"scene:{ids[0]}"), QUESTION, body={"max_tokens": 6}, retention=0.1
    )
    assert sent["choices"][0]["message"] == stored.json()["choices"][0]["message"]


def test_a_bad_capture_names_its_frame(tiny):
    depth, bent = encode(depth_image(views()[0])), views()[1]._replace(pose=2 * views()[1].pose)
    for route, fields in ("/v1/scenes", {}), ("/v1/ask", {"question": "?"}):
        for shots, depths, words in [
            (views(), [depth] * 2, ["frame 3 of 3 (2.png)", "depths"]),
            (views()[:2], [depth, A.read_bytes()], ["frame 2 of 2", "16-bit"]),
            (views()[:2], [depth, depth[:200]], ["frame 2 of 2", "truncated"]),
            ([views()[0], bent], None, ["frame 2 of 2", "rigid"]),
            (views(), [depth], ["depths has 1 entries"]),
        ]:
            assert_error(post_capture(tiny, route, shots, depths, **fields), 400, *words)
        assert_error(post_capture(tiny, route, views(), cameras="{", **fields), 400, "JSON")
        misspelt = json.dumps(cameras(views()) | {"depthscale": 1})
        assert_error(
            post_capture(tiny, route, views(), cameras=misspelt, **fields), 400, "depthscale"
        )


def test_only_keyframes_are_encoded_and_shown(tiny):
    before = encoded(tiny)
    response = post_files(tiny, "/v1/ask", LOW, question="?", max_tokens=1, keyframes=3)
    assert [response.headers[f"X-{name}"] for name in ("Frames", "Frames-Sent")] == ["3", "70"]
    first, middle, last = map(int, response.headers["X-Keyframes"].split(","))
    assert (first, middle, last) == (0, 50, 67)
    assert encoded(tiny) - before == 3
    assert (
        post_files(tiny, "/v1/ask", LOW, question="?", max_tokens=1, focus=0).headers["X-Frames"]
        == "32"
    )
    stored = store(tiny, *LOW)
    assert (stored["frames"], stored["visual_tokens"], stored["name"]) == (70, 8 * 18, None)
    chosen = tiny.http.get(f"/v1/scenes/{stored['id']}?keyframes=3").json()["keyframes"]
    assert chosen[1] == {"index": middle, "source": "frame.png", "time": None}
    wanted = chat(tiny, [user(LOW[first], LOW[middle], LOW[last], QUESTION)])
    assert_same(chat(tiny, [user(part(f"scene:{stored['id']}"), QUESTION)], keyframes=3), wanted)
    assert_same(chat(tiny, [user(*LOW, QUESTION)], keyframes=3), wanted)
    beside = post_chat(tiny, part(f"scene:{stored['id']}"), A, keyframes=2)
    two = tiny.http.get(f"/v1/scenes/{stored['id']}?keyframes=2").json()["keyframes"]
    assert beside.headers["X-Keyframes"] == f"0,{two[1]['index']},70"
    tiny.http.delete(f"/v1/scenes/{stored['id']}")
    assert_error(post_chat(tiny, *LOW), 400, "limit is 64")
    assert_error(post_chat(tiny, A, keyframes=65), 400, "keyframes", "64")


def test_a_stored_video_equals_a_sent_one_and_knows_its_times(tiny):
    clip = media_files.videos()["h264"][0]
    scene = store(tiny, clip)["id"]
    chosen = tiny.http.get(f"/v1/scenes/{scene}?keyframes=2").json()["keyframes"]
    times = [frame["time"] for frame in chosen]
    step = 39 / 25 / 31  # 32 frames are taken from the clip's 40
    assert times == pytest.approx([frame["index"] * step for frame in chosen], abs=1 / 25)
    assert times == pytest.approx([0, 37 / 25])
    assert_same(*(chat(tiny, [user(part(x), "?")], keyframes=2) for x in (clip, f"scene:{scene}")))


def test_the_largest_scene(tiny, client):
    dots = [encode(Image.new("RGB", (37, 2), (i % 256, i // 16, 0))) for i in range(4096)]
    scene = client.store("largest", dots)
    assert (scene.frames, len(scene.keyframes())) == (4096, 8)
    assert_error(post_files(tiny, "/v1/scenes/largest/frames", [A]), 400, "4096")
    sent = []
    with pytest.raises(InputError, match="limit is 4096"):
        scene.append(A, lambda *progress: sent.append(progress))
    assert not sent
    scene.delete()


@pytest.mark.parametrize("name", [None, "growing"])
def test_appending_encodes_only_what_is_new(tiny, name):
    frames = [encode(picture(seed + bool(name) * 9, (259, 28))) for seed in range(100, 108)]
    scene = post_files(tiny, "/v1/scenes", frames[:2], **{"name": name} if name else {}).json()
    route, asked = f"/v1/scenes/{name or scene['id']}", [user(part(f"scene:{scene['id']}"), "?")]
    chat(tiny, asked)
    before = encoded(tiny)
    assert_error(post_files(tiny, f"{route}/frames", [A, b"broken"]), 400, "frame 2")
    assert post_files(tiny, f"{route}/frames", frames[2:3]).json()["frames"] == 3
    assert_same(chat(tiny, asked), chat(tiny, [user(*frames[:3], "?")], cold=True))
    assert encoded(tiny) - before == 1
    with ThreadPoolExecutor(5) as pool:
        replies = pool.map(lambda f: post_files(tiny, f"{route}/frames", [f]).json(), frames[3:])
        assert max(reply["frames"] for reply in replies) == 8
    assert tiny.http.delete(route).json()["deleted"]
    assert_error(post_files(tiny, f"{route}/frames", [A]), 404)


@pytest.mark.parametrize("name", ["../up", "a/merge", "Küche 2?#%2F", "x" * 200])
def test_a_name_is_text(tiny, name):
    unnamed, route = store(tiny, B)["id"], f"/v1/scenes/{quote(name, safe='')}"
    scene = post_files(tiny, "/v1/scenes", [A], name=name).json()
    assert_error(post_files(tiny, "/v1/scenes", [B], name=name), 409, "exists")
    listed = tiny.http.get("/v1/scenes").json()
    assert scene in listed["data"] and unnamed not in json.dumps(listed)
    assert tiny.http.get(route).json()["name"] == name
    assert_same(chat(tiny, [user(part(f"scene:{name}"))]), chat(tiny, [user(A)]))
    files = [path for path in Path(tiny.data.name).rglob("*") if path.is_file()]
    assert all(
        re.fullmatch(r"[0-9a-f]{32}\.(sqlite|[0-9a-f]{16})|\.lock", path.name) for path in files
    )
    tiny.http.delete(route).raise_for_status()
    assert_error(tiny.http.get(route), 404)
    post_files(tiny, "/v1/scenes", [B], name=name).raise_for_status()
    assert_same(chat(tiny, [user(part(f"scene:{name}"))]), chat(tiny, [user(B)]))
    tiny.http.delete(route).raise_for_status()
    assert_error(post_files(tiny, "/v1/scenes", [A], name=f"{name}\n"), 400, "name")


def test_any_model_serves_a_scene_that_another_process_stored(either):
    folder, name = Path(either.data.name, "merge3d/scenes"), "hall/façade"
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(STORED / "scene-1.sqlite", folder / f"{id_of(name)}.sqlite")
    (folder / f"{id_of('damaged')}.sqlite").write_bytes(b"not a database" * 99)
    client = Client(either.url, either.key)
    with pytest.warns(InputWarning, match=f"{id_of('damaged')}.*damaged"):
        assert [scene["frames"] for scene in client.scenes() if scene["name"] == name] == [4]
    assert_error(either.http.get("/v1/scenes/damaged"), 507, "damaged")
    assert run(either, MERGE3D, "scenes", "delete", "damaged")[0] == 0
    assert_error(either.http.get("/v1/scenes/damaged"), 404)
    replica = SceneStore(Settings(scene_dir=str(folder)))
    replica.append(name, list(replica.get(name).frames([0]).values()))
    scene = client.open(name)
    answer = scene.ask("?", max_tokens=1, keyframes=1, retention=0.5)
    answer.read()
    assert (answer.frames, len(answer.keyframes)) == (5, 1)
    scene.delete()


def test_a_frame_comes_back_upright(tiny):
    scene = store(tiny, media_files.oriented(image := picture(), 6, "PNG"))["id"]
    back = Image.open(io.BytesIO(tiny.http.get(f"/v1/scenes/{scene}/frames/0").content))
    assert back.tobytes() == image.tobytes() and not back.getexif()
    for wrong in ("/1", "/-1", "?index=0&index=1", "?index=-1"):
        assert_error(tiny.http.get(f"/v1/scenes/{scene}/frames{wrong}"), 404, "no frame")
    target = {"frame": 0, "pixel": [1, 1]}
    assert_error(tiny.http.post(f"/v1/scenes/{scene}/locate", json=target), 400, "no depth")


def test_the_client_sends_arrays_and_locates(client):
    shot, later = captures.measure(-0.6, 480, 360), views()[1]
    lens = shot.intrinsics | {"camera_to_world": shot.pose}
    scene = client.scene(np.asarray(shot.image), depths=shot.depth, cameras=lens)
    pixel = np.array(project(shot, DOOR))
    assert math.dist(scene.locate(0, pixel=pixel).point, DOOR) < 0.02
    thousandths = (np.array([pixel - 4, pixel + 4]) + 0.5) / (480, 360) * 1000
    assert (
        math.dist(scene.locate(0, bbox_2d=thousandths.flatten(), units="model").point, DOOR) < 0.02
    )
    lost = later.intrinsics | {"camera_to_world": [None]}
    scene.append([later.image], depths=[np.asarray(depth_image(later))], cameras=lost)
    client.openai.delete(f"/scenes/{scene.id}", cast_to=object)  # as an eviction does
    assert [frame.source for frame in scene.keyframes()] == ["frame-0", "frame-1"]
    for frame, target, reason in [
        (1, {"pixel": [1, 1]}, "pose was lost"),
        (2, {"pixel": [1, 1]}, "no frame 2"),
        (-1, {"pixel": [1, 1]}, "no frame -1"),
        (0, {"pixel": [1.2, 0.5], "units": "shares"}, "outside"),
        (0, {"pixel": [500, -30], "units": "model"}, "outside"),
        (0, {"bbox_2d": [1100, 10, 1500, 90], "units": "model"}, "outside"),
        (0, {"pixel": [1, 1], "bbox_2d": [1, 1, 2, 2]}, "one of"),
        (0, {"bbox_3d": [1, 1]}, "9 numbers"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            scene.locate(frame, **target)


def test_the_async_client_does_the_same(tiny, room):
    async def use():
        client = AsyncClient(tiny.url, tiny.key)
        stored = await client.store("async", room)
        with pytest.raises(InputError, match="exists"):
            await client.store("async", room)
        await stored.append(A)
        scene = await client.open(stored.id)
        assert "async" in [each["name"] for each in await client.scenes()]
        answer = await scene.conversation(max_tokens=1).ask("?", keyframes=2)
        await answer.read()
        assert answer.keyframes == await scene.keyframes(keyframes=2) and answer.frames == 4
        place = await scene.locate(0, pixel=project(views()[0], DOOR))
        await scene.delete()
        return place.point

    assert math.dist(asyncio.run(use()), DOOR) < 0.05


@pytest.mark.parametrize("name", [None, "retried"])
def test_a_write_whose_reply_was_lost_is_sent_again_and_counts_once(tiny, name):
    class Forgetful(httpx2.HTTPTransport):
        lost = 0

        def handle_request(self, request):
            response = super().handle_request(request)
            if request.method == "POST" and request.headers["x-stainless-retry-count"] == "0":
                assert response.status_code == 200
                self.lost += 1
                raise httpx2.ReadError("the connection dropped")
            return response

    client = Client(tiny.url, tiny.key, http_client=httpx2.Client(transport=(link := Forgetful())))
    scene = client.store(name, [A]) if name else client.scene([A])
    assert scene.append([B, B]) == (2, 0)
    assert (len(scene.keyframes()), link.lost) == (3, 2)
    route, key = f"/v1/scenes/{scene.id}/frames", {"Idempotency-Key": "k"}
    replies = [tiny.http.post(route, files={"frames": LOW[i]}, headers=key) for i in (0, 0, 1)]
    assert replies[0].json() == replies[1].json()
    assert_error(replies[2], 422, "Idempotency-Key")
    scene.delete()


def test_calls_at_once_on_one_scene_upload_it_once_and_lose_nothing(tiny):
    def uploads():
        return tiny.log().count('"POST /v1/scenes HTTP')

    async def use():
        scene = AsyncClient(tiny.url, tiny.key).scene(LOW[0])
        for start in 1, 4:
            appends = [scene.append(frame) for frame in LOW[start : start + 3]]
            await asyncio.gather(scene.upload(), scene.keyframes(), *appends, scene.keyframes())
            names = [frame.source for frame in await scene.keyframes()]
            assert names == [f"frame-{index}" for index in range(start + 3)]
            tiny.http.delete(f"/v1/scenes/{scene.id}").raise_for_status()  # as an eviction does

    before = uploads()
    asyncio.run(use())
    scene = Client(tiny.url, tiny.key).scene(LOW[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(scene.append, LOW[1:5]))
    assert (len(scene.keyframes()), uploads() - before) == (5, 3)


def test_a_damaged_picture_is_an_error_until_its_file_is_added_again(tiny, client):
    content = encode(picture(7777))
    scene, folder = client.store("rotten", [content]), Path(tiny.data.name, "merge3d/scenes")
    with closing(sqlite3.connect(next((folder / scene.id).glob("*.sqlite")))) as db, db:
        db.execute("UPDATE files SET picture = ?", (A.read_bytes(),))
    assert_error(tiny.http.get("/v1/scenes/rotten/frames/0"), 507, "frame 0's picture")
    assert scene.append([content], only_new=True) == (0, 1)
    assert tiny.http.get("/v1/scenes/rotten/frames/0").status_code == 200
    scene.delete()


def test_a_full_disk_is_a_507_that_keeps_no_room(tiny):
    """A limit on the size of the server's files stands in for the disk."""
    api, folder = tiny.processes()[0], Path(tiny.data.name, "merge3d/scenes")
    usual, padded = api.rlimit(resource.RLIMIT_FSIZE), A.read_bytes() + bytes(20 * 2**20)
    small = [frame + bytes(2**19) for frame in LOW[:40]]  # each stays in memory as it arrives
    before = set(folder.glob("*"))
    api.rlimit(resource.RLIMIT_FSIZE, (4 * 2**20 + len(tiny.log()), usual[1]))
    try:
        for response in (
            post_chat(tiny, padded),
            post_chat(tiny, padded[: 8 * 2**20]),
            post_files(tiny, "/v1/scenes", [padded]),
            post_files(tiny, "/v1/scenes", small, name="too large"),
        ):
            assert_error(response, 507, "disk")
    finally:
        api.rlimit(resource.RLIMIT_FSIZE, usual)
    assert {path.name for path in set(folder.glob("*")) - before} <= {".lock", ".index"}
    assert post_chat(tiny, padded).status_code == 200


def test_a_folder_that_cannot_be_written_is_a_507(tiny, client):
    lock = Path(tiny.data.name, "merge3d/scenes/.lock")
    scene = client.store("readable", [A])
    lock.unlink()
    lock.mkdir()  # permissions would not stop root
    assert_error(post_files(tiny, "/v1/scenes", [A], name="unwritable"), 507, "disk")
    assert post_chat(tiny, part("scene:readable")).status_code == 200
    lock.rmdir()
    scene.delete()


def test_a_file_far_larger_than_its_pixels_is_refused_unread(tiny):
    def array(shape, nbytes):
        facts = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file := io.BytesIO(), facts)
        return file.getvalue() + bytes(nbytes)

    for depth, words in [
        (array((20000, 20000), 99), "limit is 33,554,432 pixels"),
        (array((120, 160), 2**21), "too large for 19,200 pixels"),
        (encode(depth_image(views()[0])) + bytes(2**21), "too large for 19,200 pixels"),
    ]:
        assert_error(post_capture(tiny, "/v1/scenes", views()[:1], [depth]), 400, words)
    padded = LOW[0] + bytes(65 * 2**20)
    assert_error(post_files(tiny, "/v1/scenes", [padded]), 400, "too large for a picture")


def test_the_commands(tiny, room):
    def command(*words):
        code, out, err = run(tiny, MERGE3D, *words)  # which finds the server by MERGE3D_URL
        assert code == 0, err
        return out, err

    assert "3 frames" in command("scenes", "add", room, "--name", "my room")[0]
    assert "added 0 new, and skipped 3" in command("scenes", "add", room, "--name", "my room")[0]
    grown = command("scenes", "add", room, A, "--name", "my room")[0]
    assert "4 frames" in grown and "added 1 new" in grown
    assert "| my room | 4 |" in command("scenes", "list")[0]
    assert "Frame-3 is a0.png" in command("scenes", "show", "my room")[0]
    asked = "-q", "?", "--keyframes", 2, "--max-tokens", 2
    assert "2 of 4 frames" in command("ask", "scene:my room", *asked)[1]
    reply = json.loads(command("ask", room, *asked, "--json")[0])
    names = sorted(path.name for path in (room / "rgb").iterdir())
    assert [names[frame["index"]] for frame in reply["keyframes"]] == [
        frame["source"] for frame in reply["keyframes"]
    ] and (reply["frames"], len(reply["keyframes"])) == (3, 2)
    command("scenes", "delete", "my room")
    assert_error(tiny.http.get("/v1/scenes/my room"), 404)
