"""The errors and warnings that the package raises on purpose."""


class InputError(ValueError):
    """The input or the settings cannot be used. The message names the cause."""


class DenoisingWarning(UserWarning):
    """The work went ahead, but its result needs a second look."""


def describe_failure(error: BaseException) -> str:
    """Return the reason why some work failed, whether the package raised the error on purpose or not."""
    return str(error) if isinstance(error, InputError | FloatingPointError) else describe_error(error)


def describe_error(error: BaseException) -> str:
    """Describe another library's error in a few words, with no guess at whose fault it is."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}".rstrip(": .")
