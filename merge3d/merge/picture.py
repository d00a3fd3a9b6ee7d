"""A picture of a merge: the frames, with each group in its own colour."""

import math

import numpy as np
from PIL import Image

from merge3d.merge.plan import Plan
from merge3d.scene import Scene, Shape

CELL = 20  # pixels per token


def sheet_columns(frames: int) -> int:
    return frames if frames <= 3 else math.ceil(math.sqrt(frames))


def tile(scene: Scene) -> Shape:
    """The rows and columns of tokens that each frame has room for, from its top left."""
    return max(rows for rows, _ in scene.grids), max(columns for _, columns in scene.grids)


def draw(scene: Scene, plan: Plan) -> Image.Image:
    """Kept tokens are clear and outlined, merged ones tinted, and dropped ones dark.

    The frames are as the model sees them. With every token kept they are left unmarked.
    """
    across, (rows, columns) = sheet_columns(len(scene.views)), tile(scene)
    down = math.ceil(len(scene.views) / across)
    sheet = Image.new("RGB", (across * columns * CELL, down * rows * CELL), "white")
    group = plan.assignment.cpu().numpy()
    kept = np.isin(np.arange(len(group)), plan.kept.cpu().numpy())
    colours = np.random.default_rng(0).uniform(40, 255, (len(plan.kept), 3))
    colour = np.where(group[:, None] < 0, 0, colours[group]).astype(np.float32)
    border = np.pad(np.zeros((CELL - 4, CELL - 4), np.float32), 2, constant_values=1)
    end = 0
    for index, (high, wide) in enumerate(scene.grids):
        view = Image.fromarray(scene.pixels(index).permute(1, 2, 0).numpy())
        seen = 0, 0, wide * scene.cell, high * scene.cell
        pixels = np.array(view.resize((wide * CELL, high * CELL), box=seen), np.float32)
        own = slice(end, end := end + high * wide)
        if not kept.all():
            cells = pixels.reshape(high, CELL, wide, CELL, 3).swapaxes(1, 2)
            alpha = np.where(kept[own, None, None], border, 0.6).reshape(*cells.shape[:-1], 1)
            cells += alpha * (colour[own].reshape(high, wide, 1, 1, 3) - cells)
        corner = index % across * columns * CELL, index // across * rows * CELL
        sheet.paste(Image.fromarray(pixels.astype(np.uint8)), corner)
    return sheet
