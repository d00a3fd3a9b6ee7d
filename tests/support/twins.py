"""Unusual inputs, each beside a plain twin that must give nearly the same frames.

A .url file holds a data URL, and a name without a suffix is a folder of frames.
"""

import base64
import io
import struct
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageDraw

pillow_heif.register_heif_opener()

WIDTH, HEIGHT, RATE = 320, 240, 10
# Linear sRGB to other primaries.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0.0], [0.0332, 0.9668, 0.0], [0.0171, 0.0724, 0.9105]])
P3_TO_XYZ_D50 = [(0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]


def scene(progress=0.0):
    """A house, a tree and the sun. A ball crosses the lawn as `progress` goes from 0 to 1."""
    sky = np.linspace((20, 90, 230), (190, 230, 255), HEIGHT).astype(np.uint8)
    image = Image.fromarray(sky[:, None].repeat(WIDTH, 1))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 160, WIDTH, HEIGHT), (30, 170, 50))
    draw.rectangle((25, 90, 125, 180), (220, 40, 30))
    draw.polygon([(15, 90), (60, 40), (135, 90)], "black")
    draw.rectangle((40, 110, 70, 140), "white")
    draw.rectangle((218, 125, 230, 175), (110, 60, 20))
    draw.ellipse((195, 80, 253, 135), (0, 100, 40))
    draw.ellipse((260, 10, 310, 60), (255, 220, 0))
    left = 5 + 260 * progress
    draw.ellipse((left, 185, left + 50, 235), (230, 30, 200))
    return image


def walk(count):
    return [scene(i / (count - 1)) for i in range(count)]


def still(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def clip(frames, kind="mp4", codec="libx264", *, x264="", times=None, keep=None, setup=None):
    """Encode. `setup` adjusts the stream first, and `keep` is the slice of packets to write."""
    frames = [av.VideoFrame.from_image(f) if isinstance(f, Image.Image) else f for f in frames]
    file = io.BytesIO()
    with av.open(file, "w", kind) as container:
        options = {"x264-params": x264} if x264 else {}
        stream = container.add_stream(codec, RATE, options)
        context = stream.codec_context
        context.width, context.height = frames[0].width, frames[0].height
        context.pix_fmt = "yuv420p"
        if codec != "libx264":
            context.bit_rate = 1_000_000
        if setup:
            setup(stream)
        container.start_encoding()
        packets = []
        for time, frame in zip(times or range(len(frames)), frames, strict=True):
            frame.pts, frame.time_base = time, Fraction(1, RATE)
            packets += stream.encode(frame)
        container.mux((packets + stream.encode())[keep or slice(None)])
    return file.getvalue()


def codec_with(**values):
    def setup(stream):
        for name, value in values.items():
            setattr(stream.codec_context, name, value)

    return setup


def url(mime, *files):
    return f"data:{mime};base64," + ",".join(base64.b64encode(file).decode() for file in files)


def linear(image):
    values = np.asarray(image) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def hlg_clip(frames):
    """SDR inside 10-bit HLG as ITU-R BT.2408 maps it: white at 203 of 1,000 nits."""

    def encode(image):
        weights = np.array([0.2627, 0.678, 0.0593])
        shown = linear(image) @ TO_BT2020.T * 0.203 + 1e-9
        light = shown * (shown @ weights)[..., None] ** (1 / 1.2 - 1)
        high = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(light <= 1 / 12, np.sqrt(3 * light), high)
        luma = signal @ weights
        blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
        planes = [64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red]
        frame = av.VideoFrame(WIDTH, HEIGHT, "yuv420p10le")
        for plane, values, step in zip(frame.planes, planes, (1, 2, 2), strict=True):
            means = values.reshape(HEIGHT // step, step, -1, step).mean((1, 3))
            plane.update(means.round().astype("<u2").tobytes())
        return frame

    tags = {"color_primaries": 9, "color_trc": 18, "colorspace": 9}  # BT.2020 with HLG
    setup = codec_with(
        pix_fmt="yuv420p10le",
        options={"x265-params": "log-level=none"},
        **tags,
    )
    return clip([encode(frame) for frame in frames], "mov", "libx265", setup=setup)


def display_p3(image):
    """The same colours as Display P3 numbers, with an sRGB profile given P3's primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), P3_TO_XYZ_D50, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag, 128) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(v * 65536) for v in xyz))
    profile = profile.replace("sRGB".encode("utf-16-be"), "P3  ".encode("utf-16-be"))
    light = linear(image) @ TO_P3.T
    values = np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    wide = Image.fromarray((values * 255).round().astype(np.uint8))
    return still(wide, "JPEG", quality=95, icc_profile=bytes(profile))


def mistyped_exif():
    """Orientation 6, and a resolution that is stored as text instead of as a fraction."""
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)


def cover_first(movie_frames):
    """An MP4 whose metadata box, which holds a cover picture, comes before its track."""

    def box(name, content):
        return struct.pack(">I4s", 8 + len(content), name) + content

    cover = still(Image.new("RGB", (64, 64), "orange"), "JPEG")
    handler = box(b"hdlr", bytes(8) + b"mdirappl" + bytes(9))
    items = box(b"ilst", box(b"covr", box(b"data", struct.pack(">II", 13, 0) + cover)))
    extra = box(b"udta", box(b"meta", bytes(4) + handler + items))
    movie = clip(movie_frames)
    moov = movie.rindex(b"moov") - 4  # the last box, so no sample moves when it grows
    track = movie.index(b"trak", moov) - 4
    return movie[:moov] + box(b"moov", movie[moov + 8 : track] + extra + movie[track:])


def with_duration(webm, seconds):
    start = webm.index(b"\x44\x89\x88") + 3  # Matroska's Duration element, in milliseconds
    return webm[:start] + struct.pack(">d", 1000 * seconds) + webm[start + 8 :]


def live_recording(frames):
    """Matroska with silent PCM sound and no duration, which FFmpeg guesses from the bit rate."""
    file, silence = io.BytesIO(), np.zeros((1, 8000 // RATE), np.int16)
    with av.open(file, "w", "matroska", container_options={"live": "1"}) as container:
        video = container.add_stream("libvpx", RATE, width=WIDTH, height=HEIGHT, bit_rate=1_000_000)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        for i, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)
            sound = av.AudioFrame.from_ndarray(silence, "s16", "mono")
            frame.pts, sound.pts, sound.sample_rate = i, i * silence.size, 8000
            container.mux(video.encode(frame) + audio.encode(sound))
        container.mux(video.encode() + audio.encode())
    return file.getvalue()


def image_cases():
    image = scene()
    png, jpeg = still(image), still(image, "JPEG", quality=95)
    yield "display-p3", {"plain.jpg": jpeg, "odd.jpg": display_p3(image)}

    grey = image.convert("L")
    unit, plain = np.asarray(grey) / 255, {"plain.png": still(grey)}
    for name, low, high in ("10-bit", 0, 1023), ("12-bit", 0, 4095), ("thermal", 29300, 31000):
        values = (low + unit * (high - low)).round().astype(np.uint16)
        yield f"grey-{name}", plain | {"odd.png": still(Image.fromarray(values))}
    floats = Image.fromarray(np.asarray(grey, np.float32))
    yield "float-tiff", plain | {"odd.tif": still(floats, "TIFF", compression="tiff_deflate")}

    sideways = image.transpose(Image.Transpose.ROTATE_90)
    odd = still(sideways, "JPEG", quality=95, exif=mistyped_exif())
    yield "exif-mistyped", {"plain.jpg": jpeg, "odd.jpg": odd}
    yield "exif-damaged", {"plain.png": png, "odd.png": still(image, exif=b"Exif\0\0" + bytes(16))}
    yield "jpeg-no-end-marker", {"plain.jpg": jpeg, "odd.jpg": jpeg[:-2]}
    for name, size in ("108", (12000, 9000)), ("200", (16320, 12240)):
        odd = still(image.resize(size, Image.Resampling.NEAREST), "JPEG", optimize=True)
        yield f"jpeg-{name}-megapixels", {"plain.jpg": jpeg, "odd.jpg": odd}


def folder_cases():
    frames = walk(4)
    jpegs = [still(frame, "JPEG", quality=95) for frame in frames]
    plain = {f"plain/{i}.jpg": file for i, file in enumerate(jpegs)}
    millimetres = np.linspace(4000, 500, HEIGHT).astype(np.uint16)[:, None].repeat(WIDTH, 1)
    depth = still(Image.fromarray(millimetres))
    odd = {f"odd/{i}.color.jpg": file for i, file in enumerate(jpegs)}
    yield "folder-depth", plain | odd | {f"odd/{i}.depth.png": depth for i in range(4)}

    first = {"odd/0.JPG": jpegs[0]}
    hif = {f"odd/{i}.HIF": still(frames[i], "HEIF", quality=80) for i in (1, 2, 3)}
    yield "folder-hif", plain | first | hif
    pair = {"save_all": True, "append_images": [scene(0.5)], "quality": 95}
    mpo = {f"odd/{i}.MPO": still(frames[i], "MPO", **pair) for i in (1, 2, 3)}
    yield "folder-mpo", plain | first | mpo


def video_cases():
    frames = walk(8)
    plain = {"plain.mp4": clip(frames)}
    yield "hdr-hlg", plain | {"odd.mov": hlg_clip(frames)}

    mirrored = [frame.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for frame in frames]
    odd = clip(mirrored, setup=lambda stream: stream.set_display_rotation(0, hflip=True))
    yield "mirrored", plain | {"odd.mp4": odd}

    narrow = [frame.resize((WIDTH // 2, HEIGHT)) for frame in frames]
    odd = clip(narrow, setup=codec_with(sample_aspect_ratio=Fraction(2)))
    yield "non-square-pixels", plain | {"odd.mp4": odd}

    gif = still(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=1000 // RATE)
    yield "animated-gif", plain | {"odd.gif": gif}
    yield "cover-art-first", plain | {"odd.mp4": cover_first(frames)}
    yield "mpeg-ts", plain | {"odd.ts": clip(frames, "mpegts")}
    yield "raw-h264", plain | {"odd.h264": clip(frames, "h264")}
    yield "wmv", plain | {"odd.wmv": clip(frames, "asf", "wmv2")}
    webm = clip(frames, "webm", "libvpx")
    yield "duration-patched", {"plain.webm": webm, "odd.webm": with_duration(webm, 2)}
    yield "avi-b-frames", plain | {"odd.avi": clip(frames, "avi", x264="bframes=2:b-adapt=0")}

    plain = {"plain.mp4": clip(frames[4:])}
    odd = clip(frames, "matroska", x264="keyint=4:scenecut=0:bframes=0", keep=slice(1, None))
    yield "late-keyframe-h264", plain | {"odd.mkv": odd}
    odd = clip(frames, "webm", "libvpx", keep=slice(1, None), setup=codec_with(gop_size=4))
    yield "late-keyframe-vp8", plain | {"odd.webm": odd}

    # Longer than the 32 frames that are sampled, so that the reader skips and seeks.
    frames, refresh = walk(40), "intra-refresh=1:keyint=30:bframes=0"
    plain = {"plain.mp4": clip(frames)}
    yield "intra-refresh", plain | {"odd.mp4": clip(frames, x264=refresh)}
    yield "duration-missing", plain | {"odd.mkv": live_recording(frames)}

    frames = walk(120)
    plain = {"plain.mp4": clip(frames)}
    yield "intra-refresh-long", plain | {"odd.mp4": clip(frames, x264=refresh)}
    paused = [*range(60), *range(6000, 6060)]
    yield "long-pause", plain | {"odd.mp4": clip(frames, times=paused, x264="bframes=0")}


def url_cases():
    frames = walk(4)
    webm = clip(frames, "webm", "libvpx")
    odd = url("video/webm;codecs=vp8,opus", webm)
    yield "url-codecs-comma", {"plain.url": url("video/webm", webm), "odd.url": odd}

    odd = url("video/jpeg", *(still(frame, "JPEG", quality=95) for frame in frames))
    yield "url-frame-list", {"plain.url": url("video/mp4", clip(frames)), "odd.url": odd}

    jpeg = still(scene(), "JPEG")
    padded = url("image/jpeg", jpeg if len(jpeg) % 3 else jpeg + b"\0")
    yield "url-unpadded", {"plain.url": padded, "odd.url": padded.rstrip("=")}


@cache
def cases():
    return dict([*image_cases(), *folder_cases(), *video_cases(), *url_cases()])


def pair(case):
    """The plain file and the odd one."""
    return [content for _, content in sorted(cases()[case].items(), reverse=True)]


def write(case, folder):
    for name, content in cases()[case].items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
