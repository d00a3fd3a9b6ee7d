"""Turns, media and options to a prompt: frames are read, every check is made, then encoders run."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

import torch

from merge3d.backbones.layout import Layout
from merge3d.capture.loader import Loaded
from merge3d.capture.reader import Files
from merge3d.errors import InputError
from merge3d.index.objects.finder import Finder
from merge3d.index.objects.measuring import Measurement
from merge3d.index.objects.questions import wants_only_the_measurement
from merge3d.options import Options
from merge3d.prompt import Prompt
from merge3d.scene import Scene, Shape
from merge3d_server.adapters.api import EngineRequest
from merge3d_server.prompting.measurements import measure, right_answers, with_facts
from merge3d_server.prompting.media import MediaLoader
from merge3d_server.prompting.segments import Group, assemble
from merge3d_server.prompting.turns import Turn, asking_turns, check_turns, write_messages
from merge3d_server.prompting.urls import MediaUrl, Payloads


@dataclass(frozen=True)
class ScenePrompt:
    prompt: Prompt  # merged
    shown: Loaded
    measurements: list[Measurement]  # for the last turn

    @property
    def tokens(self) -> int:
        return sum(scene.tokens for scene in self.shown.scenes)

    @property
    def kept_tokens(self) -> int:
        return int(self.prompt.visual.sum())


class PromptBuilder:
    def __init__(
        self, media: MediaLoader, layout: Layout, renderer: Any, finder: Finder | None
    ) -> None:
        self._finder = finder
        self._media, self._layout, self._renderer = media, layout, renderer

    async def build(
        self,
        turns: list[Turn],
        media: Sequence[MediaUrl] | Files,
        options: Options,
        engine: EngineRequest,
        payloads: Payloads | None = None,
        encode: bool = True,
        cold: bool = False,
    ) -> ScenePrompt | None:
        """Give `engine` the prompt, and return it with what it shows. None if that is no frame.

        Without `encode` the prompt has its length but no rows. If `cold`, no encoding is reused.
        """
        await asyncio.to_thread(check_turns, turns, self._renderer.control_tokens)
        if not media:
            await engine.tokenize(write_messages(turns, [], {}, labelled=False)[0])
            return None
        asking = asking_turns(turns)
        if options.show and not asking:
            raise InputError("show needs a turn of the user's to put its frames in")
        questions = [turns[place].text for place in asking]
        shown = await self._media.load(media, options, payloads, questions)
        measured = dict(zip(asking, await self._measure(shown, questions, options), strict=False))
        newest = measured.get(len(turns) - 1)
        if newest and self._layout.miscopies and wants_only_the_measurement(questions[-1]):
            engine.limit_to(right_answers(newest))
        turns = [with_facts(turn, measured.get(place, [])) for place, turn in enumerate(turns)]
        by_turn = dict(zip(asking, shown.by_turn, strict=True))
        messages, order = write_messages(turns, shown.by_medium, by_turn, options.frame_labels)
        scenes = [_salted(scene) if cold else scene for scene in shown.scenes]
        jobs = list(zip(scenes, (options, exact(options)), strict=False))
        grids = [grid for scene in scenes for grid in scene.grids]
        whole = self._expand(await engine.tokenize(messages), [grids[number] for number in order])

        # K is known, so any K tokens give a prompt of the right length to check.
        prompt, segments = assemble(whole, list(starmap(_blank, jobs)), order, self._layout.joint)
        engine.fill(prompt, segments)
        if encode:
            await engine.check(shift=prompt.end - len(prompt.ids))
            groups = [await self._encode(*job) for job in jobs]
            prompt, segments = assemble(whole, groups, order, self._layout.joint)
            engine.fill(prompt, segments)
        return ScenePrompt(prompt, shown, measured[asking[-1]] if measured else [])

    async def _measure(
        self, shown: Loaded, questions: list[str], options: Options
    ) -> list[list[Measurement]]:
        if not self._finder or options.measure is False:
            return []
        return await self._media.run(partial(measure, self._finder, shown, questions))

    async def _encode(self, scene: Scene, options: Options) -> Group:
        merged = await self._renderer.encoders.merge(scene, options)
        return Group(scene, options, merged.plan.kept, merged.tokens)

    def _expand(self, ids: list[int], grids: list[Shape]) -> Prompt:
        markers = ids.count(self._layout.frame_id)
        if markers != len(grids):
            raise InputError(
                f"the prompt holds {markers} of the {len(grids)} frames: truncation cut some "
                "off, or the model's chat template shows none in a message of their role"
            )
        return self._layout.expand(ids, grids, self._renderer.tokenizer)


def exact(options: Options) -> Options:
    """Those of the frames that a turn brings."""
    return Options(fit=options.fit)


def _blank(scene: Scene, options: Options) -> Group:
    kept = torch.arange(scene.kept_tokens(options.retention))
    return Group(scene, options, kept, torch.empty(len(kept), 0))


def _salted(scene: Scene) -> Scene:
    salt = secrets.token_hex(8)
    return replace(scene, digests=tuple(digest + salt for digest in scene.digests))
