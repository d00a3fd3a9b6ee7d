"""What the routes about stored scenes take and give."""

from typing import Literal

from pydantic import BaseModel, Field

from merge3d_server.api.forms import CaptureForm


class StoreForm(CaptureForm):
    name: str | None = Field(default=None, description="Keeps the scene on disk, for all clients.")
    copy_of: str | None = Field(default=None, description="In place of files: a scene to copy.")


class AppendForm(CaptureForm):
    only_new: bool = Field(default=False, description="Leave out frames that the scene has.")


class StoredScene(BaseModel):
    id: str = Field(description="The image URL `scene:ID` stands for the scene.")
    name: str | None
    frames: int
    visual_tokens: int = Field(description="Of the keyframes, before merging.")


class NewScene(StoredScene):
    notes: list[str] = Field(
        default=[], exclude_if=lambda notes: not notes, description="What a capture left out."
    )


class Metres(BaseModel):
    metres: bool = Field(description="Whether it has depth and poses that passed the check.")
    reason: str | None = Field(default=None, description="Why it has no metres.")


class GrownScene(Metres, NewScene):
    added: int = Field(description="How many frames this request added.")
    skipped: int = Field(description="With `only_new`: how many the scene had already.")


class ShownFrame(BaseModel):
    index: int = Field(description="In the scene, from 0.")
    source: str = Field(description="The file's name.")
    time: float | None = Field(description="Seconds into a video, or as they were given.")


class SceneWithKeyframes(Metres, StoredScene):
    strays: list[int] = Field(
        description="Frames with no metres, since they disagree with the rest."
    )
    up: list[float] | None = Field(description="Away from the ground, in the world's axes.")
    indexed: bool = Field(description="True once search and objects wait for nothing.")
    indexed_frames: int
    views: int = Field(description="How many of its frames the detector looks at.")
    indexed_views: int
    focus: int = Field(description="How many further frames a question chooses.")
    revision: str = Field(description="Changes whenever the scene does.")
    keyframes: list[ShownFrame] = Field(description="In the order that the model sees them.")


class FrameFacts(ShownFrame):
    width: int
    height: int
    camera_to_world: list[list[float]] | None


class Unreadable(BaseModel):
    id: str
    reason: str


class Scenes(BaseModel):
    object: Literal["list"] = "list"
    data: list[StoredScene]
    unreadable: list[Unreadable] = Field(description="Scenes whose file is damaged or locked.")


class Frames(BaseModel):
    object: Literal["list"] = "list"
    data: list[FrameFacts]


class FoundFrame(ShownFrame):
    score: float = Field(description="A cosine. It ranks the frames, and says little else.")


class FoundFrames(BaseModel):
    object: Literal["list"] = "list"
    data: list[FoundFrame]


class Deleted(BaseModel):
    id: str
    deleted: bool = True
