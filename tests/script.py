from typer.testing import CliRunner

from napari_esure.cli import app
from napari_esure.workflows import journal
from napari_esure.workflows.summary.writing import CSV_NAME, HTML_NAME


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def visible(folder):
    """List what a folder holds besides the journal and the summary, which every batch writes."""
    return sorted(path.name for path in folder.iterdir() if not path.name.endswith((journal.NAME, CSV_NAME, HTML_NAME)))
