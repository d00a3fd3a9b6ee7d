"""SmolVLM2's accuracy on a folder of `merge3d eval`. A scene's questions are asked all at once.

python -m benchmarks.accuracy FOLDER [--skip SCENES] [--merger FILE]
"""

from argparse import ArgumentParser
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from benchmarks.language import load, merged
from merge3d.markdown import table
from merge3d.options import TUNED
from merge3d_client.evaluation.intervals import difference, share
from merge3d_client.evaluation.questions import read_questions

INSTRUCTION, MAX_TOKENS = "Answer with one word.", 4


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skip", type=int, default=0, help="the first scenes, which were tuned on")
    parser.add_argument("--questions", type=int, default=500, help="at least")
    parser.add_argument("--retention", type=float, default=0.3)
    parser.add_argument("--methods", nargs="+", default=["merge3d-plus"])
    parser.add_argument("--merger")
    args = parser.parse_args()
    (encoder, language), scenes = load(args.merger), list[str]()
    methods = ["uncompressed", *args.methods] + [TUNED] * bool(args.merger)
    marks: dict[str, list[bool]] = {method: [] for method in methods}
    for name, asked in tqdm(islice(sorted(read_questions(args.folder).items()), args.skip, None)):
        scene = encoder.read(args.folder / name)
        context, rests = language.prompts(
            scene.grids, [f"{q.prompt()}\n{INSTRUCTION}" for q in asked]
        )
        for method in methods:
            options = (
                {"method": method, "retention": args.retention} if method != methods[0] else {}
            )
            answers, _ = language.answer(
                context, merged(encoder, scene, **options), rests, MAX_TOKENS
            )
            texts = language.tokenizer.batch_decode(answers, skip_special_tokens=True)
            marks[method] += [q.is_correct(text) for q, text in zip(asked, texts, strict=True)]
        scenes += [name] * len(asked)
        if len(scenes) >= args.questions:
            break
    shown = "{:.1%} ({:.1%} to {:.1%})".format
    print(f"{len(scenes)} questions about {len(set(scenes))} scenes\n")
    rows = [
        {"method": method, "accuracy": shown(*share(own, scenes))}
        | {"difference": shown(*difference(own, marks[methods[0]], scenes))}
        for method, own in marks.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
