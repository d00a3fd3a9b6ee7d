"""Terms that every part shares, apart from `options` so that the encoders need no pydantic."""

import math
from fractions import Fraction
from typing import Literal, get_args

Method = Literal["merge3d", "visionzip-2d", "visionzip-3d", "randomzip", "merge3d-plus"]
METHODS: tuple[Method, ...] = get_args(Method)
Fit = Literal["pad", "crop"]


class InputError(ValueError):
    """The caller's frames, text or options are at fault. The message is meant for them."""


def kept_count(total: int, retention: float) -> int:
    """K = max(1, floor(r N)), on the decimal that was typed: 0.29 of 100 is 29, not 28."""
    return max(1, math.floor(Fraction(str(retention)) * total))
