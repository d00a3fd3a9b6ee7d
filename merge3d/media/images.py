"""An image file to upright 8-bit sRGB."""

import io
import math
import re
from collections.abc import Callable
from typing import IO, NamedTuple, TypeVar

from PIL import Image, JpegImagePlugin
from pillow_heif import register_heif_opener

from merge3d.media.colour import Tags, to_srgb
from merge3d.media.files import evenly_spaced
from merge3d.media.headers import FORMATS, is_deep, orientation

register_heif_opener()

T = TypeVar("T")


class Decoded(NamedTuple):
    image: Image.Image
    size: tuple[int, int]  # upright, before any reduction
    time: float | None  # seconds into a clip


Make = Callable[[Decoded], T]
"""Gives what is kept of a frame, so that its full-size pixels can go."""

# A large JPEG is decoded at 1/2, 1/4 or 1/8 size while its long side stays above this: three
# times what an encoder sees.
DRAFT_SIDE = 1536
JPEG_ALLOWANCE = 3  # so it may have this many times the pixels of other files
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")  # in other formats, further images are not later ones
_TURNS = {  # by EXIF orientation. Pillow's `exif_transpose` fails on any other tag that is odd
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_END = b"\xff\xd9"
_FILLER = b"".join(b"\xaa" * 64 + bytes([0xFF, 0xD0 + restart]) for restart in range(8))
_NEXT_JPEG = re.compile(rb"\xff\xd9\0*\xff\xd8\xff")
_TAGS = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)


def pillow_limit(most_pixels: int) -> int:
    """Pillow refuses twice its `MAX_IMAGE_PIXELS`, and must let the largest JPEG through."""
    return math.ceil(JPEG_ALLOWANCE * most_pixels / 2)


class Picture:
    """An image or animation that has been measured. It holds no decoder, and so no pixels."""

    def __init__(self, file: IO[bytes], count: int, turn: int = 1) -> None:
        """`turn` holds unless the file has an EXIF orientation, which decoding finds."""
        self._file, image = file, _open(file)
        self._size, self.turn = image.size, turn
        self.pixels = image.width * image.height  # what one frame costs to decode
        if image.format == "JPEG":
            self.pixels //= 2 if "progressive" in image.info else JPEG_ALLOWANCE
        self._bare = image.format == "JPEG" and not {"exif", "mp", "xmp"} & {*image.info}
        length = getattr(image, "n_frames", 1) if count > 1 and image.format in _ANIMATED else 1
        self._wanted = evenly_spaced(range(length), count)

    def __len__(self) -> int:
        return len(self._wanted)

    def is_stream(self) -> bool:
        """Whether it is Motion JPEG: another image follows, and it has no photo's metadata."""
        self._file.seek(0)
        return self._bare and _NEXT_JPEG.search(self._file.read(2**24)) is not None

    def decode(self, make: Make[T], check: Callable[[], None]) -> list[T]:
        image, tags = _open(self._file), None
        if image.format == "HEIF" and (box := image.info.get("nclx_profile")):
            tags = box["color_primaries"], box["transfer_characteristics"]
        elif image.format in ("AVIF", "PNG"):
            tags = _tags(self._file)
        if len(self) == 1:
            return [make(self._upright(_load(image, self._file), tags, None))]
        made, seconds = [], 0.0
        for index in range(self._wanted[-1] + 1):
            check()
            image.seek(index)
            image.load()
            if index in self._wanted:
                made.append(make(self._upright(image.copy(), tags, seconds)))
            seconds += image.info.get("duration", 0) / 1000
        return made

    def _upright(self, image: Image.Image, tags: Tags | None, time: float | None) -> Decoded:
        if (own := orientation(image)) != 1:
            self.turn = own
        profile = image.info.get("icc_profile")
        factor = max(image.size) // DRAFT_SIDE
        if factor > 1 and (profile or tags) and not (is_deep(image) or image.mode in ("1", "P")):
            image = image.reduce(factor)  # colour management is slow
        image = to_srgb(image, profile if isinstance(profile, bytes) else None, tags)
        image = image.transpose(_TURNS[self.turn]) if self.turn in _TURNS else image
        return Decoded(image, self._size[::-1] if self.turn > 4 else self._size, time)


def _open(file: IO[bytes]) -> Image.Image:
    """Read the header only. A JPEG is opened as one, whatever further images it holds."""
    file.seek(0)
    if file.read(3) != b"\xff\xd8\xff":
        return Image.open(file, formats=FORMATS[1:])
    file.seek(0)
    return JpegImagePlugin.JpegImageFile(file)


def _load(image: Image.Image, file: IO[bytes]) -> Image.Image:
    try:
        return _draft(image)
    except OSError:
        if image.format != "JPEG":
            raise
        # If only the end marker is missing, bytes put in its place change no pixel.
        file.seek(0)
        content = file.read().rstrip(b"\xff")
        first, second = (_draft(_open(io.BytesIO(content + end))) for end in (_END, _FILLER + _END))
        if first.tobytes() != second.tobytes():
            raise
        return first


def _draft(image: Image.Image) -> Image.Image:
    scale = DRAFT_SIDE / max(image.size)
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    image.load()
    return image


def _tags(file: IO[bytes]) -> Tags | None:
    """Pillow does not pass on what AVIF and PNG say about HDR and wide colour."""
    file.seek(0)
    if found := _TAGS.search(file.read(4096)):
        primaries, transfer = b"".join(found.groups(b""))
        return primaries, transfer
    return None
