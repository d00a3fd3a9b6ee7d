"""The usual mistakes in a capture's numbers. Each is undone in turn, to see if the views agree."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from merge3d.capture.overlap import COLUMNS, LEAST_POINTS, ROWS, Fit, Views, fit

Undo = Callable[[Views], Views]
FLIP = np.diag([1.0, -1, -1, 1])
OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])  # in ROS's body
UNITS = 1.25, 1.6, 2, 2.5, 3.28, 4, 5, 6.55, 10, 100, 1000  # and their inverses
FOCAL_LENGTHS = 1.12, 1.2, 1.3, 1.4, 1.55, 1.75, 2, 2.5
NEGLIGIBLE = 0.004  # metres of mean gap, which a slip must explain at the least
GOOD = 0.03  # the mean gap of a good capture. A rough one has twice that
BETTER = 0.5  # what is left of the gap, at the most, once the slip that caused it is undone
STEP = 1.15  # a small change of the unit or the focal length
MANY = 300  # agreeing points, which chance does not give
UNKNOWN = "the poses, the intrinsics or the depth are not those of this camera"
LEAST_TRAVEL = 0.05  # metres. Cameras that move less say nothing about the unit


def find_slip(views: Views, pairs: np.ndarray, failed: bool, is_whole: bool) -> str | None:
    """What to correct, if that makes the pairs agree much better.

    More evidence is needed if the capture has not `failed` already, and if the pairs were picked
    for being the worst.
    """
    stated = fit(views, pairs)
    if not failed and _is_near_its_best(views, pairs, stated):
        return None
    tried = [(fit(undo(views), pairs), advice) for undo, advice in _slips(views, pairs)]
    # Views can be made to agree by moving them apart, so the overlap must not shrink.
    most = max(stated.agreeing, *(found.agreeing for found, _ in tried))
    candidates = [each for each in tried if each[0].agreeing >= max(most / 2, 2 * LEAST_POINTS)]
    if not candidates:
        return None
    best, advice = min(candidates)
    if stated.gap == np.inf:  # as they stand the views do not overlap, which is no fault
        is_clear = best.gap < GOOD and best.agreeing >= MANY
    else:
        left = BETTER if failed or (is_whole and best.agreeing >= MANY) else BETTER / 2
        is_clear = best.gap < min(left * stated.gap, stated.gap - NEGLIGIBLE, 3 * GOOD)
    if not is_clear:
        return None
    return advice if best.gap < max(GOOD, stated.gap / 2.5) and best.gap < 2 * GOOD else UNKNOWN


def _is_near_its_best(views: Views, pairs: np.ndarray, stated: Fit) -> bool:
    """Good captures end here, after a few small steps have all made them worse."""
    if not NEGLIGIBLE < stated.gap < 2 * GOOD:
        return stated.gap <= NEGLIGIBLE
    steps = [
        *(_in_unit(factor, views) for factor in (STEP, 1 / STEP)),
        *(_with_focal_length(factor, views) for factor in (STEP, 1 / STEP)),
    ]
    return all(fit(step, pairs).gap > stated.gap for step in steps)


def _slips(views: Views, pairs: np.ndarray) -> Iterator[tuple[Undo, str]]:
    inverted = "the poses are world-to-camera: invert them"
    flipped = "the cameras' axes are flipped, as OpenGL's are: negate each pose's columns 2 and 3"
    yield partial(_moved, False, FLIP), flipped
    yield partial(_moved, True, np.eye(4)), inverted
    yield partial(_moved, True, FLIP), f"{inverted}. Then {flipped}"
    body = "the poses have a robot's axes, with x forward: give those of the camera's optical frame"
    yield partial(_moved, False, OPTICAL), body

    first, second = views.pose[pairs.T, :3, 3]
    travel = np.linalg.norm(first - second, axis=1).max()
    for factor in (*UNITS, *(1 / factor for factor in UNITS)):
        if travel / factor > LEAST_TRAVEL:
            advice = f"multiply depth_scale by about {factor:.3g}, or divide the positions by it"
            yield partial(_in_unit, factor), f"depth and poses differ in their unit: {advice}"

    for factor in (*FOCAL_LENGTHS, *(1 / factor for factor in FOCAL_LENGTHS)):
        advice = f"the focal length is about {factor:.2g} times the one that was used"
        yield partial(_with_focal_length, factor), f"the intrinsics are wrong: {advice}"
    yield _centred, "the intrinsics are for frames of another size: scale them to these frames"


def _moved(invert: bool, axes: np.ndarray, views: Views) -> Views:
    return views._replace(pose=(np.linalg.inv(views.pose) if invert else views.pose) @ axes)


def _in_unit(factor: float, views: Views) -> Views:
    """The positions are divided in the depth's place, so that gaps keep their scale."""
    pose = views.pose.copy()
    pose[:, :3, 3] /= factor
    return views._replace(pose=pose)


def _with_focal_length(factor: float, views: Views) -> Views:
    return views._replace(lens=views.lens * np.array([factor, factor, 1, 1], np.float32))


def _centred(views: Views) -> Views:
    """Scaled so that the axis meets the middle of the frame, as it nearly does in real cameras."""
    middle = np.array([COLUMNS, ROWS], np.float32) / 2
    scale = middle / np.maximum(views.lens[:, 2:] + 0.5, 1)
    centre = np.broadcast_to(middle - 0.5, scale.shape)
    return views._replace(lens=np.hstack([views.lens[:, :2] * scale, centre]))
