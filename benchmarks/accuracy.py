"""What each lossy step costs SmolVLM2 in right answers, on a folder of `merge3d eval`'s photos.

python -m benchmarks.accuracy FOLDER [--skip PHOTOS] [--frames N] [--merger FILE]

With `--frames`, the photos before the one that is asked about come first in its scene.
"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks.language import load, merged
from merge3d.markdown import table
from merge3d.options import TUNED
from merge3d_client.evaluation.intervals import difference, share
from merge3d_client.evaluation.questions import read_questions

INSTRUCTION, MAX_TOKENS = "Answer with one word.", 4
EXACT = "exact"
SETTINGS: dict[str, dict[str, Any]] = {
    "budget": {"encoder_retention": 0.375},
    "recommended": {"encoder_retention": 0.375, "retention": 0.5},
    "0.5": {"retention": 0.5},
    "0.3": {"retention": 0.3},
    "tuned": {"retention": 0.3, "method": TUNED},
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skip", type=int, default=0, help="the first photos, which were tuned on")
    parser.add_argument("--questions", type=int, default=500, help="at least")
    parser.add_argument("--frames", type=int, default=1)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["recommended"])
    parser.add_argument("--merger", help="for the setting `tuned`")
    args = parser.parse_args()
    (encoder, language), scenes = load(args.merger), list[str]()
    marks: dict[str, list[bool]] = {name: [] for name in (EXACT, *args.settings)}
    questions = read_questions(args.folder)
    photos = sorted(questions)
    for last in tqdm(range(max(args.skip, args.frames - 1), len(photos))):
        shown_photos = photos[last + 1 - args.frames : last + 1]
        scene = encoder.read([args.folder / photo for photo in shown_photos])
        asked = questions[photos[last]]
        prompts = [f"{question.prompt()}\n{INSTRUCTION}" for question in asked]
        context, rests = language.prompts(scene.grids, prompts)
        for name, own in marks.items():
            tokens = merged(encoder, scene, **SETTINGS.get(name, {}))
            answers, _ = language.answer(context, tokens, rests, MAX_TOKENS)
            texts = language.tokenizer.batch_decode(answers, skip_special_tokens=True)
            own += [q.is_correct(text) for q, text in zip(asked, texts, strict=True)]
        scenes += [photos[last]] * len(asked)
        if len(scenes) >= args.questions:
            break
    shown = "{:.1%} ({:.1%} to {:.1%})".format
    print(f"{len(scenes)} questions about {len(set(scenes))} scenes\n")
    rows = [
        {"setting": name, "accuracy": shown(*share(own, scenes))}
        | {"difference": shown(*difference(own, marks[EXACT], scenes))}
        for name, own in marks.items()
    ]
    print(table(rows))


if __name__ == "__main__":
    main()
