"""From a place in a stored frame to metres in the world."""

from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from merge3d.capture.locate import locate_box, locate_box_3d, locate_pixel
from merge3d.errors import InputError
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.scenes import SceneId, stored_frames
from merge3d_server.api.services import App

router = APIRouter(prefix="/v1/scenes", responses=ERRORS)
Number = Annotated[float, Field(strict=True, gt=-1e9, lt=1e9)]


class Target(BaseModel):
    """One of `pixel`, `point_2d`, `bbox_2d` and `bbox_3d`."""

    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"frame": 0, "pixel": [20, 10]}]}
    )

    frame: int = Field(strict=True, description="An index in the scene.")
    pixel: tuple[Number, Number] | None = None
    point_2d: tuple[Number, Number] | None = Field(default=None, description="Qwen's for `pixel`.")
    label: str | None = Field(default=None, description="Ignored, so a model's answer can be sent.")
    bbox_2d: tuple[Number, Number, Number, Number] | None = None
    bbox_3d: list[Number] | None = Field(
        default=None,
        max_length=9,
        description="Centre, size and the model's angles, in that frame's camera.",
    )
    units: Literal["pixels", "model", "shares"] = Field(
        default="pixels",
        description="Of 2D values: the frame's pixels as sent, the numbers that the model answers "
        "with, or shares of the upright frame's width and height.",
    )


class Location(BaseModel):
    point: list[float] = Field(description="In world metres.")
    bbox_3d: list[float] | None = Field(default=None, description="For a box: in the world.")
    surface: list[float] | None = Field(
        default=None, description="For a 3D box: the point that was measured in its direction."
    )


@router.post("/{scene_id}/locate", response_model_exclude_none=True)
def locate(scene_id: SceneId, target: Target, app: App) -> Location:
    """Where a pixel or a box lies in the world, by the frame's depth and pose."""
    flat = target.pixel or target.point_2d or target.bbox_2d
    if [target.pixel, target.point_2d, target.bbox_2d, target.bbox_3d].count(None) != 3:
        raise InputError("send one of pixel, bbox_2d and bbox_3d, or point_2d for pixel")
    archive = app.store.get(scene_id)
    frame = stored_frames(archive, [target.frame], 400)[target.frame]
    try:
        depth = frame.read_depth()
        if not flat:
            if len(box := target.bbox_3d or []) not in (6, 9):
                raise InputError("bbox_3d must have 9 numbers, or 6 with no angles")
            return Location(**locate_box_3d(depth, box, app.layout.box_angles))
        values = np.reshape(flat, (-1, 2))
        if target.units != "pixels":
            whole = app.layout.box_units(frame.size) if target.units == "model" else 1
            values = np.stack(depth.pixels(*(values / whole).T), axis=1)
        if not target.bbox_2d:
            return Location(**locate_pixel(depth, [*values.flat]))
        return Location(**locate_box(depth, [*values.flat], archive.up()))
    except InputError as error:
        raise InputError(f"frame {target.frame}: {error}") from None
