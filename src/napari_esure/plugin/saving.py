"""The Save result button of the napari widgets, which asks for a file and writes the results in the background.

A source is one of the images that a run began with. A snapshot is an image's layers as they are at one moment, which
the background thread can read while the user goes on working. `Launch` is the widget's function that starts such work.
"""

from pathlib import Path

from qtpy.QtWidgets import QPushButton

from napari_esure.plugin import work
from napari_esure.plugin.dialogs import ask_to_save
from napari_esure.plugin.results import Results
from napari_esure.plugin.sources import take_snapshot
from napari_esure.plugin.work import Launch

# The types of file that the dialog offers. The first is the default.
RESULT_FILE_TYPES = (
    "TIFF (*.tif)",
    "OME-TIFF (*.ome.tif)",
    "OME-Zarr (*.ome.zarr)",
    "NumPy (*.npy)",
    "MRC (*.mrc)",
    "NIfTI (*.nii.gz *.nii)",
)


class SaveResultButton(QPushButton):
    """The button that saves the results of the latest run, as their layers hold them now."""

    def __init__(self, results: Results, launch: Launch) -> None:
        super().__init__("Save result…")
        self._results = results
        self._launch = launch
        self.setToolTip("Save the result with all its channels, its axes and its calibration.")
        self.clicked.connect(self._ask_for_path)

    def refresh(self, *, is_idle: bool) -> None:
        """Enable the button if there is a result and no work runs."""
        self.setEnabled(self._results.has_layers and is_idle)

    def save(self, path: Path) -> None:
        """Begin to write the result to `path`. Several results are written beside it, under their layers' names."""
        sources = self._results.sources
        layers_by_source = [self._results.get_result_layers(source) for source in sources]
        snapshots = [take_snapshot(layers) for layers in layers_by_source if layers]
        # A run that was stopped has fewer results than sources. The files are named by the number of sources, as they
        # would be after a whole run, and the user is told how many are missing.
        self._launch(lambda: work.save_results(snapshots, path, source_count=len(sources)))

    def _ask_for_path(self) -> None:
        stem = work.to_safe_file_name(self._results.sources[0].name)
        # The suffix is that of the default type. If the user chooses another type, `ask_to_save` changes it to suit.
        suggestion = f"{stem}_restored.tif"
        if path := ask_to_save(self, "Save the result", suggestion, ";;".join(RESULT_FILE_TYPES)):
            self.save(path)
