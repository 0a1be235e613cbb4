"""Measure how responsive napari stays while the plugin's widgets work.

On one image it times the wait for the first preview, and for Stop. On a stack it finds the longest stall of napari's
event loop in each stage of a run, and times a move of the strength slider.

xvfb-run -a python benchmarks/responsiveness.py [--planes 100]
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict

import napari
import numpy as np
from qtpy.QtCore import QEventLoop, QTimer

from napari_esure.data.sample_images import make_cells
from napari_esure.plugin.launcher import PLUGIN_NAME

TICK_INTERVAL_MS = 5  # of the timer whose late ticks reveal a stall; it is the resolution of the measurement
SETTLING_SECONDS = 2  # for napari to draw a new layer, so that this is not counted against the plugin
IMPORT_REPEATS = 3  # the import of torch is timed this often, and the quickest counts

SAMPLE_SIDE = 512  # pixels; of the single image. The stack's planes are 2 × 2 copies of it.
SAMPLE_OFFSET = 100  # the camera offset of the sample, which is subtracted before Poisson noise is drawn
TRAINING_SECONDS = 10  # on the stack; only the stalls matter, not the quality of the result
STRENGTH_PERCENT = 60  # any value below 100 makes the widget blend the result with the original


def watch(widget, until):
    """Run Qt's event loop until `until()` is true.

    Returns
    -------
    stalls : dict
        The longest gap between two ticks of a timer, as text, by the stage that the widget's progress bar showed.
    seconds : float
        The time that it all took.
    """
    loop = QEventLoop()
    timer = QTimer()
    longest_gaps = defaultdict(float)
    start = time.perf_counter()
    last_tick = start

    def tick():
        nonlocal last_tick
        stage = widget.runner.bar.format().partition(",")[0]  # the time that is left follows the comma
        longest_gaps[stage] = max(longest_gaps[stage], time.perf_counter() - last_tick)
        last_tick = time.perf_counter()
        if until():
            loop.quit()

    timer.timeout.connect(tick)
    timer.start(TICK_INTERVAL_MS)
    loop.exec()
    timer.stop()
    stalls = {stage: f"{1000 * gap:.0f} ms" for stage, gap in longest_gaps.items()}
    return stalls, time.perf_counter() - start


def watch_until_idle(widget):
    """Run Qt's event loop until the widget's work has ended, and return what `watch` does."""
    return watch(widget, until=lambda: not widget.runner.busy)


def add_and_settle(viewer, widget, image):
    """Add an image to the viewer, and give napari time to draw it."""
    viewer.add_image(image)
    settled = time.perf_counter() + SETTLING_SECONDS
    watch(widget, until=lambda: time.perf_counter() > settled)


def time_torch_import():
    """Return the seconds that a new process takes to import torch, which no first preview can come before."""
    script = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(IMPORT_REPEATS))


def time_preview_and_stop(viewer, denoise_widget, import_seconds):
    """Print the wait from a click on Denoise to the first preview, and from a click on Stop to the end of the work."""
    add_and_settle(viewer, denoise_widget, make_cells(SAMPLE_SIDE).noisy.data)
    waits = {}
    clicked = time.perf_counter()

    def note_first_drawing(_):
        has_preview = len(viewer.layers) == 2
        if has_preview:
            arrangement = "side by side" if viewer.canvas.grid.enabled else "in place"
            waits.setdefault(arrangement, time.perf_counter() - clicked)

    viewer.window._qt_viewer.canvas.events.draw.connect(note_first_drawing, position="last")
    denoise_widget.start()
    watch(denoise_widget, until=lambda: "side by side" in waits)
    for arrangement, wait in waits.items():
        print(f"first preview drawn {arrangement}: {wait:.1f} s, {wait / import_seconds:.1f} times the import of torch")

    watch(denoise_widget, until=lambda: denoise_widget.session.denoiser)
    denoise_widget.runner.stop()
    _, seconds = watch_until_idle(denoise_widget)
    print(f"Stop: {seconds:.2f} s")


def time_stalls(viewer, noise_widget, denoise_widget, plane_count):
    """Print the longest stalls while a stack is measured and denoised, and the time that the strength slider takes."""
    scene = np.tile(make_cells(SAMPLE_SIDE).clean - SAMPLE_OFFSET, (2, 2))
    rng = np.random.default_rng(0)
    stack = np.stack([rng.poisson(scene).astype(np.uint16) for _ in range(plane_count)])
    add_and_settle(viewer, denoise_widget, stack)

    noise_widget.measure()
    stalls, _ = watch_until_idle(noise_widget)
    print("Noise:", stalls)

    denoise_widget.advanced.controls["time"].value = str(TRAINING_SECONDS)
    denoise_widget.start()
    stalls, _ = watch_until_idle(denoise_widget)
    print("Denoise:", stalls)

    start = time.perf_counter()
    denoise_widget.slider.setValue(STRENGTH_PERCENT)
    print(f"Strength: {1000 * (time.perf_counter() - start):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--planes", type=int, default=100)
    args = parser.parse_args()
    import_seconds = time_torch_import()
    viewer = napari.Viewer()
    _, noise_widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Noise", tabify=True)
    _, denoise_widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "Denoise", tabify=True)
    time_preview_and_stop(viewer, denoise_widget, import_seconds)
    viewer.layers.clear()
    time_stalls(viewer, noise_widget, denoise_widget, args.planes)
    viewer.close()


if __name__ == "__main__":
    main()
