"""Whether a request's frames may go to the encoders before its prompt has been checked."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future

from merge3d.backbones.layout import Layout
from merge3d.budget import SMALL_SCENE
from merge3d.options import Options
from merge3d.scene import Frame
from merge3d_server.adapters.api import EngineRequest
from merge3d_server.encoding.head_start import HeadStart
from merge3d_server.encoding.pool import Pool
from merge3d_server.prompting.turns import Turn, write_messages

SHORT_TEXT = 2**14  # characters. Tokenising more twice would take what a head start gains
TOKENS_BESIDE_A_FRAME = 16


class EarlyStart:
    """They may if the request passes vLLM's checks without them, and has room for the largest.

    So only a file that turns out to be damaged wastes any of the encoders' work.
    """

    def __init__(
        self, turns: list[Turn], options: Options, engine: EngineRequest, layout: Layout, pool: Pool
    ) -> None:
        self._turns, self._options, self._engine = turns, options, engine
        self._layout, self._pool = layout, pool
        self._loop, self._closed = asyncio.get_running_loop(), False
        self.started: HeadStart | None = None

    def begin(self, frames: int) -> Callable[[Frame], None] | None:
        """In the thread that decodes."""
        if frames <= SMALL_SCENE or sum(len(turn.text) for turn in self._turns) > SHORT_TEXT:
            return None
        checked: Future[None] = asyncio.run_coroutine_threadsafe(self._begin(frames), self._loop)
        checked.result()
        return self.started.add if self.started else None

    def close(self) -> None:
        self._closed = True
        if self.started:
            self.started.close()

    async def _begin(self, frames: int) -> None:
        # A word stands for each medium, since a template may refuse a turn that is empty.
        turns = [Turn(fields, [part or "frame" for part in parts]) for fields, parts in self._turns]
        messages, _ = write_messages(turns, [], {}, [])
        most = frames * (self._layout.most_tokens + TOKENS_BESIDE_A_FRAME)
        if await self._engine.has_room(messages, most) and not self._closed:
            self.started = self._pool.head_start(frames, self._layout, self._options)
