"""The points of the thing in a 2D box, without the floor, the walls and what lies behind it.

A box has no mask. But a floor, a table top or a wall goes on outside of it, and the thing does not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from merge3d.capture.depth import Depth

SAMPLES, RING = 36, 5  # along each side of the box, and beyond each end of it
LEAST_RING = 0.03  # of the view's side
PLANES = 4  # the most that are taken out
PLANE_SHARE = 0.12  # of the ring, what a plane must hold
FLAT_SHARE, UNCOVERED = 0.5, 0.25  # of the box: what a flat thing fills, and what others leave
HIGHEST = 1.0  # metres over a floor, from which on a thing may hang
ISLAND_CELLS = 12  # along a thing. A gap of two of them parts it from another
LEAST_POINTS = 12
_PAIRS = np.random.default_rng(0).random(
    (2, 48)
)  # places in the ring, through which walls are tried


class Surface(NamedTuple):
    points: np.ndarray  # [n, 3] in level axes, whose z is up
    base: float | None  # the height of what it stands on, if that was seen
    is_flat: bool


def level_axes(up: list[float] | None) -> np.ndarray:
    """Three rows, of which the last is up. `points @ axes.T` are in these axes."""
    z = np.array(up or [0, 0, 1], float)
    start = np.eye(3)[int(abs(z[0]) > 0.8)]
    y = np.cross(z, start) / np.linalg.norm(np.cross(z, start))
    return np.stack([np.cross(y, z), y, z])


def surface_in(
    depth: Depth,
    box: np.ndarray,
    axes: np.ndarray,
    others: Sequence[np.ndarray] = (),
    is_flat: bool | None = None,
) -> Surface | None:
    """`box` is [u1, v1, u2, v2] in the camera's pixels. None if too little of it has depth.

    The boxes of `others` hold smaller things, which stand on this one or in front of it. A thing
    that `is_flat` lies in its wall or floor, as a poster or a rug does. By default the box decides.
    """
    (u, across), (v, down) = (_samples(box[i], box[i + 2], depth.size[i]) for i in (0, 1))
    u, v = np.meshgrid(u, v)
    z = depth.at(u, v)
    points = depth.world(u, v, z) @ axes.T
    in_view = (u > -0.5) & (v > -0.5) & (u < depth.size[0]) & (v < depth.size[1])
    known = in_view & np.isfinite(points[..., 0])
    across, down = np.meshgrid(across, down)
    in_box = (np.abs(across) < 1) & (np.abs(down) < 1)
    own = in_box.copy()
    for left, top, right, bottom in others:
        own &= (u < left) | (u > right) | (v < top) | (v > bottom)
    own = own if own.sum() > UNCOVERED * in_box.sum() else in_box
    inside = known & own
    if inside.sum() < LEAST_POINTS:
        return None
    ring, points, z = points[known & ~in_box], points[inside], z[inside]
    places = np.stack([across[inside], down[inside]], axis=1)
    weights = np.exp(-2 * (places**2).sum(axis=1))  # the thing is most likely in the middle

    distance = _weighted_median(z, weights)
    spans = (box[2:] - box[:2]) / np.abs([depth.camera.fx, depth.camera.fy]) * distance
    tolerance = np.clip(0.12 * spans.min(), 0.008, 0.02 + 0.008 * distance)
    planes = _planes(ring, tolerance)
    offsets = np.abs(points @ planes[:, :3].T - planes[:, 3]) / tolerance
    on_planes = offsets < 1
    free = ~on_planes.any(axis=1)
    if is_flat is None:
        is_flat = not _stands_out(offsets.min(axis=1, initial=np.inf), weights, places)
    chosen = on_planes[:, (weights @ on_planes).argmax()] if is_flat and len(planes) else free
    if chosen.sum() < (FLAT_SHARE * own.sum() if is_flat else LEAST_POINTS):
        return None
    main = chosen & _main_layer(z, weights * chosen, float(np.hypot(*spans)))
    main[main] = _main_island(points[main, :2], weights[main])
    return Surface(points[main], _base(points[main], points, planes, on_planes), is_flat)


def _samples(low: float, high: float, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Pixels, and their places in the box from -1 to 1."""
    half = max(high - low, 1) / 2
    inner = (np.arange(SAMPLES) + 0.5) / SAMPLES * 2 - 1
    outer = 1.02 + np.arange(1, RING + 1) / RING * max(0.25, LEAST_RING * side / half)
    places = np.concatenate([-outer[::-1], inner, outer])
    return (low + high) / 2 + places * half, places


def _planes(ring: np.ndarray, tolerance: float) -> np.ndarray:
    """[n, 4]: the normals and offsets of the level and upright planes that pass through it."""
    found: list[list[float]] = []
    least = max(LEAST_POINTS, PLANE_SHARE * len(ring))
    while len(found) < PLANES and len(ring) >= least:
        first, second = ring[(_PAIRS * len(ring)).astype(int)]
        walls = np.cross(second - first, [0, 0, 1])
        walls /= np.maximum(np.linalg.norm(walls, axis=1, keepdims=True), 1e-12)
        normals = np.vstack([np.tile([0, 0, 1], (len(first), 1)), walls])
        offsets = (normals * np.vstack([first, first])).sum(axis=1)
        heights = ring @ normals.T
        near = (np.abs(heights - offsets) < tolerance) & normals.any(axis=1)
        best = near.sum(axis=0).argmax()
        if near[:, best].sum() < least:
            break
        found.append([*normals[best], heights[near[:, best], best].mean()])
        ring = ring[~near[:, best]]
    return np.reshape(found, (-1, 4))


def _stands_out(offsets: np.ndarray, weights: np.ndarray, places: np.ndarray) -> bool:
    """Whether what lies on no plane fills the box, or reaches across it as a thin lamp does."""
    clear = offsets > 3
    is_across = clear.sum() >= LEAST_POINTS and (np.ptp(places[clear], axis=0) > 1.2).all()
    return bool(is_across or weights[offsets >= 1].sum() > 0.3 * weights.sum())


def _main_layer(z: np.ndarray, weights: np.ndarray, span: float) -> np.ndarray:
    """The unbroken range of depths that holds the most of the box's middle."""
    step = max(0.04, 0.06 * span, 0.012 * _weighted_median(z, weights))
    bins = ((z - z.min()) / step).astype(int).clip(max=999)
    mass = np.bincount(bins, weights)
    filled = mass > 0.01 * mass.sum()
    layers = np.cumsum(filled & ~np.concatenate([[False], filled[:-1]])) * filled
    main = np.bincount(layers, mass * filled).argmax()
    return layers[bins] == main


def _main_island(ground: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Seen from above, the unbroken piece that holds the most: a sofa, not the table before it."""
    side = max(float(np.ptp(ground, axis=0).max()) / ISLAND_CELLS, 0.1)
    cells, own = np.unique((ground - ground.min(axis=0)) // side @ [1, 1j], return_inverse=True)
    touch = np.abs(cells[:, None] - cells) < 1.5
    islands = np.arange(len(cells))
    while ((spread := np.where(touch, islands, len(cells)).min(axis=1)) < islands).any():
        islands = spread
    return islands[own] == np.bincount(islands[own], weights).argmax()


def _base(
    thing: np.ndarray, points: np.ndarray, planes: np.ndarray, on_planes: np.ndarray
) -> float | None:
    """The level plane below it. Legs may be thin or hidden, but only a wall holds a thing up."""
    bottom = np.sort(thing[:, 2])[len(thing) // 10]
    is_level = planes[:, 2] == 1
    walls = planes[~is_level]
    may_hang = (np.abs(thing @ walls[:, :3].T - walls[:, 3]) < 0.15).any()
    low, high = thing[:, :2].min(axis=0) - 0.1, thing[:, :2].max(axis=0) + 0.1
    beneath = ((points[:, :2] > low) & (points[:, :2] < high)).all(axis=1)
    is_at_its_feet = on_planes[beneath].sum(axis=0) >= 4
    is_near = bottom - planes[:, 3] < min(HIGHEST, 1.5 * np.ptp(thing, axis=0).max())
    holds_it = is_level & (planes[:, 3] < bottom) & (is_at_its_feet | (is_near & ~may_hang))
    return float(planes[holds_it, 3].max()) if holds_it.any() else None


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = values.argsort()
    sums = weights[order].cumsum()
    return float(values[order[sums.searchsorted(sums[-1] / 2)]])
