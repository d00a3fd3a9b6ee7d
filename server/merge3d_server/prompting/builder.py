"""Turns, media and options to a prompt: frames are read, every check is made, then encoders run."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any

import torch
from cachetools import TTLCache

from merge3d.backbones.layout import Layout
from merge3d.capture.loader import Loaded
from merge3d.capture.reader import Files
from merge3d.errors import InputError
from merge3d.index.objects.finder import Finder
from merge3d.index.objects.measuring import Measurement
from merge3d.index.objects.questions import wants_only_the_measurement
from merge3d.options import Options
from merge3d.prompt import Marker, Prompt, Segment
from merge3d.scene import Scene
from merge3d_server.adapters.api import EngineRequest
from merge3d_server.encoding.head_start import HeadStart
from merge3d_server.prompting.early import EarlyStart
from merge3d_server.prompting.measurements import measure, right_answers, with_facts
from merge3d_server.prompting.media import MediaLoader
from merge3d_server.prompting.segments import Group, assemble
from merge3d_server.prompting.turns import Turn, asking_turns, check_turns, write_messages
from merge3d_server.prompting.urls import MediaUrl, Payloads

PREFIX_SECONDS = 60  # after which the engine may have dropped an overview's state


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
        self._is_recurrent = renderer.model_config.is_hybrid
        self._prefixes = TTLCache[int, bool](4096, PREFIX_SECONDS)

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
            await engine.tokenize(write_messages(turns, [], {}, [])[0])
            return None
        asking = asking_turns(turns)
        if options.show and not asking:
            raise InputError("show needs a turn of the user's to put its frames in")
        questions = [turns[place].text for place in asking]
        early = EarlyStart(turns, options, engine, self._layout, self._renderer.encoders)
        with closing(early):
            head_start = early.begin if encode and not cold else None
            shown = await self._media.load(media, options, payloads, questions, head_start)
            facts = await self._measure(shown, questions, options)
            measured = dict(zip(asking, facts, strict=False))
            newest = measured.get(len(turns) - 1)
            if newest and self._layout.miscopies and wants_only_the_measurement(questions[-1]):
                engine.limit_to(right_answers(newest))
            turns = [with_facts(turn, measured.get(place, [])) for place, turn in enumerate(turns)]
            whole, order = await self._unmerged(turns, shown, engine)
            scenes = [_salted(scene) if cold else scene for scene in shown.scenes]
            jobs = list(zip(scenes, (options, exact(options)), strict=False))

            # K is known, so any K tokens give a prompt of the right length to check.
            blanks = list(starmap(_blank, jobs))
            prompt, segments = assemble(whole, blanks, order, self._layout.joint)
            engine.fill(prompt, segments)
            if encode:
                last = max(whole.end, int(whole.positions.max()) + 1)
                await engine.check(shift=last - len(prompt.ids))
                groups = [await self._encode(*jobs[0], early.started)]
                groups += [await self._encode(*job) for job in jobs[1:]]
                prompt, segments = assemble(whole, groups, order, self._layout.joint)
                engine.fill(prompt, segments)
        if self._is_recurrent and encode and not cold:
            in_overview = [frame < len(shown.scene.views) for frame in order]
            later = in_overview[::-1].index(True)  # frames after it, each of which is a segment
            await self._keep_state(prompt, segments[: len(segments) - later], engine)
        return ScenePrompt(prompt, shown, measured[asking[-1]] if measured else [])

    async def _unmerged(
        self, turns: list[Turn], shown: Loaded, engine: EngineRequest
    ) -> tuple[Prompt, list[int]]:
        """The prompt with every token, and the numbers of its frames in their order there."""
        by_turn = dict(zip(asking_turns(turns), shown.by_turn, strict=True))
        messages, numbers = write_messages(turns, shown.by_medium, by_turn, shown.markers)
        markers = [shown.markers[number] for number in numbers]
        whole = self._expand(await engine.tokenize(messages), markers, shown.scenes)
        return whole, [frame for marker in markers for frame in marker.frames]

    async def _keep_state(
        self, prompt: Prompt, overview: list[Segment], engine: EngineRequest
    ) -> None:
        """vLLM keeps a recurrent layer's state only where a prompt has ended.

        So for the next question to find the overview, that is first sent alone.
        """
        stop = overview[-1].start + len(overview[-1].visual) + 1
        ids = prompt.ids[:stop].tolist()
        key = hash((*ids, *(each.key for each in overview), engine.input.get("cache_salt")))
        if key not in self._prefixes and stop < len(prompt.ids):
            await engine.read_prefix(ids, overview)
            self._prefixes[key] = True

    async def _measure(
        self, shown: Loaded, questions: list[str], options: Options
    ) -> list[list[Measurement]]:
        if not self._finder or options.measure is False:
            return []
        return await self._media.run(partial(measure, self._finder, shown, questions))

    async def _encode(
        self, scene: Scene, options: Options, start: HeadStart | None = None
    ) -> Group:
        merged = await self._renderer.encoders.merge(scene, options, start)
        return Group(scene, options, merged.plan.kept, merged.tokens)

    def _expand(self, ids: list[int], markers: list[Marker], scenes: list[Scene]) -> Prompt:
        marked = ids.count(self._layout.frame_id) + ids.count(self._layout.video_id or -1)
        if marked != len(markers):
            raise InputError(
                f"the prompt holds {marked} of the {len(markers)} frames: truncation cut some "
                "off, or the model's chat template shows none in a message of their role"
            )
        every = [grid for scene in scenes for grid in scene.grids]
        grids = [every[marker.frames.start] for marker in markers]
        clips = [marker.clip for marker in markers]
        return self._layout.expand(ids, grids, self._renderer.tokenizer, clips)


def exact(options: Options) -> Options:
    """Those of the frames that a turn brings."""
    return Options(fit=options.fit)


def _blank(scene: Scene, options: Options) -> Group:
    kept = torch.arange(scene.kept_tokens(options.retention))
    return Group(scene, options, kept, torch.empty(len(kept), 0))


def _salted(scene: Scene) -> Scene:
    salt = secrets.token_hex(8)
    return replace(scene, digests=tuple(digest + salt for digest in scene.digests))
