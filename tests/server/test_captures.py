"""`capture`, and a scene's export, cameras and frames: over HTTP, the client and the command."""

import asyncio
import io
import json
import math

import numpy as np
import openai
import pytest
from PIL import Image

from merge3d.capture.slips import FLIP
from merge3d.errors import InputError
from merge3d_client import AsyncClient, Client
from tests.clients.test_clients import run
from tests.support import bags, captures, kinds
from tests.support.calls import A, assert_error
from tests.support.captures import DOOR, cameras, project, views
from tests.support.measuring import worst_error
from tests.support.samples import encode
from tests.support.servers import MERGE3D

TRUTH = kinds.truth(kinds.SMALL)
POSES = {"camera_to_world": [pose.tolist() for pose in kinds.POSES]}


@pytest.fixture
def client(tiny):
    return Client(tiny.url, tiny.key)


def write(kind, folder):
    kinds.KINDS[kind][0](folder / kind)
    return folder / kind


def post(server, route, path, **fields):
    files = [path] if path.is_file() else filter(lambda each: each.is_file(), path.rglob("*"))
    parts = [("capture", (str(each.relative_to(path.parent)), each.read_bytes())) for each in files]
    return server.http.post(route, files=parts, data=fields)


def error_of(scene):
    return worst_error(lambda frame, pixel: scene.locate(frame, pixel=pixel).point, TRUTH)


def test_the_server_reads_a_folder_a_zip_and_a_bag(tiny, client, tmp_path):
    stray, bag = write("stray", tmp_path), bags.record(tmp_path / "a.bag")
    packed = write("zipped", tmp_path) / "capture.zip"
    for path in stray, packed, bag, write("replica", tmp_path):
        scene = client.open(post(tiny, "/v1/scenes", path).json()["id"])
        assert (scene.frames, scene.metres, scene.reason) == (6, True, None)
        assert error_of(scene) < 0.02
    grown = post(tiny, f"/v1/scenes/{scene.id}/frames", write("ns-missing-frame", tmp_path)).json()
    assert (grown["frames"], grown["metres"]) == (12, True) and "frame_00007" in grown["notes"][0]
    asked = post(tiny, "/v1/ask", packed, question="?", max_tokens=1, every=3)
    assert asked.headers["X-Frames"] == "2"
    unitless = write("ns-exr", tmp_path)
    assert (
        error_of(client.open(post(tiny, "/v1/scenes", unitless, depth_scale=1).json()["id"])) < 0.02
    )
    assert error_of(client.scene(unitless, depth_scale=1)) < 0.02
    assert_error(post(tiny, "/v1/scenes", stray / "confidence/../odometry.csv"), 400, "odometry")
    assert_error(post(tiny, "/v1/scenes", packed, intrinsics="1,2"), 400, "four numbers")
    assert_error(tiny.http.post("/v1/scenes", data={"name": "a"}), 400)


def test_an_uploads_names_do_not_reach_the_servers_files(tiny):
    listed = json.dumps({"frames": [{"file_path": str(A)}, {"file_path": f"../../../..{A}"}]})
    response = tiny.http.post("/v1/scenes", files={"capture": ("transforms.json", listed)})
    assert_error(response, 400, "none of the pictures")


def test_a_failed_capture_is_mended_by_new_cameras(tiny, client, tmp_path):
    scene = client.scene(write("ours-gl", tmp_path))
    described = scene.describe()
    assert not described["metres"] and "OpenGL" in described["reason"]
    with pytest.raises(openai.BadRequestError, match=r"no metres.*OpenGL"):
        error_of(scene)
    plain = client.scene(sorted((tmp_path / "ours-gl/frames").iterdir()))
    plain.upload()

    def plan(scene):
        return tiny.http.get(f"/v1/scenes/{scene.id}/merge?retention=0.1").json()["assignment"]

    assert plan(scene) == plan(plain)
    scene.set_cameras(POSES)
    assert scene.metres and scene.describe()["revision"] != described["revision"]
    assert error_of(scene) < 0.02 and plan(scene) != plan(plain)
    route = f"/v1/scenes/{scene.id}/cameras"
    flipped = {"camera_to_world": [(pose @ FLIP).tolist() for pose in kinds.POSES]}
    assert not tiny.http.put(route, json={"cameras": flipped}).json()["metres"]
    assert tiny.http.put(route, files={"cameras": json.dumps(POSES)}).json()["metres"]
    assert_error(tiny.http.put(route, json={"camera_to_world": [None]}), 400, "1 entries for 6")
    scene.remove(1, scene.keyframes()[2])
    tiny.http.delete(f"/v1/scenes/{scene.id}").raise_for_status()  # as an eviction does
    assert [frame.source for frame in scene.keyframes()] == ["0.png", "3.png", "4.png", "5.png"]
    assert scene.metres


def test_frames_are_removed_once_and_never_all(tiny, client, tmp_path):
    scene = client.store("thinned", write("polycam", tmp_path))
    route, key = "/v1/scenes/thinned/frames", {"Idempotency-Key": "once"}
    before = tiny.http.get(route).json()["data"]
    for _ in range(2):
        assert tiny.http.delete(f"{route}?index=0&index=4", headers=key).json()["frames"] == 4
    assert_error(tiny.http.delete(f"{route}?index=1", headers=key), 422)
    assert_error(tiny.http.delete(f"{route}?index=0&index=4"), 404, "no frame 4")
    assert_error(tiny.http.delete(route, params={"index": [0, 1, 2, 3]}), 400, "delete the scene")
    assert_error(tiny.http.delete(route), 400, "index")
    left = [before[old] | {"index": new} for new, old in enumerate([1, 2, 3, 5])]
    assert tiny.http.get(route).json()["data"] == left
    scene.delete()


def test_an_export_stores_the_same_scene(tiny, client, tmp_path):
    def command(*words):
        code, out, err = run(tiny, MERGE3D, "scenes", *words)
        assert code == 0, err
        return out

    assert "no metres" in command("add", write("ours-gl", tmp_path), A, "--name", "here")
    (tmp_path / "poses.json").write_text(json.dumps(POSES))
    assert "6 frames are left" in command("remove", "here", 6)
    assert "It has metres" in command("cameras", "here", tmp_path / "poses.json")
    client.open("here").append(A, times=7)
    command("export", "here", exported := tmp_path / "here.zip")
    post(tiny, "/v1/scenes", exported, name="there").raise_for_status()

    async def again():
        scene = await AsyncClient(tiny.url, tiny.key).store("again", exported)
        await scene.export(tmp_path / "again.zip")

    asyncio.run(again())
    assert error_of(client.scene(tmp_path / "again.zip")) < 0.02
    names = "here", "there", "again"
    here, there, third = (tiny.http.get(f"/v1/scenes/{name}/frames").json() for name in names)
    assert here == there == third and here["data"][6]["time"] == 7
    for name in names:
        client.delete(name)


def test_a_scene_larger_than_a_body_goes_in_several(tiny, client, tmp_path, monkeypatch):
    def limited(path, **more):
        reply = get(path, **more)
        return reply | {"max_body_mb": 0.03} if path == "/limits" else reply

    get = client.openai.get
    monkeypatch.setattr(client.openai, "get", limited)
    folder, before = write("scannet-25k", tmp_path), tiny.log().count("/frames HTTP")
    scene = client.store("in parts", folder)
    assert error_of(scene) < 0.02 and tiny.log().count("/frames HTTP") > before
    assert scene.append(folder, only_new=True) == (0, 6)
    scene.delete()
    (folder / "color/5.jpg").write_bytes(b"broken")
    with pytest.raises(openai.BadRequestError, match=r"5\.jpg"):
        client.store("in parts", folder)
    assert_error(tiny.http.get("/v1/scenes/in parts"), 404)
    with pytest.raises(InputError, match=r"limit is 0\.03 MB"):
        client.store("in parts", [bytes(2**16)])


def test_float_depth_is_metres_and_poses_need_no_depth(client):
    shot = views()[0]
    lens = shot.intrinsics | {"camera_to_world": shot.pose, "depth_scale": 1}
    scene = client.scene(shot.image, depths=shot.depth, cameras=lens)
    assert math.dist(scene.locate(0, pixel=project(shot, DOOR)).point, DOOR) < 0.05
    scene = client.scene(shot.image, depths=1000 * shot.depth, cameras=lens)
    assert "unit is wrong" in scene.describe()["reason"]
    scene = client.scene([shot.image for shot in views()], cameras=cameras(views()))
    assert "poses, but no depth" in scene.describe()["reason"] and scene.describe()["up"] == [
        0,
        1,
        0,
    ]


def test_the_model_sees_a_phones_frames_upright(tiny, client, tmp_path):
    roll = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    for index, shot in enumerate(views()):
        name, lens = tmp_path / f"phone/frame_{index}", shot.intrinsics
        shot.image.rotate(90, expand=True).save(kinds.at(name.with_suffix(".png")))
        captures.depth_image(shot).rotate(90, expand=True).save(
            name.with_name(f"depth_{index}.png")
        )
        k = [lens["fx"], 0, lens["cy"], 0, lens["fx"], lens["cx"], 0, 0, 1]
        pose = (shot.pose @ roll @ FLIP).ravel()
        kinds.dump(name.with_suffix(".json"), {"cameraPoseARFrame": pose, "intrinsics": k})
    captures.native(tmp_path / "level", views())
    phone, level = (client.scene(tmp_path / name) for name in ("phone", "level"))
    assert phone.describe()["up"] == [0, 1, 0] and phone.metres
    shown = Image.open(io.BytesIO(tiny.http.get(f"/v1/scenes/{phone.id}/frames/0").content))
    assert shown.tobytes() == views()[0].image.tobytes()
    asked = {"max_tokens": 4, "temperature": 0, "retention": 0.3}
    assert phone.ask("?", **asked).read() == level.ask("?", **asked).read()


def test_points_have_their_colours_and_a_turned_frames_box_its_place(tiny, tmp_path):
    shot = captures.measure(0, 160, 120)
    captures.native(tmp_path, [shot])
    scene = Client(tiny.url, tiny.key).scene(tmp_path)
    scene.upload()
    cloud = tiny.http.get(f"/v1/scenes/{scene.id}/points").json()
    red = np.array(
        [p for p, (r, g, _) in zip(cloud["points"], cloud["colours"], strict=True) if r > 2.5 * g]
    )
    assert np.median(red, axis=0) == pytest.approx([0, 0.55, -2.4], abs=0.35)  # the sofa

    exif = Image.Exif()
    exif[0x0112] = 6
    photo = {"frames": encode(Image.new("RGB", (200, 100)), "JPEG", exif=exif)}
    lens = {"fx": 99, "fy": 99, "cx": 99, "cy": 49, "camera_to_world": [np.eye(4).tolist()]}
    turned = tiny.http.post("/v1/scenes", files=photo, data={"cameras": json.dumps(lens)}).json()
    route = f"/v1/scenes/{turned['id']}/frames/0"
    boxed = tiny.http.get(route, params={"box": [0, 0, 49.5, 19.5]}).content
    assert Image.open(io.BytesIO(boxed)).getbbox() == pytest.approx((80, 0, 100, 50), abs=1)
    assert_error(tiny.http.get(route, params={"box": [1, 2]}), 400, "box")
    assert tiny.http.get(f"/v1/scenes/{turned['id']}/points").json()["points"] == []


def test_a_scene_is_copied_whole_and_a_bad_index_uploads_nothing_again(tiny, tmp_path):
    captures.native(tmp_path, captures.views())
    scene = Client(tiny.url, tiny.key).scene(tmp_path)
    wanted, first = scene.locate(1, pixel=[9, 99]), scene.id
    with pytest.raises(openai.NotFoundError):
        scene.remove(7)
    assert scene.id == first
    tiny.http.post(
        "/v1/scenes", data={"name": "a copy"}, files={"copy_of": (None, first)}
    ).raise_for_status()
    scene.delete()
    copy = Client(tiny.url, tiny.key).open("a copy")
    assert copy.frames == 3 and copy.locate(1, pixel=[9, 99]) == wanted
    copy.delete()
