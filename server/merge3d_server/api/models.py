"""What the server offers: its model at a few ratios, and its limits."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from merge3d.media.limits import Limits
from merge3d.options import METHODS, TUNED
from merge3d_server.api.errors import ERRORS
from merge3d_server.api.services import App

router = APIRouter(prefix="/v1", responses=ERRORS)
RATIOS = 0.5, 0.3, 0.1


class Offer(Limits):
    max_body_mb: int
    methods: list[str] = Field(description="The default comes first.")
    setup: str = Field(description="Changes with any setting that could change an answer.")
    index_model: str | None = Field(description="None if the server cannot search.")
    detector_model: str | None = Field(description="None if it cannot find objects.")
    box: str = Field(description="How the model says where something is: bbox_2d or bbox_3d.")
    box_angles: str = Field(description="Of the model's bbox_3d: ZXY, or xyz in half turns.")


@router.get("/models")
async def models(request: Request) -> Any:
    """OpenAI's list. The names `NAME@ratio` are for front ends that can only choose a model."""
    listed = await request.app.state.openai_serving_models.show_available_models()
    plain = listed.data[0]
    listed.data += [plain.model_copy(update={"id": f"{plain.id}@{ratio}"}) for ratio in RATIOS]
    return listed.model_dump()


@router.get("/limits")
async def limits(app: App) -> Offer:
    """What a client can check before it uploads."""
    values: dict[str, Any] = app.settings.model_dump() | {
        "max_scene_frames": app.settings.most_frames
    }
    tuned = [TUNED] if app.settings.merger else []
    methods = list[str](dict.fromkeys([app.settings.defaults.method, *tuned, *METHODS]))
    values["box"] = app.layout.box
    return Offer(**values, methods=methods, box_angles=app.layout.box_angles, setup=app.setup)
