"""Depth, poses, capture formats, keyframes and `locate`, against a room that is known exactly."""

import io
import json
import math
from dataclasses import replace
from itertools import pairwise, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from merge3d.capture import keyframes
from merge3d.capture.cameras import parse_cameras
from merge3d.capture.depth import Depth
from merge3d.capture.formats import read_files
from merge3d.capture.locate import locate_box, locate_box_3d, locate_pixel
from merge3d.capture.reader import Reader
from merge3d.capture.sent import SentFile
from merge3d.encoder import Encoder
from merge3d.errors import InputError, InputWarning
from merge3d.media.limits import Limits
from merge3d.options import Options
from tests.support import captures, media_files
from tests.support.calls import Tally, picture
from tests.support.captures import DOOR, cameras, depth_image, project, views
from tests.support.samples import encode


def depth_of(shot, image=None):
    (camera,) = parse_cameras(cameras([shot]), [""])
    return Depth.read(encode(image or depth_image(shot)), camera, shot.image.size)


@pytest.mark.parametrize("write", captures.FORMATS)
def test_every_format_gives_the_same_world(tiny_encoder, tmp_path, write):
    write(tmp_path / "theirs", views())
    captures.native(tmp_path / "ours", views())
    theirs, ours = (tiny_encoder.read(tmp_path / name) for name in ("theirs", "ours"))
    assert theirs.digests == ours.digests
    assert (theirs.points - ours.points).abs().max() < 0.002
    assert ours.points[:, 1].min() == pytest.approx(0, abs=0.005)  # the floor
    assert ours.points[:, 2].min() == pytest.approx(-3, abs=0.005)  # the far wall


def test_a_lost_pose_and_holes_still_count_as_views(smol_encoder, tmp_path):
    captures.scannet(tmp_path, views())
    (tmp_path / "pose/5.txt").write_text("-inf -inf -inf -inf\n" * 4)
    holed = np.array(depth_image(views()[0]))
    holed[:60], holed[-15:] = 65535, 0
    Image.fromarray(holed).save(tmp_path / "depth/0.png")
    encoder = Encoder(smol_encoder.backbone, report=Tally())
    scene = encoder.read(tmp_path)
    assert scene.points[:, 0].isnan().view(3, 64).sum(1).tolist() == [40, 64, 0]
    for method in ("merge3d", "merge3d-plus"):
        merged = encoder(tmp_path, retention=0.25, method=method)
        assert len(merged.tokens) == 48 and merged.tokens.isfinite().all()
    assert "3d" not in encoder.report  # the guide never ran


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_tokens_follow_their_pixels_through_padding_and_cropping(tiny_encoder, tmp_path, fit):
    """A red square is the only thing with depth. Just the tokens that show red have a place."""
    for name in ("frames", "depth"):
        (tmp_path / name).mkdir()
    for index, (width, height) in enumerate([(300, 500), (600, 200)]):
        image, depth = Image.new("RGB", (width, height), "blue"), Image.new("I;16", (width, height))
        box = width // 8, height * 2 // 5, width // 2, height * 7 // 10
        image.paste("red", box)
        depth.paste(Image.new("I;16", (box[2] - box[0], box[3] - box[1]), 2000), box)
        image.save(tmp_path / f"frames/{index}.png")
        depth.resize((width // 2, height // 2), 0).save(tmp_path / f"depth/{index}.png")
    lens = {"fx": 400, "fy": 400, "cx": [150, 300], "cy": [250, 100]}
    (tmp_path / "cameras.json").write_text(
        json.dumps(lens | {"camera_to_world": [np.eye(4).tolist()] * 2})
    )
    scene = tiny_encoder.read(tmp_path, Options(fit=fit))
    pixels = torch.stack([scene.pixels(index) for index in range(2)]).float()
    red = torch.nn.functional.avg_pool2d((pixels[:, 0] - pixels[:, 1]) / 255, 28).flatten()
    placed = ~scene.points[:, 2].isnan()
    assert placed[red > 0.3].all() and not placed[red < 0.001].any() and placed.sum() > 30


@pytest.mark.parametrize("method", ["merge3d", "merge3d-plus"])
def test_depth_keeps_groups_together_and_is_never_mixed_up(tiny_encoder, tmp_path, method):
    captures.native(tmp_path, views())
    scene, options = tiny_encoder.read(tmp_path), Options(retention=0.1, method=method)

    def spread(points):
        plan = tiny_encoder.merge(
            tiny_encoder.signals(replace(scene, points=points), options), options
        ).plan
        return (scene.points - scene.points[plan.kept][plan.assignment]).norm(dim=1).mean().item()

    measured = spread(scene.points)
    assert measured < 0.8 * spread(None) and measured < 0.8 * spread(scene.points.flip(0))
    assert spread(scene.points + 5e6) == pytest.approx(measured, rel=0.02)  # a map's coordinates


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda pose: pose * [2, 2, 2, 1], "no rigid pose"),
        (lambda pose: pose.T, "no rigid pose"),
        (lambda pose: pose * [-1, 1, 1, 1], "mirrors"),
        (lambda pose: pose[:2], "4x4"),
    ],
)
def test_a_bad_pose_names_its_frame(change, reason):
    sent = cameras(views())
    sent["camera_to_world"][1] = change(views()[1].pose).tolist()
    with pytest.raises(InputError, match=rf"frame 2 of 3 \(b\).*{reason}"):
        parse_cameras(sent, ["a", "b", "c"])


@pytest.mark.parametrize("size", [(480, 360), (300, 400)])
@pytest.mark.parametrize("shrink", [1, 2])
def test_a_pixel_is_located_within_2_cm(size, shrink):
    shot = captures.measure(-0.6, *size)
    small = depth_image(shot).resize((size[0] // shrink, size[1] // shrink), 0)
    assert math.dist(locate_pixel(depth_of(shot, small), project(shot, DOOR))["point"], DOOR) < 0.02


@pytest.mark.parametrize("orientation", range(1, 9))
def test_depth_goes_with_a_photos_stored_pixels(tiny_encoder, orientation):
    shot, reader = views()[0], Reader(tiny_encoder.backbone.layout, Limits(), 0)
    stored = media_files.STORED.get(orientation)
    depth = depth_image(shot).transpose(stored) if stored is not None else depth_image(shot)
    photo = io.BytesIO(media_files.oriented(shot.image, orientation, "PNG"))
    (camera,) = parse_cameras(cameras([shot]), [""])
    (taken,) = reader.to_store([SentFile(photo, io.BytesIO(encode(depth)), camera)])
    measured, (y, x) = taken.read_depth(), np.indices((120, 160)) + 0.5
    assert np.abs(measured.at(*measured.pixels(x / 160, y / 120)) - shot.depth).max() < 1e-3


def test_a_box_is_measured_on_its_object():
    shot = captures.measure(-0.6, 480, 360)
    corners = np.array([project(shot, (x, y, -2.94)) for x in (2.2, 3.1) for y in (0.9, 2.1)])
    place = locate_box(depth_of(shot), [*corners.max(0), *corners.min(0)], [0, 1, 0])
    assert math.dist(place["point"], (2.65, 1.5, -2.94)) < 0.06
    assert place["bbox_3d"][:6] == pytest.approx([2.65, 1.5, -2.95, 0.9, 0.05, 1.2], abs=0.15)
    shot = captures.measure(0.1, 480, 360)
    table = [project(shot, point) for point in product((-0.7, 0.7), (0, 0.48), (-0.4, -1.1))]
    place = locate_box(depth_of(shot), [*np.min(table, 0), *np.max(table, 0)], [0, 1, 0])
    assert place["bbox_3d"][:6] == pytest.approx([0, 0.24, -0.75, 1.4, 0.7, 0.48], abs=0.08)
    for target, reason in ([480.5, 9], "outside"), ([9, 9], "no depth"):
        with pytest.raises(InputError, match=reason):
            locate_pixel(depth_of(shot, Image.new("I;16", (4, 3))), target)


@pytest.mark.parametrize("angles", [(0, 0, 0), (0.3, -0.4, 2.0), (1, math.pi / 2, -1)])
def test_a_3d_box_keeps_its_corners(angles):
    def corners(box):
        (a, b, c), points = box[6:], np.array(np.meshgrid(*[[-0.5, 0.5]] * 3)).reshape(3, 8).T
        x, y, z = (points * box[3:6]).T
        z, x = z * math.cos(c) - x * math.sin(c), z * math.sin(c) + x * math.cos(c)
        y, z = y * math.cos(b) - z * math.sin(b), y * math.sin(b) + z * math.cos(b)
        x, y = x * math.cos(a) - y * math.sin(a), x * math.sin(a) + y * math.cos(a)
        return np.stack([x, y, z], 1) + box[:3]

    shot = captures.measure(-0.6, 480, 360)
    box = [*np.linalg.solve(shot.pose, [*DOOR, 1])[:3] / 2, 1, 2, 3, *angles]  # a guess, too near
    place = locate_box_3d(depth_of(shot), box)
    wanted = corners(box) @ shot.pose[:3, :3].T + shot.pose[:3, 3]
    assert np.abs(corners(place["bbox_3d"]) - wanted).max() < 1e-5
    assert math.dist(place["surface"], DOOR) < 0.02


def summary(seed, cells=(), noise=0):
    look = np.frombuffer(keyframes.thumbnail_of(picture(seed)), np.uint8) + np.random.default_rng(
        noise
    ).integers(-2, 3, 576)
    voxels = np.array(cells, "<i8").tobytes()
    return SimpleNamespace(thumbnail=look.clip(0, 255).astype(np.uint8).tobytes(), voxels=voxels)


def test_keyframes_cover_the_space():
    starts = [0] * 50 + list(range(0, 31)) + [30] * 50
    frames = [summary(0, range(start, start + 10)) for start in starts]
    assert [starts[index] for index in keyframes.choose(frames, 4)] == [0, 10, 20, 30]
    assert len(set(keyframes.choose(frames, 100))) == 100


@pytest.mark.parametrize("posed", [True, False])
def test_appending_a_frame_changes_one_keyframe_at_most(posed):
    frames = [summary(seed, range(3 * seed, 3 * seed + 20) if posed else ()) for seed in range(90)]
    choices = [set(keyframes.choose(frames[:length], 16)) for length in range(17, 91)]
    assert max(len(after - before) for before, after in pairwise(choices)) == 1
    assert max(b - a for a, b in pairwise([0, *sorted(choices[-1]), 89])) <= 2 * 90 / 16


def test_standing_still_wastes_no_keyframe():
    seeds = [0] * 200 + [1, 2, 3] + [4] * 100 + [5]
    frames = [summary(seed, noise=index) for index, seed in enumerate(seeds)]
    assert [seeds[index] for index in keyframes.choose(frames, 6)] == list(range(6))
    for count in (1, 2, 40):
        assert len(set(keyframes.choose(frames, count))) == count
        assert len(set(keyframes.choose(frames[:1] * 50, count))) == count


def test_a_stretch_with_lost_poses_gets_its_share_of_keyframes():
    frames = [summary(seed, [seed] * (seed < 20)) for seed in range(40)]
    assert sum(index >= 20 for index in keyframes.choose(frames, 8)) == 4


def test_the_library_thins_a_long_folder_but_not_a_list(tiny_encoder, tmp_path):
    for index in range(70):
        picture(index, (64, 8)).save(tmp_path / f"{index}.png")
    assert len(tiny_encoder.read(tmp_path).views) == 32
    assert len(tiny_encoder.read(list(tmp_path.iterdir())).views) == 70
    first, last = tiny_encoder.read(tmp_path, Options(keyframes=2)).keyframes
    assert first == 0 and last > 45


@pytest.mark.parametrize("name", ["color", "frames"])
def test_a_subfolder_does_not_replace_a_folders_own_images(tmp_path, name):
    (tmp_path / name).mkdir()
    picture(0).save(inner := tmp_path / name / "a.png")
    assert [view.picture for view in read_files(tmp_path)] == [inner]
    picture(1).save(own := tmp_path / "b.png")
    with pytest.warns(InputWarning, match=name):
        assert [view.picture for view in read_files(tmp_path)] == [own]


def test_depth_saved_by_numpy_equals_its_png():
    shot, file = views()[0], io.BytesIO()
    np.save(file, np.asarray(depth_image(shot), np.float64)[..., None])
    wanted = depth_of(shot)
    found = Depth.read(file.getvalue(), wanted.camera, shot.image.size)
    np.testing.assert_array_equal(found.metres, wanted.metres)
