"""The errors and warnings that the package raises on purpose."""


class InputError(ValueError):
    """The input or the settings cannot be used. The message names the cause."""


class DenoisingWarning(UserWarning):
    """The work went ahead, but its result needs a second look."""
