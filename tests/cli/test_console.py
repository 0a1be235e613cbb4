import sys

import pytest

from napari_esure.cli.console import exit_on_error, show_task
from napari_esure.events import Notice, Progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_log_file_only_the_notices(capsys, monkeypatch, is_terminal):
    def work():
        yield Progress("Training", 0.5)
        yield Notice("Use --keep-outliers.", warning=True)
        return 7

    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with exit_on_error():
        assert show_task(work()) == 7
    written = capsys.readouterr().err
    if is_terminal:
        assert "\rWarning: Use --keep-outliers.\n" in written
        assert "Training  50%|" in written
    else:
        assert written == "Warning: Use --keep-outliers.\n"
