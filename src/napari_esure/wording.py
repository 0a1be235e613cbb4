"""Reword the options that a message names, to suit the front end that shows it: the command line, Python or napari.

A message of the library names an option as the command line spells it: "(--keep-outliers leaves them)", or with a
value, "--remove ripple". The command line shows the message as it is. The other front ends pass the message through
`reword`, so that a Python user reads of a keyword argument, and a napari user of a control.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias, get_args, get_origin, get_type_hints

from napari_esure.errors import InputError
from napari_esure.settings import (
    FINDINGS,
    REMOVABLE,
    ReconstructionSettings,
    Settings,
    list_literal_words,
    to_option_words,
)

# A function that returns a front end's name for an option. It is given the option, such as "keep_outliers", and the
# option's value, or None if the message gives none.
NameOption: TypeAlias = Callable[[str, str | None], str]

# The options that are not fields of the settings, but are keyword arguments of the library's functions.
KEYWORD_OPTIONS = (
    "axes",
    "bead",
    "channel",
    "dark",
    "image",
    "mask",
    "noise_from",
    "noise_map",
    "pair",
    "passes",
    "psf",
    "save_psf",
    "shifts",
    "start_from",
    "strength",
)
# The options that only the command line has.
SCRIPT_ONLY_OPTIONS = ("as_stack", "labels_image", "noise_region", "overwrite", "recursive", "reference")

_SETTING_TYPES = get_type_hints(ReconstructionSettings) | get_type_hints(Settings)
_OPTIONS = {*_SETTING_TYPES, *KEYWORD_OPTIONS, *SCRIPT_ONLY_OPTIONS}

# An option stands alone, as a word of the sentence. So "scan--dark.tif", "--dark.tif" and "in/--dark" are file names.
_WORD_END = r"(?=[.,;:)]*(?:\s|$))"
# An option, and the next word if there is one, since that may be its value.
_MENTION = re.compile(rf"(?<![^\s(])--(?P<option>[a-z][a-z-]*){_WORD_END}(?: (?P<word>[a-z][a-z0-9-]*){_WORD_END})?")


def reword(message: str, name_option: NameOption) -> str:
    """Return a message with each option that it mentions named by `name_option`. All other text stays.

    Examples
    --------
    >>> reword("Try --remove ripple on --my-file.", lambda option, value: f"{option}: {value}")
    'Try remove: ripple on --my-file.'
    """

    def reword_mention(mention: re.Match[str]) -> str:
        option = mention["option"].replace("-", "_")
        next_word = mention["word"]
        if option not in _OPTIONS:
            return mention[0]
        if next_word is None or next_word in _list_values(option):
            return name_option(option, next_word)
        return f"{name_option(option, None)} {next_word}"

    return _MENTION.sub(reword_mention, message)


def name_for_python(option: str, value: str | None) -> str:
    """Name an option as the keyword argument that a Python program would pass."""
    if option in SCRIPT_ONLY_OPTIONS:
        return name_for_script_only(option, value)
    if value is not None:
        return f'`{option}="{value}"`'
    if _SETTING_TYPES.get(option) is bool:
        return f"`{option}=True`"
    return f"`{option}`"


@contextmanager
def errors_in_python_words() -> Iterator[None]:
    """Reword an InputError on its way to a Python caller. The error keeps its type and its traceback."""
    try:
        yield
    except InputError as error:
        error.args = (reword(str(error), name_for_python),)
        raise


def name_for_script_only(option: str, value: str | None) -> str:
    """Name an option that a front end does not have, and say that it needs the command line."""
    return f"{' '.join(to_option_words({option: value or True}))} (needs the command line)"


def _list_values(option: str) -> tuple[str, ...]:
    """Return the words that an option takes as its value. Any other word after the option belongs to the sentence."""
    if option == "ignore":
        return FINDINGS  # the names of all that the analysis looks for, such as "outliers" or "motion"
    if option == "remove":
        return REMOVABLE  # the names of the detector faults whose removal can be forced
    hint = _SETTING_TYPES.get(option)
    return get_args(hint) if get_origin(hint) is Literal else list_literal_words(hint)
