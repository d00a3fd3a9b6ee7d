"""Faults whose message is meant for the user."""

import errno

FULL_DISK = errno.ENOSPC, errno.EDQUOT, errno.EFBIG  # which no input is to blame for


class InputError(ValueError):
    """The caller's frames, text or options are at fault."""


class NameTakenError(InputError):
    """The client was asked to store a scene under a name that one has already."""


class CheckpointError(ValueError):
    """The checkpoint cannot be served."""


class InputWarning(UserWarning):
    """Some of the caller's files were left out."""


class UnknownSceneError(LookupError):
    def __init__(self) -> None:
        super().__init__("no such scene: it was deleted, evicted or never stored here")


class ConflictError(Exception):
    """A write contradicts what is stored, as a second scene of one name would."""


class KeyReusedError(Exception):
    """An idempotency key came again, with another request."""


class DamagedSceneError(Exception):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the scene's file is damaged ({cause}): delete it, and store it again")


class BusyError(Exception):
    """Nothing is wrong with the request, which may well succeed if it is sent again."""


class NotFoundError(InputError):
    """The scene does not show a thing, or cannot measure it."""
