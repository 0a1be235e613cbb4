"""Sphinx's configuration of the manual: `sphinx-build -W docs site`."""

import os
import subprocess
import sys
from pathlib import Path

from typer.main import get_command

from napari_esure import __version__
from napari_esure.cli import app

project = "napari-esure"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"napari-esure {release}"
html_show_copyright = False
exclude_patterns = ["generated"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
smartquotes = False  # they would turn the two hyphens of an option into a dash
default_role = "literal"  # so that a name in single backquotes in a docstring is shown as code
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types in words
napoleon_use_ivar = True
# Each docstring numbers its references from 1, and not all are cited in its text.
suppress_warnings = ["ref.footnote"]

HELP_WIDTH = 86  # characters


def write_help_pages():
    """Write the help of each command, for `options.md` to include."""
    sections = []
    for name in get_command(app).commands:
        words = [sys.executable, "-m", "napari_esure", name, "--help"]
        environment = {**os.environ, "TERMINAL_WIDTH": str(HELP_WIDTH), "NO_COLOR": "1", "PYTHONUTF8": "1"}
        text = subprocess.run(words, capture_output=True, check=True, encoding="utf-8", env=environment).stdout
        sections.append(f"## {name}\n\n```text\n{text.strip()}\n```\n")
    folder = Path(__file__).with_name("generated")
    folder.mkdir(exist_ok=True)
    (folder / "help.md").write_text("\n".join(sections), encoding="utf-8")


write_help_pages()
