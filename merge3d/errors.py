"""Faults whose message is meant for the user."""


class InputError(ValueError):
    """The caller's frames, text or options are at fault."""


class CheckpointError(ValueError):
    """The checkpoint cannot be served."""


class InputWarning(UserWarning):
    """Some of the caller's files were left out."""
