"""A capture against itself, and against gravity."""

import io
import math
from functools import cache

import numpy as np
import pytest
from PIL import Image

from examples.room import look
from merge3d.capture.cameras import Camera
from merge3d.capture.locate import locate_box_3d
from merge3d.capture.sent import SentFile
from merge3d.capture.slips import FLIP, OPTICAL
from merge3d.capture.storing import with_camera
from merge3d.errors import BusyError, InputError, InputWarning
from tests.support import captures
from tests.support.captures import depth_image
from tests.support.measuring import READER, archive_of
from tests.support.samples import encode

SHIFT = np.eye(4) + np.outer([0, 0.3, 0.5, 0], [0, 0, 0, 1])
ROLL = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@cache
def shots():
    places = np.linspace(-2, 2.5, 24)
    return [look((x, 1.5, -1 + x * x / 8), (x / 3 + 0.01, 0.8, 2), 96, 72) for x in places]


def sent(shot, quarters=0, up=None):
    """As a camera that is rolled anticlockwise by so many quarter turns would store it."""
    image, depth = (x.rotate(90 * quarters, expand=True) for x in (shot.image, depth_image(shot)))
    pose = shot.pose @ np.linalg.matrix_power(ROLL, quarters)
    focal, (width, height) = shot.intrinsics["fx"], image.size
    camera = Camera(focal, focal, width / 2 - 0.5, height / 2 - 0.5, pose=pose.tolist(), up=up)
    return SentFile(io.BytesIO(encode(image)), io.BytesIO(encode(depth)), camera)


def stored(files, **more):
    return READER.to_store(files, prepare=False, **more)


@cache
def good():
    return stored([sent(shot) for shot in shots()])


def moved(frames, change):
    poses = [change(np.array(frame.camera.pose)).tolist() for frame in frames]
    pairs = zip(frames, poses, strict=True)
    return [with_camera(frame, frame.camera._replace(pose=pose)) for frame, pose in pairs]


def reason(*writes):
    return archive_of(*writes).verdict().reason


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda pose: pose @ FLIP, "OpenGL"),
        (np.linalg.inv, "world-to-camera"),
        (lambda pose: pose @ OPTICAL.T, "x forward"),
        (lambda pose: np.c_[pose[:, :3], pose[:, 3] * [1000, 1000, 1000, 1]], "unit"),
    ],
)
def test_a_slip_in_the_poses_is_named(change, words):
    assert reason(good()) is None
    assert words in reason(moved(good(), change))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda camera: camera._replace(depth_scale=0.005), "depth_scale by about 0.2"),
        (lambda camera: camera._replace(depth_scale=1), "unit is wrong"),
        (lambda camera: camera._replace(fx=camera.fx / 1.4, fy=camera.fy / 1.4), "about 1.4 times"),
        (lambda camera: camera.resized(2, 2), "another size"),
    ],
)
def test_a_slip_in_the_lens_or_the_unit_is_named(change, words):
    assert words in reason([with_camera(frame, change(frame.camera)) for frame in good()])


def test_views_that_do_not_overlap_or_stand_still_are_no_fault():
    apart = [look((0, 1.5, 0), target, 96, 72) for target in [(3, 1, 2), (-3, 1, 0), (1, 1, -3)]]
    assert reason(stored([sent(shot) for shot in apart])) is None
    assert reason(good()[:1]) is reason(good()[:1] * 9) is None


def test_somebody_who_walks_through_is_no_fault():
    files = []
    for index, shot in enumerate(shots()):
        depth = shot.depth.copy()
        depth[:, 7 * index % 70 :][:, :26] = 1.2
        files.append(sent(shot._replace(depth=depth)))
    assert reason(stored(files)) is None


def test_a_lone_stray_frame_loses_only_its_own_metres():
    archive = archive_of(good()[:12], moved(good()[12:13], lambda pose: SHIFT @ pose), good()[13:])
    assert archive.verdict() == (None, {12})
    assert [index for index, frame in archive.frames().items() if not frame.voxels] == [12]
    with pytest.raises(InputError, match="disagrees with the frames around it"):
        archive.frames()[12].read_depth()


@pytest.mark.parametrize("change", [lambda pose: SHIFT @ pose, lambda pose: pose @ FLIP])
def test_a_scene_is_checked_as_it_grows_and_again_when_it_is_mended(change):
    frames = [*good()[:20], *moved(good()[20:], change)]
    archive = archive_of(*([frame] for frame in frames))
    assert archive.verdict().reason and archive.verdict() == archive_of(frames).verdict()
    earlier_request, first = archive.fresh(), archive.frames([23])[23]
    earlier_request.header()
    archive.rewrite(list(archive.unchecked_frames(range(20)).values()))
    assert archive.verdict() == (None, set()) and archive.header().frames == 20
    with pytest.raises(BusyError, match="changed during"):
        earlier_request.frames([0])
    with pytest.raises(Exception, match="frame 23"):
        first.picture()


def test_a_capture_that_fails_does_not_steer_the_merge(tiny_encoder, tmp_path):
    captures.native(tmp_path, [shot._replace(pose=shot.pose @ FLIP) for shot in shots()[::6]])
    with pytest.warns(InputWarning, match="no metres.*OpenGL"):
        assert tiny_encoder.read(tmp_path).points is None


@pytest.mark.parametrize(("quarters", "up"), [(1, "y"), (2, "y"), (3, "y"), (1, None), (3, None)])
def test_sideways_frames_are_turned_and_still_measure(quarters, up):
    frames = stored([sent(shot, quarters, up) for shot in shots()[::3]])
    later = stored([sent(shots()[-1], quarters)], after=frames[-1].camera)
    archive = archive_of(frames, later)
    assert (archive.verdict().reason, archive.up()) == (None, [0, 1, 0])
    for frame, twin in zip(archive.frames([0, 8]).values(), good()[::23], strict=True):
        seen = READER.decode(frame, lambda seen: seen.image)
        assert seen.tobytes() == Image.open(io.BytesIO(twin.picture())).tobytes()
        assert np.abs(frame.read_depth().cloud() - twin.read_depth().cloud()).max() < 0.002
        box = [0.3, -0.2, 2, 1, 2, 3, 0.1, 0.2, 0.3]
        ours, theirs = (locate_box_3d(each.read_depth(), box) for each in (frame, twin))
        assert ours["bbox_3d"] == pytest.approx(theirs["bbox_3d"], abs=1e-6)


def test_a_camera_that_nods_is_not_turned_and_a_tilted_world_has_its_up():
    nods = [look((0, 1.5, z / 3), (3, 0.2 + z / 2, z / 3), 96, 72) for z in range(5)]
    assert {frame.turn for frame in stored([sent(shot) for shot in nods])} == {1}
    tilt = np.eye(4)
    tilt[1:3, 1:3] = [[math.cos(0.5), -math.sin(0.5)], [math.sin(0.5), math.cos(0.5)]]
    assert archive_of(moved(good()[:3], lambda pose: tilt @ pose)).up() @ tilt[:3, 1] > 0.999
