import ast
import re
from pathlib import Path

import numpy as np
import pytest

import napari_esure as ne
from napari_esure.events import Notice, run_task
from napari_esure.wording import reword


def bracket(option, value):
    return f"[{option}]" if value is None else f"[{option} {value}]"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("filled (--keep-outliers leaves them).", "filled ([keep_outliers] leaves them)."),
        ("(to take out: --remove ripple)", "(to take out: [remove ripple])"),
        ("Set it (--noise rician).", "Set it ([noise rician])."),
        ("--noise-from or --sigma would settle it", "[noise_from] or [sigma] would settle it"),
        ("Give --psf, --bead, or --microscope too.", "Give [psf], [bead], or [microscope] too."),
    ],
)
def test_options_and_their_values_are_reworded(message, expected):
    assert reword(message, bracket) == expected


@pytest.mark.parametrize("name", ["scan--dark.tif", "--dark.tif", "in/--dark", "--dark/a.tif", "--darker", "--dark_2"])
def test_a_file_name_stays_text(name):
    assert reword(f"{name} exists. Use --overwrite.", bracket) == f"{name} exists. Use [overwrite]."


def strings_in(file):
    """Return the strings in a module's code, less the docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [value for value in constants if isinstance(value, str)]


def test_every_option_that_the_library_mentions_is_known():
    package = Path(ne.__file__).parent
    files = [file for file in package.rglob("*.py") if file.parent.name != "cli"]
    strings = [string for file in files for string in strings_in(file)]
    mentioned = set(re.findall(r"[ (](--[a-z][a-z-]+)", " ".join(strings)))
    assert "--keep-outliers" in mentioned
    assert [option for option in mentioned if reword(option, bracket) == option] == []


def test_a_warning_in_python_names_keyword_arguments():
    work = (notice for notice in [Notice("Try --keep-outliers, --remove ripple or --as-stack.", warning=True)])
    with pytest.warns(ne.DenoisingWarning) as caught:
        run_task(work)
    expected = 'Try `keep_outliers=True`, `remove="ripple"` or --as-stack (needs the command line).'
    assert str(caught[0].message) == expected


def test_an_error_in_python_names_keyword_arguments(noisy):
    with pytest.raises(ne.InputError, match=r"second exposure \(`pair`\) or an axis of repeats \(`repeats`\)"):
        ne.denoise(noisy, merge=True)
    with pytest.raises(ne.InputError, match="`psf`, `bead`"):
        ne.reconstruct(np.ones((32, 32)))
