"""What `encoder_retention` loses on SmolVLM2, beside sending as many frames as cost the same.

python -m benchmarks.budget FOLDER[:START[:STRIDE]]...
"""

from argparse import ArgumentParser
from statistics import mean
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.fidelity import views_of
from benchmarks.language import Judge, load
from merge3d.markdown import table
from merge3d.media.files import evenly_spaced

FEWER = 7
BUDGET: dict[str, Any] = {"encoder_retention": 0.375}
SETTINGS = {
    "encoder_retention 0.375": BUDGET,
    "with merge3d-plus at 0.3": BUDGET | {"retention": 0.3, "method": "merge3d-plus"},
    "with merge3d at 0.3": BUDGET | {"retention": 0.3, "method": "merge3d"},
}


@torch.inference_mode()
def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", help="the first 16 frames of each are taken")
    scenes = parser.parse_args().scenes
    encoder, language = load()
    losses = {}
    for scene in tqdm(scenes):
        frames = [view.picture for view in views_of(scene)]
        judge = Judge(language, encoder(frames))
        merges = {f"{FEWER} frames": encoder(evenly_spaced(frames, FEWER))}
        merges |= {name: encoder(frames, **options) for name, options in SETTINGS.items()}
        losses[scene] = {name: judge.divergence(merged) for name, merged in merges.items()}
    losses["mean"] = {name: mean(row[name] for row in losses.values()) for name in merges}
    rows = [{"scene": s} | {k: f"{v:.3f}" for k, v in row.items()} for s, row in losses.items()]
    print(table(rows))


if __name__ == "__main__":
    main()
