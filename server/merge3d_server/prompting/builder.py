"""Turns, media and options to a prompt: frames are read, every check is made, then encoders run."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from merge3d.backbones.layout import Layout
from merge3d.capture.loader import Files, Loaded
from merge3d.errors import InputError
from merge3d.layers.groups import kept_count
from merge3d.options import Options
from merge3d.prompt import Prompt
from merge3d.scene import Scene
from merge3d_server.adapters.api import EngineRequest
from merge3d_server.encoding.pool import merge_key
from merge3d_server.prompting.media import MediaLoader
from merge3d_server.prompting.turns import Turn, check_turns, write_messages
from merge3d_server.prompting.urls import MediaUrl, Payloads


@dataclass(frozen=True)
class ScenePrompt:
    prompt: Prompt  # merged
    shown: Loaded

    @property
    def kept_tokens(self) -> int:
        return int(self.prompt.visual.sum())


class PromptBuilder:
    def __init__(self, media: MediaLoader, layout: Layout, renderer: Any, fuses: bool) -> None:
        """If the model `fuses` geometry into its tokens, each of them depends on every frame."""
        self._media, self._layout, self._renderer, self._fuses = media, layout, renderer, fuses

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
            await engine.tokenize(write_messages(turns, [], labelled=False))
            return None
        shown = await self._media.load(media, options, payloads)
        ids = await engine.tokenize(write_messages(turns, shown.counts, options.frame_labels))
        scene = _salted(shown.scene) if cold else shown.scene
        whole = self._expand(ids, scene)
        parts = self._parts(scene, options)

        # K is known, so any K tokens give a prompt of the right length to check.
        kept = torch.arange(kept_count(scene.tokens, options.retention))
        prompt = whole.keep(kept)
        engine.fill(prompt, whole.segments(kept, torch.empty(len(kept), 0), parts))
        if encode:
            await engine.check(shift=prompt.end - len(prompt.ids))
            merged = await self._renderer.encoders.merge(scene, options)
            prompt = whole.keep(merged.plan.kept)
            engine.fill(prompt, whole.segments(merged.plan.kept, merged.tokens, parts))
        return ScenePrompt(prompt, shown)

    def _expand(self, ids: list[int], scene: Scene) -> Prompt:
        markers = ids.count(self._layout.frame_id)
        if markers != len(scene.views):
            raise InputError(
                f"the prompt holds {markers} of the {len(scene.views)} frames: truncation cut some "
                "off, or the model's chat template shows none in a message of their role"
            )
        return self._layout.expand(ids, scene.grids, self._renderer.tokenizer)

    def _parts(self, scene: Scene, options: Options) -> list[tuple[int, str]]:
        """Each segment's tokens and key. A frame that depends on no other is a segment."""
        if self._fuses or options.retention < 1 or options.encoder_retention < 1:
            return [(scene.tokens, merge_key(scene, options))]
        tokens = [rows * columns for rows, columns in scene.grids]
        return list(zip(tokens, scene.digests, strict=True))


def _salted(scene: Scene) -> Scene:
    salt = secrets.token_hex(8)
    return replace(scene, digests=tuple(digest + salt for digest in scene.digests))
