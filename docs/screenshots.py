"""Regenerate the tutorial's pictures, by running the napari widgets on the built-in samples.

xvfb-run -a -s '-screen 0 1600x1000x24' python docs/screenshots.py
"""

from pathlib import Path

import numpy as np
from qtpy.QtCore import QEventLoop, QTimer
from skimage.io import imsave

from napari_esure.plugin.launcher import PLUGIN_NAME, open_viewer

IMAGE_FOLDER = Path(__file__).with_name("images")
WINDOW_SIZE = (1280, 720)  # screen pixels: the width and the height of each picture

POLL_INTERVAL_MS = 100  # between checks of whether a widget's work has ended
LAYOUT_DELAY_MS = 500  # for the window to take its new size, before the image is fitted to it
DRAWING_DELAY_MS = 1000  # for the canvas and the plots to be drawn, before a picture is taken

PROFILE_LINE = [[100, 10], [100, 150]]  # the row and column of each end, in the sample with two stains
CALCIUM_CONTRAST_LIMITS = (0, 4)  # in the units of the calcium movie, which is dim
CALCIUM_TRAINING_STEPS = 20  # few, to keep the script quick
TRACE_RADII = (3, 3)  # pixels; of the ellipse around the most active pixel of the calcium movie


def wait(milliseconds):
    """Wait while Qt goes on handling events."""
    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


def run_widget(viewer, widget_name, method_name):
    """Bring a widget to the front, call one of its methods, and return the widget once its work has ended."""
    dock, widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, widget_name)
    dock.raise_()
    getattr(widget, method_name)()
    while widget.runner.busy:
        wait(POLL_INTERVAL_MS)
    return widget


def save_screenshot(viewer, name):
    """Save a picture of the whole window, without its alpha channel."""
    wait(DRAWING_DELAY_MS)
    rgba = viewer.screenshot(canvas_only=False, flash=False)
    imsave(IMAGE_FOLDER / f"{name}.png", rgba[..., :3])


def open_sample(name, theme):
    """Return a new viewer that shows only this sample."""
    viewer = open_viewer([])
    viewer.theme = theme
    viewer.window.resize(*WINDOW_SIZE)
    viewer.layers.clear()
    viewer.open_sample(PLUGIN_NAME, name)
    wait(LAYOUT_DELAY_MS)
    viewer.fit_to_view()
    return viewer


def capture_noise_and_denoise():
    """Save pictures of the Noise widget, and of the Denoise widget with a line profile."""
    viewer = open_sample("two_stains", "dark")
    run_widget(viewer, "Noise", "measure")
    save_screenshot(viewer, "noise")
    widget = run_widget(viewer, "Denoise", "start")
    widget.profile.line_button.click()
    viewer.layers[-1].add_lines(PROFILE_LINE)
    save_screenshot(viewer, "denoise")
    viewer.close()


def capture_trace():
    """Save a picture of a denoised movie, with the trace of its most active spot."""
    viewer = open_sample("calcium", "light")
    viewer.layers[0].contrast_limits = CALCIUM_CONTRAST_LIMITS
    _, widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Denoise")
    widget.advanced.controls["steps"].value = str(CALCIUM_TRAINING_STEPS)
    run_widget(viewer, "Denoise", "start")
    widget.profile.region_button.click()
    activity = viewer.layers["calcium movie denoised"].data.std(axis=0)
    centre = np.unravel_index(activity.argmax(), activity.shape)
    viewer.layers[-1].add_ellipses(np.array([[centre, TRACE_RADII]]))
    save_screenshot(viewer, "trace")
    viewer.close()


if __name__ == "__main__":
    capture_noise_and_denoise()
    capture_trace()
