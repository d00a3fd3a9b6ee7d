"""Any image's samples to the 8-bit sRGB that a viewer shows."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

from merge3d.media.headers import is_deep

Tags = tuple[int, int]
"""Primaries and transfer curve, as ITU-T H.273 numbers them."""

PQ, HLG = 16, 18
WHITE_NITS = 203  # where HDR puts a sheet of paper (ITU-R BT.2408)
KNEE = 0.8  # light up to this share of white is kept; all that is brighter shares the rest
_D65, _SRGB = (0.3127, 0.329), ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
_P3 = (0.68, 0.32), (0.265, 0.69), (0.15, 0.06)
_WIDE = {9: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)), 11: _P3, 12: _P3}
_LATTICE = 65


def to_srgb(image: Image.Image, profile: bytes | None, tags: Tags | None) -> Image.Image:
    """An ICC profile outranks the tags. Transparency goes on white, as VG-LLM's authors have it."""
    if is_deep(image):
        image = _visible(np.array(image, np.float32), whole=image.mode != "F")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("L", "LA") else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if profile and (transform := _transform(profile, mode)):
        image = transform.apply(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if tags and not profile and (tags[0] in _WIDE or tags[1] in (PQ, HLG)):
        image = image.filter(_table(*tags))
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _visible(values: np.ndarray, whole: bool) -> Image.Image:
    """Scaled by the bit depth that the values use, or stretched if they fill little of it."""
    sample = values[:: 1 + len(values) // 512, :: 1 + values.shape[1] // 512]
    if not (sample := sample[np.isfinite(sample)]).size:
        raise ValueError("none of its pixels is a number")
    low, high = np.quantile(sample, [0.001, 0.999]).tolist()  # dead and hot pixels do not count
    tops = [2**bits - 1 for bits in (1, 8, 10, 12, 14, 16)][whole:]
    top = next((top for top in tops if high <= top), high)
    if whole and top < 2**16 and not (sample % 257).any():  # 8 bits, widened
        low, high = 0, 2**16 - 1
    elif high == low or (low >= 0 and high - low >= top / 4):
        low, high = 0, top
    values -= low
    values *= 255 / (high - low)
    values += 0.5
    np.nan_to_num(values, copy=False).clip(0, 255, out=values)
    return Image.fromarray(values.astype(np.uint8))


@lru_cache(8)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged, is for another mode, or only restates sRGB."""
    srgb = ImageCms.createProfile("sRGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(1024))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


@lru_cache(8)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """FFmpeg's scaler would take seconds over this, and then clip highlights or dim the rest."""
    steps = np.linspace(0, 1, _LATTICE, dtype=np.float32)
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], axis=-1)
    matrix = np.linalg.solve(_to_xyz(_SRGB), _to_xyz(_WIDE.get(primaries, _SRGB)))
    light = (_light(signal, transfer) @ matrix.T).clip(0)
    if transfer in (PQ, HLG):
        excess = (light - KNEE).clip(0)
        light += (1 - KNEE) * excess / (excess + 1 - KNEE) - excess
    shown = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_LATTICE, shown.clip(0, 1).astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Linear light, with white at 1. The HDR curves are ITU-R BT.2100's, HLG's at 1,000 nits."""
    if transfer == PQ:
        root = signal ** (32 / 2523)
        share = ((root - 107 / 128).clip(0) / ((2413 - 2392 * root) / 128)) ** (8192 / 1305)
        return share * 10_000 / WHITE_NITS
    if transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        return scene * (scene @ [[0.2627], [0.678], [0.0593]]) ** 0.2 * 1000 / WHITE_NITS
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    x, y = np.array([*primaries, _D65]).T
    colours = np.stack([x, y, 1 - x - y]) / y
    return colours[:, :3] * np.linalg.solve(colours[:, :3], colours[:, 3])
