"""What a scene's methods return."""

from typing import Any, NamedTuple, Self


class Hit(NamedTuple):
    """A frame that a search found."""

    index: int  # type: ignore[assignment]
    source: str
    time: float | None
    score: float


class Place(NamedTuple):
    """In world metres."""

    point: list[float]
    bbox_3d: list[float] | None = None
    surface: list[float] | None = None  # for a 3D box: what was measured in its direction
    frame: int | None = None  # from `find`: the thing's best view,
    bbox_2d: list[float] | None = None  # and its box there


class SceneObject(NamedTuple):
    id: str
    label: str
    score: float
    frame: int  # its best view
    bbox_2d: list[float]
    time: float | None
    seen: list[int]
    point: list[float] | None  # its centre. This and the next two are None without metres
    size: list[float] | None  # length, width and height
    bbox_3d: list[float] | None

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        return cls(*(facts[name] for name in cls._fields))


class Separation(float):
    """The metres between two objects, which are `a` and `b`."""

    a: SceneObject
    b: SceneObject

    @classmethod
    def of(cls, reply: dict[str, Any]) -> Self:
        made = cls(reply["metres"])
        made.a, made.b = SceneObject.of(reply["from"]), SceneObject.of(reply["to"])
        return made

    @property
    def metres(self) -> float:
        return float(self)
