"""Errors, sorted by what the caller should do. Every message gives the cause and the remedy."""


class DraGpuError(Exception):
    """An expected failure. Its message is for a person and is shown without a traceback."""


class InputError(DraGpuError):
    """What the user wrote is wrong, so trying again cannot help."""


class TemporaryError(DraGpuError):
    """Waiting, or an operator's repair, can cure this, so try again."""
