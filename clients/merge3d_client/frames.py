"""How requests name a scene, and answers its frames."""

import secrets
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote

from merge3d.errors import InputError


class Keyframe(NamedTuple):
    index: int  # type: ignore[assignment]  # in the scene
    source: str  # the file's name
    time: float | None  # seconds into a video, or as they were given

    def __str__(self) -> str:
        return self.source if self.time is None else f"{self.source} at {self.time:.2f} s"


def shown(headers: Mapping[str, str]) -> list[int]:
    """The scene's index of the model's Frame-0, Frame-1, and so on."""
    chosen = headers.get("X-Keyframes")
    return list(map(int, chosen.split(",")) if chosen else range(int(headers["X-Frames"])))


def session(name: str | None) -> dict[str, str]:
    """A balancer hashes this header, so that all of a scene's requests reach one replica."""
    own = sha256(name.encode(errors="replace")).hexdigest() if name else secrets.token_hex(16)
    return {"X-Session-ID": own}


def listing(scene: str, indices: list[int]) -> str:
    return f"{route(scene)}/frames?" + "&".join(f"index={index}" for index in indices)


def route(scene: str) -> str:
    if scene in ("", ".", ".."):
        raise InputError(f"{scene!r} is no scene's name")
    return f"/scenes/{quote(scene, safe='')}"
