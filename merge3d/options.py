"""What a request can choose. JSON bodies, forms, queries and the command line share this model."""

from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from merge3d.errors import InputError

Method = Literal[
    "merge3d", "visionzip-2d", "visionzip-3d", "randomzip", "merge3d-plus", "merge3d-tuned"
]
TUNED: Method = "merge3d-tuned"
METHODS: tuple[Method, ...] = get_args(Method)[:-1]  # those that need no merger file
MOST_FOCUS = 16
_VALID = {
    "retention": "a number in (0, 1]",
    "method": f"one of {', '.join(get_args(Method))}",
    "encoder_retention": "a number in (0, 1]",
    "fit": "pad or crop",
    "video": "native or frames",
    "seed": "a 64-bit integer",
    "frame_labels": "true or false",
    "measure": "true or false",
    "keyframes": "a whole number from 1",
    "focus": f"a whole number from 0 to {MOST_FOCUS}",
    "show": f"a list of up to {MOST_FOCUS} frames' indices, where -1 is the newest",
}


class Options(BaseModel):
    """How a scene is encoded and merged."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    retention: float = Field(
        default=1.0, gt=0, le=1, description="Share of visual tokens kept, in (0, 1]."
    )
    method: Method = Field(default="merge3d-plus", description="How tokens are chosen and merged.")
    encoder_retention: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="The scene's budget of encoder work, as a share of its patches, in (0, 1].",
    )
    fit: Literal["pad", "crop"] = Field(
        default="pad",
        description="VG-LLM with portrait frames: pad keeps the whole view, crop the centre.",
    )
    video: Literal["native", "frames"] | None = Field(
        default=None,
        description="Pack a video as the model's own processor does, or send separate frames. "
        "Default: native, where the model has such a way.",
    )
    seed: int = Field(default=0, ge=-(2**63), lt=2**63, description="The seed of randomzip.")
    frame_labels: bool = Field(
        default=False, description="Put 'Frame-0: ', 'Frame-1: ', ... before the frames."
    )
    keyframes: int | None = Field(
        default=None,
        ge=1,
        description="The overview's frames. Default: all that fit, or else 8; 32 if focus is 0.",
    )
    focus: int | None = Field(
        default=None,
        ge=0,
        le=MOST_FOCUS,
        description="Frames that each question chooses. Default: 4 where some would go unseen.",
    )
    show: tuple[int, ...] = Field(
        default=(), max_length=MOST_FOCUS, description="Frames to show whole; -1 is the newest."
    )
    measure: bool | None = Field(
        default=None,
        description="Measure what the question names. Default: true, where the scene has metres.",
    )

    @property
    def needs_3d_scores(self) -> bool:
        return self.method == "visionzip-3d" and self.retention < 1

    @model_validator(mode="before")
    @classmethod
    def _name_unknown(cls, values: Any) -> Any:
        if not isinstance(values, Mapping | cls):
            raise InputError('merge3d must be an object, such as {"retention": 0.1}')
        for name in dict(values):
            if name not in cls.model_fields:
                known = ", ".join(cls.model_fields)
                raise InputError(f"unknown option {name!r:.60}; the options are {known}")
        return values

    @field_validator(*_VALID, mode="wrap")
    @classmethod
    def _name_range(
        cls, value: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        name = str(info.field_name)
        error = InputError(f"{name} must be {_VALID[name]}, not {value!r:.60}")
        if isinstance(value, bool) and name not in (
            "frame_labels",
            "measure",
        ):  # pydantic would read true as 1
            raise error
        if name == "show":  # a form, a query or a flag gives "3,-1"
            items = value if isinstance(value, list | tuple) else [value]
            value = [word for item in items for word in str(item).strip("[]").split(",") if word]
        try:
            return check(value)
        except ValidationError:
            raise error from None

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate, with a one-line `InputError` in place of pydantic's report."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise error.errors()[0]["ctx"]["error"] from None

    @classmethod
    def among(cls, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Those of a command's flags that are options, checked."""
        return cls.parse({k: v for k, v in flags.items() if k in cls.model_fields}).given()

    def given(self) -> dict[str, Any]:
        """The options that were set. The server's defaults fill in the rest."""
        return self.model_dump(exclude_unset=True)

    def only(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        """The options that a form or query held. FastAPI marks the others as set too."""
        return {name: getattr(self, name) for name in Options.model_fields if sent.get(name)}
