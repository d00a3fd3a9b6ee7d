"""Captures, keyframes, appending, names and `locate`: over HTTP, the client and the command."""

import asyncio
import io
import json
import math
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import numpy as np
import openai
import pytest
from PIL import Image

from merge3d.errors import InputError
from merge3d_client import AsyncClient, Client
from merge3d_server.api.store import SceneStore, id_of
from merge3d_server.settings import Settings
from tests.clients.test_clients import EXAMPLES, run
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

LOW = [encode(picture(seed, (259, 14))) for seed in range(70)]  # 18 tokens each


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
    moved = [*views()[:2], views()[2]._replace(pose=views()[0].pose)]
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
            (views(), [], ["go together"]),
        ]:
            assert_error(post_capture(tiny, route, shots, depths, **fields), 400, *words)
        assert_error(post_capture(tiny, route, views(), cameras="{", **fields), 400, "JSON")


def test_only_keyframes_are_encoded_and_shown(tiny):
    before = encoded(tiny)
    response = post_files(tiny, "/v1/ask", LOW, question="?", max_tokens=1, keyframes=3)
    assert [response.headers[f"X-{name}"] for name in ("Frames", "Frames-Sent", "Keyframes")] == [
        *("3", "70", "0,34,69")
    ]
    assert encoded(tiny) - before == 3
    assert post_files(tiny, "/v1/ask", LOW, question="?", max_tokens=1).headers["X-Frames"] == "32"
    stored = store(tiny, *LOW)
    assert (stored["frames"], stored["visual_tokens"], stored["name"]) == (70, 32 * 18, None)
    chosen = tiny.http.get(f"/v1/scenes/{stored['id']}?keyframes=3").json()["keyframes"]
    assert chosen[1] == {"index": 34, "source": "frame.png", "time": None}
    wanted = chat(tiny, [user(LOW[0], LOW[34], LOW[69], QUESTION)])
    assert_same(chat(tiny, [user(part(f"scene:{stored['id']}"), QUESTION)], keyframes=3), wanted)
    assert_same(chat(tiny, [user(*LOW, QUESTION)], keyframes=3), wanted)
    beside = post_chat(tiny, part(f"scene:{stored['id']}"), A, keyframes=2)
    assert beside.headers["X-Keyframes"] == "0,69,70"
    assert_error(post_chat(tiny, *LOW), 400, "limit is 64")
    assert_error(post_chat(tiny, A, keyframes=65), 400, "keyframes", "64")


def test_a_stored_video_equals_a_sent_one_and_knows_its_times(tiny):
    clip = media_files.videos()["h264"][0]
    scene = store(tiny, clip)["id"]
    chosen = tiny.http.get(f"/v1/scenes/{scene}?keyframes=2").json()["keyframes"]
    assert [frame["time"] for frame in chosen] == pytest.approx([0, 39 / 25])
    assert_same(*(chat(tiny, [user(part(x), "?")], keyframes=2) for x in (clip, f"scene:{scene}")))


def test_the_largest_scene(tiny, client):
    dots = [encode(Image.new("RGB", (37, 2), (i % 256, i // 16, 0))) for i in range(4096)]
    scene = client.store("largest", dots)
    assert (scene.frames, len(scene.keyframes())) == (4096, 32)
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
    assert all(re.fullmatch(r"[0-9a-f]{32}\.sqlite", path.name) for path in files)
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
    assert [scene["frames"] for scene in client.scenes() if scene["name"] == name] == [4]
    assert_error(either.http.get("/v1/scenes/damaged"), 507)
    replica = SceneStore(Settings(scene_dir=str(folder)))
    replica.append(name, list(replica.get(name).shots([0]).values()))
    scene = client.open(name)
    answer = scene.ask("?", max_tokens=1, keyframes=1, retention=0.5)
    answer.read()
    assert (answer.frames, len(answer.keyframes)) == (5, 1)
    scene.delete()


def test_a_frame_comes_back_upright(tiny):
    scene = store(tiny, media_files.oriented(image := picture(), 6, "PNG"))["id"]
    back = Image.open(io.BytesIO(tiny.http.get(f"/v1/scenes/{scene}/frames/0").content))
    assert back.tobytes() == image.tobytes() and not back.getexif()
    assert_error(tiny.http.get(f"/v1/scenes/{scene}/frames/1"), 404, "frame 1")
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


def test_the_commands(tiny, room):
    def command(*words):
        code, out, err = run(tiny, MERGE3D, *words, "--url", tiny.url)
        assert code == 0, err
        return out, err

    assert "3 frames" in command("scenes", "add", room, "--name", "my room")[0]
    assert "4 frames" in command("scenes", "add", A, "--name", "my room")[0]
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


def test_the_measuring_example(smol, room):
    code, out, err = run(smol, sys.executable, EXAMPLES / "measure.py", room)
    assert code == 0 and 0 <= float(out.removesuffix(" m\n")) < 12, err
    example = (EXAMPLES / "measure.py").read_text().splitlines()[-2:]
    assert "\n".join(example) in (EXAMPLES.parent / "docs/captures.md").read_text()
