"""What merging costs SmolVLM2: KL from the uncompressed model, beside sending fewer frames.

python -m benchmarks.fidelity FOLDER[:START[:STRIDE[:COUNT]]]... [--merger FILE]
"""

from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from tqdm import tqdm

from benchmarks.language import Judge, load, merged
from merge3d.capture.formats import read_files
from merge3d.capture.sent import SentFile
from merge3d.markdown import table
from merge3d.media.files import evenly_spaced
from merge3d.options import METHODS, TUNED


def views_of(scene: str) -> list[SentFile[Path]]:
    folder, start, stride, count = [*scene.split(":"), "", "", ""][:4]
    return read_files(folder)[int(start or 0) :: int(stride or 1)][: int(count or 16)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", help="16 frames of each are taken, unless it says")
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--retentions", nargs="+", type=float, default=[0.3, 0.1])
    parser.add_argument("--merger", help=f"adds {TUNED}")
    parser.add_argument("--fast", action="store_true", help="adds the README's fast setting")
    args = parser.parse_args()
    (encoder, language), losses = load(args.merger), dict[tuple[str, Any], dict[str, float]]()
    methods = args.methods + [TUNED] * bool(args.merger)
    for name in tqdm(args.scenes):
        views = views_of(name)
        scene = replace(encoder.read(views), points=None)  # depth has its own benchmark
        judge = Judge(language, merged(encoder, scene))
        runs: dict[tuple[str, Any], Any] = {}
        for retention in args.retentions:
            runs |= {
                (m, retention): merged(encoder, scene, method=m, retention=retention)
                for m in methods
            }
            count = max(1, round(retention * len(views)))  # so never fewer tokens than a frame's
            some = evenly_spaced(views, count) if count > 1 else [views[len(views) // 2]]
            runs["fewer frames", retention] = encoder([view.picture for view in some])
        for method in methods * args.fast:
            fast = merged(encoder, scene, method=method, retention=0.5, encoder_retention=0.375)
            runs[method, "0.5, fast"] = fast
        for setting, result in runs.items():
            losses.setdefault(setting, {})[name.rpartition("/")[2]] = judge.divergence(result)
    rows = [
        {"method": method, "retention": retention}
        | {name: f"{kl:.3f}" for name, kl in ({"mean": mean(own.values())} | own).items()}
        for (method, retention), own in losses.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
