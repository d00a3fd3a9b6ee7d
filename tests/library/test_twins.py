"""Files as cameras, browsers and robots write them give the frames of their plain twins."""

import io
from itertools import pairwise

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from merge3d.errors import InputError, InputWarning
from merge3d.media.colour import to_srgb
from merge3d.media.decoder import Decoder
from merge3d.media.files import scene_files
from merge3d.media.limits import Limits
from merge3d.media.video import _sample
from merge3d.meter import ignore
from tests.support import twins
from tests.support.calls import picture
from tests.support.twins import clip, codec_with, still, walk

VIEWS = walk(12)


def small(image):
    return np.array(image.resize((160, round(160 * image.height / image.width))), float)


def frames(content, moving=True, **limits):
    """In the shape that was decoded."""
    decoder = Decoder(Limits(**limits), ignore)
    media = decoder.open(io.BytesIO(content), "frame 1 of 1", moving, None)
    return decoder.decode(media, "frame 1 of 1", lambda seen: small(seen.image), None)


def assert_shows(content, views, tolerance=3, **keywords):
    for frame, view in zip(frames(content, **keywords), views, strict=True):
        assert np.abs(frame - small(view)).mean() <= tolerance


def ball(frame):
    """How far the ball has crossed the lawn, from 0 to 1."""
    columns = np.nonzero((frame[..., 0] > 180) & (frame[..., 1] < 90) & (frame[..., 2] > 150))[1]
    return (2 * columns.mean() + 1 - 30) / 260


@pytest.mark.parametrize("case", [case for case in twins.cases() if case[:3] not in ("url", "fol")])
def test_a_file_equals_its_twin(case):
    plain, odd = map(frames, twins.pair(case))
    assert len(plain) == len(odd) == len({frame.tobytes() for frame in odd})
    for ours, theirs in zip(odd, plain, strict=True):
        assert np.abs(ours - theirs).mean() < 4.5


@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        *(("flv", "flv"), ("mpeg", "mpeg1video"), ("mpegts", "mpeg2video"), ("hevc", "libx265")),
        *(("mpegts", "libx265"), ("ivf", "libvpx"), ("nut", "ffv1"), ("avi", "mpeg4")),
        *(("m4v", "mpeg4"), ("3gp", "mpeg4"), ("mjpeg", "mjpeg"), ("mpjpeg", "mjpeg")),
        *(("yuv4mpegpipe", "rawvideo"), ("h264", "libx264"), ("avi", "libx264")),
    ],
)
def test_any_container_gives_evenly_spread_frames(kind, codec):
    views = walk(40)
    options = {"g": "8", "bf": "2" if "mpeg4" in codec or "x26" in codec else "0", "qmax": "4"}
    values = {"options": options | {"x265-params": "log-level=none"}, "framerate": 25}
    values |= {"pix_fmt": "yuvj420p"} if codec == "mjpeg" else {}
    taken = frames(clip(views, kind, codec, setup=codec_with(**values)), video_frames=4)
    assert [round(39 * ball(frame)) for frame in taken] == [0, 13, 26, 39]


def test_streams_that_are_joined_or_cut_at_both_ends():
    stream = clip(VIEWS, "mpegts", x264="keyint=4:scenecut=0:bframes=0")
    assert_shows(stream + stream, VIEWS + VIEWS)
    raw = clip(VIEWS, "h264", x264="keyint=4:scenecut=0:bframes=0", keep=slice(2, None))
    assert_shows(raw, VIEWS[4:])
    assert len(frames(raw[:-40])) in (7, 8)


@pytest.mark.parametrize(
    ("kind", "codec"), [("avi", "mpeg4"), ("asf", "wmv2"), ("matroska", "libx264"), ("flv", "flv")]
)
def test_a_clip_that_lost_its_end_is_refused(kind, codec):
    whole = clip(walk(40), kind, codec)
    with pytest.raises(InputError, match="truncated"):
        frames(whole[: len(whole) * 3 // 4])


def test_a_lost_index_is_no_loss_but_lost_pictures_are():
    avi = clip(VIEWS, "avi", "mpeg4")
    assert_shows(avi[: avi.rindex(b"idx1")], VIEWS)
    mp4 = bytearray(clip(VIEWS))
    mp4[3000:4000] = bytes(1000)
    with pytest.raises(InputError, match="damaged"):
        frames(mp4)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_every_display_matrix(degrees, flip):
    """FFmpeg rotates, and then flips."""
    stored = [view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else view for view in VIEWS]
    stored = [view.rotate(-degrees, expand=True) for view in stored[:2]]
    content = clip(stored, setup=lambda s: s.set_display_rotation(degrees, hflip=flip))
    assert_shows(content, VIEWS[:2])


def test_full_range_and_bt709_video():
    frame = av.VideoFrame.from_image(VIEWS[0])
    frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="JPEG")
    content = clip([frame], "webm", "libvpx-vp9", setup=codec_with(colorspace=1, color_range=2))
    assert_shows(content, VIEWS[:1])


def pq(nits):
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def test_pq_is_tone_mapped_and_keeps_its_highlights():
    signal = pq(twins.linear(VIEWS[0]) @ twins.TO_BT2020.T * 203)
    image = Image.fromarray((signal * 255).round().astype(np.uint8))
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9}
    assert_shows(still(image, "HEIF", quality=95, **tags), VIEWS[:1], 5)
    lamps = Image.fromarray((pq(np.array([[100, 203, 300, 1000]])) * 255).round().astype(np.uint8))
    shown = np.asarray(to_srgb(lamps, None, (9, 16)))[0, :, 0].tolist()
    assert shown[0] == pytest.approx(186, abs=2) and all(a < b for a, b in pairwise(shown))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_profile_in_any_format(kind):
    wide = Image.open(io.BytesIO(twins.display_p3(VIEWS[0])))
    content = still(
        wide.convert("RGBA"),
        kind,
        icc_profile=wide.info["icc_profile"],
        **({} if kind == "TIFF" else {"quality": 95}),
    )
    assert_shows(content, VIEWS[:1], 4)


def test_a_profile_that_is_damaged_or_plain_changes_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, srgb[:200]):
        assert_shows(still(VIEWS[0], icc_profile=profile), VIEWS[:1], 0)
    damaged = still(VIEWS[0], icc_profile=srgb).replace(b"ICC Profile", b"ICC Profilx")
    assert_shows(damaged, VIEWS[:1], 0)  # its checksum is wrong


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-40, 85), (0, 65535), (0, 0.004)])
def test_floats_in_any_range(low, high):
    grey = VIEWS[0].convert("L")
    values = (low + np.asarray(grey) / 255 * (high - low)).astype(np.float32)
    values[0, :2] = np.nan, np.inf
    assert_shows(still(Image.fromarray(values), "TIFF"), [grey.convert("RGB")], 0.1)


def test_dark_full_range_grey_is_not_brightened():
    dark = np.asarray(picture().convert("L")) // 16
    deep = Image.fromarray(dark.astype(np.uint16) * 257)
    assert_shows(still(deep), [Image.fromarray(dark).convert("RGB")], 0)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_moves_only_as_a_video(kind):
    content = still(VIEWS[0], kind, save_all=True, append_images=VIEWS[1:], duration=50)
    assert_shows(content, [VIEWS[i] for i in (0, 3, 7, 11)], video_frames=4)
    assert_shows(content, VIEWS[:1], moving=False)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    jpeg = still(VIEWS[0], "JPEG", quality=95, **options)
    assert_shows(jpeg[:-2], VIEWS[:1])
    assert_shows(jpeg[:-1], VIEWS[:1])
    for end in {len(jpeg) - 300, jpeg.rfind(b"\xff\xd3") % len(jpeg)} - {len(jpeg) - 1}:
        with pytest.raises(InputError, match="truncated"):
            frames(jpeg[:end])


@given(st.lists(st.sampled_from([1, 2, 3, 500, 90_000]), max_size=90), st.integers(1, 40))
def test_pauses_never_cost_a_frame(gaps, count):
    times = np.cumsum([0, *gaps]).tolist()
    taken = _sample(times, count)
    assert len(set(taken)) == min(count, len(times))
    assert taken[0] == 0 and (count == 1 or taken[-1] == times[-1])


def test_a_folder_says_what_it_skips(tmp_path):
    for case in ("folder-depth", "folder-hif", "folder-mpo"):
        twins.write(case, tmp_path / case)
    assert len(scene_files(tmp_path / "folder-hif/odd")) == 4
    assert len(scene_files(tmp_path / "folder-mpo/odd")) == 4
    folder = tmp_path / "folder-depth/odd"
    (folder / "4.dng").touch()
    VIEWS[0].save(folder / "3.depth.jpg")
    with pytest.warns(InputWarning) as told:
        assert [path.name for path in scene_files(folder)] == [f"{i}.color.jpg" for i in range(4)]
    assert "4.dng" in str(told[0].message) and "masks: 0.depth.png" in str(told[1].message)
    for path in folder.glob("*.[jd][pn]g"):
        path.unlink()
    assert len(scene_files(folder)) == 4  # thermal frames
