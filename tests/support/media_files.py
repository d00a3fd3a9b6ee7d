"""Files as users bring them. Each good one comes with its plain 8-bit RGB twin."""

import io
import struct
import zlib
from functools import cache
from tempfile import NamedTemporaryFile

import av
import numpy as np
from PIL import Image

from tests.support.calls import picture
from tests.support.samples import encode, video

T = Image.Transpose
# What a camera did to an upright view before it wrote each EXIF orientation.
STORED = {
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}
LOSSLESS, LOSSY = 0, 3  # the mean difference allowed, in grey levels


def oriented(image, orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = image.transpose(STORED[orientation]) if orientation in STORED else image
    options = {} if format in ("PNG", "TIFF") else {"quality": 95}
    return encode(stored, format, exif=exif.tobytes(), **options)


@cache
def images():
    """Name to (file, twin, tolerance)."""
    rgb = picture()
    grey = rgb.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    rgba, on_white = rgb.convert("RGBA"), rgb.copy()
    rgba.paste((9, 9, 9, 0), (0, 0, 100, 100))
    on_white.paste("white", (0, 0, 100, 100))
    palette = rgb.quantize(255)
    palette_twin = palette.convert("RGB")
    palette.paste(255, (0, 0, 100, 100))
    palette.putpalette([*palette.getpalette()[:765], 0, 0, 0])
    palette_twin.paste("white", (0, 0, 100, 100))
    return {f"exif-{n}": (oriented(rgb, n), rgb, LOSSY) for n in range(1, 9)} | {
        "png-exif": (oriented(rgb, 6, "PNG"), rgb, LOSSLESS),
        "tiff-exif": (oriented(rgb, 6, "TIFF"), rgb, LOSSLESS),
        "heic-exif": (oriented(rgb, 6, "HEIF"), rgb, LOSSY),
        "grey": (encode(grey), grey.convert("RGB"), LOSSLESS),
        "grey-16": (encode(deep), grey.convert("RGB"), LOSSLESS),
        "grey-16-tiff": (encode(deep, "TIFF"), grey.convert("RGB"), LOSSLESS),
        "grey-16-pgm": (encode(deep, "PPM"), grey.convert("RGB"), LOSSLESS),
        "cmyk": (encode(rgb.convert("CMYK"), "JPEG", quality=95), rgb, LOSSY),
        "progressive": (encode(rgb, "JPEG", progressive=True, quality=95), rgb, LOSSY),
        "mpo": (encode(rgb, "MPO", save_all=True, append_images=[grey], quality=95), rgb, LOSSY),
        "palette": (encode(palette, transparency=255), palette_twin, LOSSLESS),
        "rgba": (encode(rgba), on_white, LOSSLESS),
        "webp": (encode(rgb, "WEBP", lossless=True), rgb, LOSSLESS),
        "avif": (encode(rgb, "AVIF", quality=90), rgb, LOSSY),
        "heic": (encode(rgb, "HEIF", quality=90), rgb, LOSSY),
        "bmp": (encode(rgb, "BMP"), rgb, LOSSLESS),
        "tiff": (encode(rgb, "TIFF", compression="tiff_lzw"), rgb, LOSSLESS),
    }


def remux(content, shift=0, **options):
    """A copy that starts `shift` frames in, as `ffmpeg -ss ... -c copy` makes it."""
    with NamedTemporaryFile() as file:
        with (
            av.open(io.BytesIO(content)) as source,
            av.open(file.name, "w", format="mp4", container_options=options) as copy,
        ):
            stream = copy.add_stream_from_template(source.streams.video[0])
            for packet in source.demux():
                if packet.dts is not None:
                    offset = int(shift / 25 / packet.time_base)
                    packet.pts, packet.dts = packet.pts - offset, packet.dts - offset
                    packet.stream = stream
                    copy.mux(packet)
        return file.read()


@cache
def videos():
    """Name to (file, the frames that must come out when four are taken)."""
    views = [picture(seed, (160, 96)) for seed in range(40)]
    four = [views[i] for i in (0, 13, 26, 39)]
    sideways = [view.transpose(T.ROTATE_90) for view in views]
    uneven = [*range(37), 100, 200, 300]
    sharp = {"crf": "8"}
    return {
        "h264": (video(views, **sharp), four),
        "rotated": (video(sideways, rotation=-90, **sharp), four),
        "hevc-mov": (
            video(views, "mov", "libx265", **sharp, **{"x265-params": "log-level=0"}),
            four,
        ),
        "webm": (video(views, "webm", "libvpx-vp9", lossless="1"), four),
        "avi": (video(views, "avi", "mjpeg", qmax="2"), four),
        "variable-rate": (video(views, times=uneven, bf="0", **sharp), [views[0], *views[37:]]),
        "trimmed": (remux(video(views, **sharp), 9), [views[i] for i in (9, 19, 29, 39)]),
        "one-frame": (video(views[:1], **sharp), views[:1]),
    }


def flat_png(width, height):
    """A black 1-bit PNG: a few kilobytes at any size."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    rows = zlib.compress(bytes((1 + (width + 7) // 8) * height))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@cache
def broken():
    """Name to (file, a word of the reason)."""
    clip, webm = videos()["h264"][0], videos()["webm"][0]
    streamable = remux(clip, movflags="faststart")
    jpeg, png = encode(picture(), "JPEG"), encode(picture())
    return {
        "empty": (b"", "empty"),
        "jpeg": (jpeg[: len(jpeg) // 2], "truncated"),
        "png": (png[: len(png) // 2], "truncated"),
        "mp4": (clip[: len(clip) // 2], "not a whole"),
        "faststart-mp4": (streamable[: len(streamable) // 2], "truncated"),
        "webm": (webm[: len(webm) // 2], "truncated"),
        "pdf": (encode(picture(), "PDF"), "not a whole"),
        "playlist": (b"ffconcat version 1.0\nfile 'clip.mp4'\n", "not a whole"),
        "huge": (flat_png(13000, 13000), "80,000,000"),
    }
