"""Adapt the command functions to Typer, the library that parses the command line.

Typer makes an option of each parameter of a function. Commands share dozens of options, so they take them in groups
instead, each a dataclass. The `command` decorator shows Typer a parameter for each field, and rebuilds the groups.
"""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, get_type_hints

from typer.core import TyperCommand

from napari_esure.cli.console import exit_on_error, show_debug_log
from napari_esure.cli.options import Verbose, make_option
from napari_esure.settings import OPTICS_SETTINGS, NoiseSettings, list_literal_words, list_tuple_members, to_option_name

# The heading under which --help lists a setting. Those that are not named here go under "Noise" or "Training".
HELP_PANELS = {
    "context": "Movies",
    "register": "Movies",
    "coils": "k-space",
    "offset": "Noise",
    "iterations": "Solver",
    "regulariser": "Solver",
    **dict.fromkeys([*OPTICS_SETTINGS, "pixel_size", "z_step"], "Deconvolution"),
}
NUMBERS_PATTERN = re.compile(r"-?\d[\d.,]*")  # an argument that is a number, or several with commas between them


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter into an option per field, add --verbose, and turn errors into exit statuses."""
    hints = get_type_hints(function, include_extras=True)
    groups: dict[str, Any] = {name: hint for name, hint in hints.items() if is_dataclass(hint)}
    parameters = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name in groups:
            parameters += _expand_group(groups[name])
        else:
            parameters.append(_make_parameter(name, parameter.default, hints[name]))
    parameters.append(_make_parameter("verbose", default=False, annotation=Verbose))

    @functools.wraps(function)
    def run(verbose: bool, **arguments: Any) -> None:
        log = show_debug_log() if verbose else nullcontext()
        with exit_on_error(), log:
            for name, group in groups.items():
                values = {field.name: arguments.pop(field.name) for field in fields(group)}
                arguments[name] = group(**values)
            function(**arguments)

    # Typer reads these two to learn what the command takes.
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _make_parameter(name: str, default: Any, annotation: Any) -> inspect.Parameter:
    """Make a keyword-only parameter, since only those may be in any order, with or without defaults."""
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _expand_group(group: Any) -> list[inspect.Parameter]:
    """Return a parameter for each field of a dataclass."""
    hints = get_type_hints(group, include_extras=True)
    parameters = []
    for field in fields(group):
        annotation = hints[field.name]
        if field.metadata:  # one of the library's settings, which has a help text but knows nothing of Typer
            annotation = _annotate_setting(field.name, annotation, field.metadata["help"])
        parameters.append(_make_parameter(field.name, field.default, annotation))
    return parameters


def _annotate_setting(name: str, hint: Any, help: str) -> Any:
    """Return the annotation from which Typer makes a setting's option."""
    default_panel = "Noise" if hasattr(NoiseSettings, name) else "Training"
    option = functools.partial(make_option, HELP_PANELS.get(name, default_panel), help, to_option_name(name))
    words = list_literal_words(hint)
    if words:  # it takes a number, or one of these words
        return Annotated[str | None, option(parser=_parse_number_or_word, metavar="|".join(["FLOAT", *words]))]
    if ... in list_tuple_members(hint):  # as in `tuple[float, ...]`: any number of values, such as one for each channel
        return Annotated[list[float] | None, option()]
    return Annotated[hint, option()]


def _parse_number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.lower()  # the settings check that it is one of their words


class NumberListCommand(TyperCommand):
    """A command whose repeatable options take all the numbers that follow them, as in ``--wavelength 460 520``."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Rewrite such a list as Typer expects it, ``--wavelength 460 --wavelength 520``, and then parse as usual."""
        list_options = {name for parameter in self.params if parameter.multiple for name in parameter.opts}
        rewritten: list[str] = []
        current_option = None  # the repeatable option that any numbers now belong to
        for word in _split_assignments(args, list_options):
            if current_option is not None and NUMBERS_PATTERN.fullmatch(word):
                for number in filter(None, word.split(",")):
                    if rewritten[-1] != current_option:
                        rewritten.append(current_option)
                    rewritten.append(number)
            else:
                current_option = word if word in list_options else None
                rewritten.append(word)
        return super().parse_args(ctx, rewritten)


def _split_assignments(args: list[str], options: set[str]) -> list[str]:
    """Split ``--option=value`` into two words, for these options only."""
    words = []
    for argument in args:
        name, _, _ = argument.partition("=")
        if name in options:
            words += argument.split("=", 1)
        else:
            words.append(argument)
    return words
