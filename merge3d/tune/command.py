"""`merge3d tune`: half of the time gathers the teacher's answers, and the rest trains."""

import random
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from statistics import fmean
from tempfile import TemporaryFile

import torch
from tqdm import tqdm

from merge3d.backbones import CPU_MODEL, GPU_MODEL
from merge3d.encoder import Encoder
from merge3d.errors import InputError
from merge3d.layers.weights import default_dtype, fingerprint, read_checkpoint
from merge3d.markdown import table
from merge3d.merge.tuned import Merger
from merge3d.scene import Frame, Scene
from merge3d.tune.footage import Clip, ExhaustedError, clips_of
from merge3d.tune.language_model import LanguageModel
from merge3d.tune.training import CHECKS, Example, Trainer

HOLDING, GATHERING = 0.07, 0.52  # the shares of the time by which each has ended
EXAMPLE_BYTES = 2**32
EPOCHS = 8  # more would only learn the examples by heart
CHECKING, ROUNDS = 0.05, 5  # the share of training that further checks may take, and their most
SLACK = 1.05  # how much worse one setting may get, if the mean gets better


class TimeBudget:
    """Shows progress. The first Ctrl-C or SIGTERM ends the time early, and the second at once."""

    def __init__(self, minutes: float) -> None:
        self._start, self._seconds, self.stopped = time.monotonic(), 60 * minutes, threading.Event()
        self.bar = tqdm(total=self._seconds, bar_format="{l_bar}{bar}| {n:.0f}/{total:.0f} s")

    def catch_signals(self) -> None:
        def stop(number: int, _: object) -> None:
            self.stopped.set()
            signal.signal(number, signal.default_int_handler)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)

    def share(self, doing: str | None = None) -> float:
        """Of the time, what has gone."""
        spent = time.monotonic() - self._start
        self.bar.n = min(spent, self._seconds)
        self.bar.set_description(doing or self.bar.desc.removesuffix(": "))
        return 1 if self.stopped.is_set() else spent / self._seconds


def tune(args: Namespace) -> None:
    if not 0 < args.minutes < 1e6 or (args.frames is not None and args.frames < 1):
        raise InputError("--minutes and --frames must be above 0")
    if args.out.is_dir():
        raise InputError(f"{args.out} is a folder")
    TemporaryFile(dir=args.out.parent).close()  # a bad path fails before the work
    model = args.model or (GPU_MODEL if torch.cuda.is_available() else CPU_MODEL)
    encoder = Encoder.load(model, geometry=args.geometry, geometry_model=args.geometry_model)
    device, layout = encoder.backbone.device, encoder.backbone.layout
    training, held = clips_of(
        args.folder, encoder, args.frames or (4 if device.type == "cpu" else 16)
    )
    language = LanguageModel(model, layout, device, default_dtype(device))
    torch.manual_seed(0)
    merger = Merger(language.width, model, fingerprint(read_checkpoint(model)))
    trainer, budget = Trainer(encoder, language, merger), TimeBudget(args.minutes)

    with budget.bar:
        kept = _gather(trainer, ((s, True) for s in _scenes(held)), budget, HOLDING)
        start, before = budget.share("Checking"), trainer.check(kept, tuned=False)
        checking = budget.share() - start
        examples = _gather(trainer, _varied(_scenes(training), layout.scene), budget, GATHERING)
        budget.catch_signals()
        best, after = None, before
        for _ in _train(trainer, examples, budget, checking):
            budget.share("Checking")
            after = trainer.check(kept)
            ratios = [new / max(old, 1e-9) for new, old in zip(after, before, strict=True)]
            if max(ratios) <= SLACK and fmean(ratios) < (best[0] if best else 1):
                merger.save(args.out)
                best = fmean(ratios), after

    print(f"KL on {len(kept)} held-out scenes, after training on {len(examples)}:\n")
    rows = [
        {"retention": options.retention, "encoder_retention": options.encoder_retention}
        | {"merge3d-plus": old, "merge3d-tuned": new}
        for options, old, new in zip(CHECKS, before, best[1] if best else after, strict=True)
    ]
    print(table(rows))
    if not best:
        sys.exit("merge3d: tuning did not help, so nothing was written. Try more frames or minutes")
    print(f"\nWrote {args.out}. Serve it with --merger.")


def _scenes(clips: list[Clip]) -> Iterator[Scene]:
    for clip in clips:
        try:
            yield clip()
        except InputError as error:
            tqdm.write(f"merge3d: skipped a scene: {error}", sys.stderr)
        except ExhaustedError:
            pass


def _varied(
    scenes: Iterator[Scene], join: Callable[[list[Frame]], Scene]
) -> Iterator[tuple[Scene, bool]]:
    """Each scene, and whether to encode it fast too. Frames that are encoded make further ones."""
    views: list[torch.Tensor] = []
    for number, scene in enumerate(scenes):
        yield scene, number % 3 == 0
        views = [*views[-len(scene.views) :], *scene.views]
        if len(scene.views) > 1 and number % 2:
            yield join([Frame(views[-1])]), False
        if len(scene.views) > 1 and number % 6 == 1:
            yield join([Frame(view) for view in views[::-1]]), False


def _gather(
    trainer: Trainer, scenes: Iterator[tuple[Scene, bool]], budget: TimeBudget, until: float
) -> list[Example]:
    examples: list[Example] = []
    for scene, fast in scenes:
        examples.append(trainer.example(scene, fast))
        full = sum(example.nbytes for example in examples) > until * EXAMPLE_BYTES
        if budget.share(f"Asking the teacher, scene {len(examples) + 1}") > until or full:
            break
    if not examples:
        raise InputError("too few of the scenes could be read")
    return examples


def _train(
    trainer: Trainer, examples: list[Example], budget: TimeBudget, checking: float
) -> Iterator[None]:
    """Yields whenever it is time for a check, which takes the share `checking` of all the time."""
    start, shuffle, done = budget.share(), random.Random(0).sample, 1
    span = max(1 - checking - start, 1e-9)
    rounds = min(ROUNDS, 1 + int(CHECKING * span / max(checking, 1e-9)))
    queue = [example for _ in range(EPOCHS) for example in shuffle(examples, len(examples))]
    for step, example in enumerate(queue):
        spent = (budget.share(f"Training, step {step + 1}") - start) / span
        if (progress := max(spent, step / len(queue))) >= 1 or budget.stopped.is_set():
            if not step:
                return
            break
        if progress > done / rounds:
            done += 1
            yield
        trainer.step(example, progress)
    yield
