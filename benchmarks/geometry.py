"""How far apart a merge's groups are in metres, for scenes with depth maps and camera poses."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from merge3d.media.files import scene_files
from merge3d.merge.plan import Plan


def token_points(frames: list[Path], grid: tuple[int, int]) -> Tensor | None:
    """The mean world point under each token, [N, 3], with NaN where depth is unknown."""
    scene = frames[0].parent.parent
    if not (scene / "cameras.json").exists():
        return None
    camera = json.loads((scene / "cameras.json").read_text(encoding="utf-8-sig"))
    poses = dict(zip(scene_files(frames[0].parent), camera["camera_to_world"], strict=True))
    points = []
    for frame in frames:
        z = torch.tensor(np.asarray(Image.open(scene / "depth" / f"{frame.stem}.png")) / 1000)
        v, u = torch.meshgrid(*map(torch.arange, z.shape), indexing="ij")
        x, y = (u - camera["cx"]) * z / camera["fx"], (v - camera["cy"]) * z / camera["fy"]
        known = (z > 0) & (z < 65.535)
        local = torch.stack([x, y, z, torch.ones_like(z)]) * known
        mean = torch.nn.functional.adaptive_avg_pool2d(local, grid).flatten(1)
        points.append((torch.tensor(poses[frame]).double() @ (mean / mean[3]))[:3].T)
    return torch.cat(points)


def spread(points: Tensor, plan: Plan) -> float:
    """The mean distance from a merged token to the kept token that it joined."""
    merged = plan.assignment.index_fill(0, plan.kept, -1) >= 0
    targets = points[plan.kept][plan.assignment[merged]]
    return float((points[merged] - targets).norm(dim=1).nanmean())
