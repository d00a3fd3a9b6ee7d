"""What an image says about itself. This needs only Pillow, so the client uses it too."""

from contextlib import suppress

from PIL import ExifTags, Image

# Pillow knows many more, and some of those start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "TIFF", "GIF", "PPM")


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey in 16 or 32 bits, as depth and thermal cameras write."""
    return image.mode.startswith(("I", "F"))


def orientation(image: Image.Image) -> int:
    """EXIF's number, 1 for upright. Metadata that is damaged says nothing."""
    with suppress(Exception):
        return range(1, 9).index(int(image.getexif()[ExifTags.Base.Orientation])) + 1
    return 1
