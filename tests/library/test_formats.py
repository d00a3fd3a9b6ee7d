"""Every kind of capture gives the right metres, or else its views and the reason."""

import gc
import io
import json
import shutil
import zipfile
from functools import cache

import numpy as np
import pytest
from PIL import Image

from merge3d.capture import lens, packed
from merge3d.capture.cameras import Camera
from merge3d.capture.export import export
from merge3d.capture.formats import read_files
from merge3d.capture.formats.reading import Reading
from merge3d.capture.scratch import Scratch
from merge3d.errors import InputError
from tests.support import bags, captures, kinds
from tests.support.calls import picture
from tests.support.captures import views
from tests.support.measuring import archive_of, error_of, frames_of

TRUTH = kinds.truth(kinds.SMALL)
REASONS = {
    "bonn": "disagree",
    "tum-own-720p": "intrinsics of these 1280x720",
    "ns-metres": "unit",
    "ns-exr": "unit",
    "ns-sfm-depth": "COLMAP",
    "nerfcapture": "8-bit",
    "ours-gl": "OpenGL",
    "rs-convert": "run_Depth",
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(kind):
        folder, (writer, _, below) = tmp_path_factory.mktemp("kind") / kind, kinds.KINDS[kind]
        return folder / below, kinds.truth(writer(folder) or kinds.SMALL)

    return write


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_kind_measures_right_or_says_why_not_and_so_do_its_zip_and_export(
    written, tmp_path, kind
):
    path, truth = written(kind)
    archive = archive_of(frames_of(path))
    frames, reason = archive.frames(), archive.verdict().reason
    assert (len(frames), {frame.turn for frame in frames.values()}) == (6, {1})
    if kinds.KINDS[kind][1]:
        assert reason is None and error_of(archive, truth) < 0.02 and archive.up() == [0, 0, 1]
    else:
        assert REASONS[kind] in reason and not any(frame.voxels for frame in frames.values())
        with pytest.raises(InputError, match=REASONS[kind]):
            frames[0].read_depth()
    (exported := tmp_path / "export.zip").write_bytes(b"".join(export(archive)))
    assert archive_of(frames_of(exported)).frames() == frames
    if path.is_dir():
        home = path.parent if kind == "replica" else path
        whole = shutil.make_archive(tmp_path / "whole", "zip", home.parent, home.name)
        assert archive_of(frames_of(whole)).frames() == frames


@pytest.mark.parametrize(
    ("kind", "stated"),
    [
        ("ns-metres", {"depth_scale": 1}),
        ("ns-exr", {"depth_scale": 1}),
        ("tum-own-720p", {"intrinsics": (910, 910, 639.5, 359.5)}),
    ],
)
def test_what_the_files_lack_can_be_stated(written, kind, stated):
    path, truth = written(kind)
    assert error_of(archive_of(frames_of(path, **stated)), truth) < 0.02


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        ("camera.yaml", "Camera.fx: 130\nCamera.fy: 131\nCamera.cx: 80\nCamera.cy: 60", True),
        ("K.txt", "130 0 0\n0 131 0\n80 60 1", True),
        (
            "calib.json",
            '{"width": 320, "height": 240, "fx": 260, "fy": 262, "ppx": 1, "ppy": 1}',
            True,
        ),
        ("calibration.txt", "see the wiki", False),
    ],
)
def test_intrinsics_come_from_any_file_that_states_them(tmp_path, name, text, found):
    captures.tum(tmp_path, views())
    (tmp_path / "camera-intrinsics.txt").rename(tmp_path / name).write_text(text)
    camera = read_files(tmp_path)[0].camera
    assert (camera.fx, camera.fy) == (130, 131) if found else name in camera.no_metres


def test_poses_are_kept_without_depth_and_depth_without_poses(tmp_path):
    for write in captures.nerfstudio, captures.native, captures.scannet:
        write(folder := tmp_path / write.__name__, views())
        shutil.rmtree(folder / "depth")
        archive = archive_of(frames_of(folder))
        assert np.allclose(archive.frames()[2].camera.pose, views()[2].pose)
        assert "no depth" in archive.verdict().reason
    captures.tum(folder := tmp_path / "tum", views())
    (folder / "groundtruth.txt").unlink()
    archive = archive_of(frames_of(folder))
    assert archive.frames()[0].has_depth and "no poses" in archive.verdict().reason


def test_an_unknown_layout_gives_its_views_and_says_what_it_left(tmp_path):
    for name in ["thumbnail.jpg", "rgb/1.png", "rgb/2.png", "rgb/conf_1.png", "depth/1.png"]:
        picture(0).save(kinds.at(tmp_path / name))
    archive = archive_of(frames_of(tmp_path, notes := []))
    assert [frame.source for frame in archive.frames().values()] == ["1.png", "2.png"]
    assert "conf_1.png" in notes[0] and "depth cannot be used" in archive.verdict().reason


def test_a_folder_that_cannot_be_read_says_what_it_holds(tmp_path):
    for name in "scan.obj", "scan.mtl", "notes/a.txt":
        kinds.at(tmp_path / name).touch()
    with pytest.raises(InputError, match=r"1 \.obj file.*notes/.*export the app's raw data"):
        read_files(tmp_path)
    for name in "first", "second":
        captures.native(tmp_path / name, views())
    with pytest.raises(InputError, match="several captures: give one of first, second"):
        read_files(tmp_path)
    (tmp_path / "transforms.json").write_text("{}")
    with pytest.raises(InputError, match="'frames' is missing"):
        read_files(tmp_path)


def test_a_zips_names_are_never_paths(tmp_path):
    picture(0).save(outside := tmp_path / "outside.png")
    picture(1).save(content := io.BytesIO(), "PNG")
    names = [str(outside), "../outside.png", "in.png"]
    listed = json.dumps({"frames": [{"file_path": name} for name in names]})
    members = {"../../in.png": content.getvalue(), "transforms.json": listed}
    notes = []
    (view,) = read_files(zipped(tmp_path / "a.zip", members), Reading(note=notes.append))
    assert (view.name, view.picture.read_bytes()) == ("in.png", content.getvalue())
    assert view.picture.name == "0" and "outside.png" in notes[0]
    folder = view.picture.parent
    del view
    gc.collect()
    assert not folder.exists()


def test_a_zip_has_limits(tmp_path, monkeypatch):
    large = zipped(tmp_path / "large.zip", {"a.png": bytes(3 * 2**20)})
    with pytest.raises(InputError, match="unpacks to 3 MB; the limit is 2 MB"):
        read_files(large, Reading(scratch=Scratch(2**21)))
    with pytest.raises(InputError, match="deflate"):
        read_files(zipped(tmp_path / "bz.zip", {"a.png": b"?"}, zipfile.ZIP_BZIP2))
    large.write_bytes(large.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"large\.zip cannot be read"):
        read_files(large)
    monkeypatch.setattr(packed, "LIST_BYTES", 999)
    with pytest.raises(InputError, match="too many files"):
        read_files(zipped(tmp_path / "many.zip", {f"{n}.png": b"" for n in range(99)}))


@pytest.mark.parametrize(
    ("name", "depth"),
    [("a.bag", "16UC1"), ("a.bag", "compressed"), ("two", "32FC1"), ("two.mcap", "raw")],
)
def test_a_bag_pairs_its_streams_by_time(tmp_path, name, depth):
    path = bags.record(tmp_path / name, depth)
    archive = archive_of(frames_of(path))
    frames = archive.frames()
    assert [frame.time - bags.START for frame in frames.values()] == [1, 1.5, 2, 2.5, 3, 3.5]
    assert error_of(archive, TRUTH) < 0.02 and archive.up() == [0, 0, 1]
    seen = np.asarray(Image.open(io.BytesIO(frames[0].picture())), float)
    assert np.abs(seen - kinds.picture(kinds.SMALL, kinds.POSES[0])).mean() < 12
    whole = shutil.make_archive(tmp_path / "whole", "zip", tmp_path, name)
    assert archive_of(frames_of(whole)).frames() == frames


def test_a_bag_names_its_topics_and_what_it_lacks(tmp_path):
    path = bags.record(tmp_path / "a.bag", cameras=("/front", "/rear"))
    with pytest.raises(InputError, match=r"/front/color/image_raw, /rear/color.*--colour-topic"):
        read_files(path)
    chosen = frames_of(path, colour_topic="/rear/color/image_raw")
    assert error_of(archive_of(chosen), TRUTH) < 0.02
    assert len(frames_of(path, colour_topic="rear/color/image_raw", every=2)) == 3
    still = archive_of(frames_of(bags.record(tmp_path / "b.bag", tracked=False)))
    assert "tf does not link optical" in still.verdict().reason
    path.write_bytes(path.read_bytes()[:9999])
    with pytest.raises(InputError, match=r"a\.bag cannot be read"):
        read_files(path)


def test_a_distorted_lens_bends_rays_as_opencv_does():
    import cv2

    x, y = np.random.default_rng(0).uniform(-0.6, 0.6, (2, 50))
    points, still = np.stack([x, y, np.ones(50)], 1)[None], np.zeros(3)
    k = np.array([[500.0, 0, 320], [0, 510, 240], [0, 0, 1]])
    for project, bends in [
        (cv2.projectPoints, {"k1": -0.3, "k2": 0.1, "p1": 0.01, "p2": -0.02, "k3": 0.01}),
        (cv2.fisheye.projectPoints, {"k1": 0.1, "k2": -0.05, "k3": 0.02, "k4": -0.01}),
    ]:
        camera = Camera(500, 510, 320, 240, distortion=bends, fisheye="k4" in bends)
        wanted = project(points, still, still, k, np.array([*bends.values()]))[0].reshape(-1, 2).T
        assert np.allclose(lens.pixels_of(camera, x, y), wanted)
        assert np.allclose(lens.rays_of(camera, *wanted), [x, y], atol=1e-5)
