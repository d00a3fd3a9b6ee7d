"""A picture of a merge: the frames, with each group in its own colour."""

import math

import numpy as np
from PIL import Image

from merge3d.backbones.layout import Layout
from merge3d.merge.plan import Plan
from merge3d.scene import Scene

CELL = 20  # pixels per token


def sheet_columns(frames: int) -> int:
    return frames if frames <= 3 else math.ceil(math.sqrt(frames))


def draw(scene: Scene, layout: Layout, plan: Plan) -> Image.Image:
    """Kept tokens are clear and outlined, merged ones tinted, and dropped ones dark.

    The frames are as the model sees them. With every token kept they are left unmarked.
    """
    frames, (rows, columns) = len(scene.views), scene.grid
    size, seen = (columns * CELL, rows * CELL), (0, 0, columns * layout.cell, rows * layout.cell)
    views = [Image.fromarray(scene.pixels(i).permute(1, 2, 0).numpy()) for i in range(frames)]
    pixels = np.array([view.resize(size, box=seen) for view in views], np.float32)

    if len(plan.kept) < len(plan.assignment):
        group = plan.assignment.cpu().numpy()
        kept = np.isin(np.arange(len(group)), plan.kept.cpu().numpy())
        colours = np.random.default_rng(0).uniform(40, 255, (len(plan.kept), 3))
        colour = np.where(group[:, None] < 0, 0, colours[group]).astype(np.float32)
        border = np.pad(np.zeros((CELL - 4, CELL - 4)), 2, constant_values=1)
        alpha = np.where(kept[:, None, None], border, 0.6).astype(np.float32)
        cells = pixels.reshape(frames, rows, CELL, columns, CELL, 3).swapaxes(2, 3)
        alpha = alpha.reshape(*cells.shape[:-1], 1)
        cells += alpha * (colour.reshape(frames, rows, columns, 1, 1, 3) - cells)

    across = sheet_columns(frames)
    sheet = Image.new("RGB", (across * size[0], math.ceil(frames / across) * size[1]), "white")
    for index, view in enumerate(pixels.astype(np.uint8)):
        sheet.paste(Image.fromarray(view), (index % across * size[0], index // across * size[1]))
    return sheet
