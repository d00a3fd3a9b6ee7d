"""The reader that every route and the library use: the pixels that reach the encoders."""

import io
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
from blake3 import blake3
from PIL import Image
from transformers import AutoConfig

from merge3d.backbones import CPU_MODEL, family_of
from merge3d.capture.loader import Loader
from merge3d.capture.reader import Reader
from merge3d.capture.sent import SentFile
from merge3d.errors import InputError
from merge3d.media.files import evenly_spaced, scene_files
from merge3d.media.limits import Limits
from merge3d.options import Options
from tests.support import media_files
from tests.support.calls import Tally, picture
from tests.support.samples import encode


@pytest.fixture(scope="module", params=["vgllm", "smolvlm"])
def layout(request, tiny_path):
    config = AutoConfig.from_pretrained(tiny_path if request.param == "vgllm" else CPU_MODEL)
    return family_of(config).layout(config)


def load(reader, files, cancelled=None):
    media = [[SentFile(io.BytesIO(file))] for file in files]
    return Loader(reader).load(media, Options(), listed=True, cancelled=cancelled).scene


def read(layout, *files, **limits):
    """Each file's frames, which the reader's cache holds afterwards."""
    load(reader := Reader(layout, Limits(**limits), 2**30), files)
    return [frame for file in files for frame in reader.cache.get((blake3(file).digest(), False))]


def difference(frame, layout, twin):
    return (frame.pixels.float() - layout.prepare(twin).pixels).abs().mean()


@pytest.mark.parametrize("name", media_files.images())
def test_an_image_equals_its_plain_twin(layout, name):
    file, twin, tolerance = media_files.images()[name]
    (frame,) = read(layout, file)
    assert difference(frame, layout, twin) <= tolerance


@pytest.mark.parametrize("name", media_files.videos())
def test_a_video_gives_upright_frames_from_the_whole_clip(layout, name):
    file, twins = media_files.videos()[name]
    for frame, twin in zip(read(layout, file, video_frames=4), twins, strict=True):
        assert difference(frame, layout, twin) < 4


def test_a_video_gives_32_frames_by_default(layout):
    assert len(read(layout, media_files.videos()["h264"][0])) == 32


@pytest.mark.parametrize("name", media_files.broken())
def test_a_broken_file_is_named(layout, name):
    file, reason = media_files.broken()[name]
    with pytest.raises(InputError, match=f"frame 2 of 2.*{reason}"):
        read(layout, encode(picture()), file)


@pytest.mark.parametrize("size", [(480, 640), (1, 1), (1000, 10), (10, 1000), (1, 30000)])
def test_no_part_of_a_view_is_cut_off(layout, size):
    image = Image.new("RGB", size, "blue")
    image.paste("red", (0, 0, size[0], max(1, size[1] // 10)))
    frames = read(layout, encode(image), encode(Image.new("RGB", (640, 360), "black")))
    red, green, blue = layout.scene(frames).pixels(0).int()
    assert ((red > 200) & (green < 50)).any()
    assert size == (1, 1) or ((blue > 200) & (green < 50)).any()
    assert layout.scene(frames[:1]).tokens > 0


def test_a_48_megapixel_photo_equals_its_full_decoding(layout):
    photo = picture(size=(8064, 6048))
    (frame,) = read(layout, encode(photo, "JPEG", quality=90))
    assert difference(frame, layout, photo) < 2


def test_limits_are_checked_before_any_decoding(layout):
    tally = Tally()
    reader = Reader(layout, Limits(), 0, tally)
    large = media_files.flat_png(8000, 9000)
    with pytest.raises(InputError, match="3,300,000,000"):
        load(reader, [large] * 64)
    clip = media_files.videos()["h264"][0]
    with pytest.raises(InputError, match=r"65 frames.*limit is 64"):
        load(reader, [clip, clip, large])
    assert "decode" not in tally


def test_a_known_file_is_not_decoded_again(layout):
    reader, file = Reader(layout, Limits(), 2**24, tally := Tally()), encode(picture())
    first, second = load(reader, [file]), load(reader, [file])
    assert torch.equal(first.views[0], second.views[0])
    assert tally["frames_decoded"] == 1


def test_cancelled_work_is_not_done(layout):
    reader, cancelled = Reader(layout, Limits(), 0, tally := Tally()), threading.Event()
    cancelled.set()
    with pytest.raises(CancelledError):
        load(reader, [media_files.videos()["h264"][0]], cancelled)
    assert "frames_decoded" not in tally


@pytest.mark.parametrize(
    "names", [["frame1.png", "frame2.JPG", "Frame3.heic", "frame10.jpg"], ["7.175.png", "7.2.png"]]
)
def test_a_folder_gives_its_images_in_natural_order(tmp_path, names):
    for name in [*reversed(names), ".DS_Store", "._frame2.JPG", "notes.txt"]:
        (tmp_path / name).touch()
    assert [path.name for path in scene_files(tmp_path)] == names


def test_sampling_uses_the_authors_indices():
    for total in range(33, 3000):
        wanted = np.linspace(0, total - 1, 32).astype(int).tolist()
        assert evenly_spaced(range(total), 32) == wanted
