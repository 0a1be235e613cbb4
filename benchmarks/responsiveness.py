"""The longest stall of napari's event loop in each stage of a run, and the wait for a preview and for Stop.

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

from napari_esure.data.sample_images import cells
from napari_esure.plugin.launcher import PLUGIN


def watch(widget, until):
    """The longest gap between the ticks of a 5 ms timer, by stage; and the time that it all took."""
    loop, timer, stalls = QEventLoop(), QTimer(), defaultdict(float)
    start = last = time.perf_counter()

    def tick():
        nonlocal last
        stage = widget.runner.bar.format().partition(",")[0]
        stalls[stage] = max(stalls[stage], time.perf_counter() - last)
        last = time.perf_counter()
        if until():
            loop.quit()

    timer.timeout.connect(tick)
    timer.start(5)
    loop.exec()
    timer.stop()
    return {stage: f"{1000 * gap:.0f} ms" for stage, gap in stalls.items()}, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--planes", type=int, default=100)
    args = parser.parse_args()
    timing = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"
    torch_import = min(float(subprocess.check_output([sys.executable, "-c", timing])) for _ in range(3))
    viewer = napari.Viewer()
    noise, train = (viewer.window.add_plugin_dock_widget(PLUGIN, name, tabify=True)[1] for name in ("Noise", "Denoise"))

    viewer.add_image(cells(512).noisy.data)
    shown = time.perf_counter()
    watch(train, lambda: time.perf_counter() > shown + 2)
    drawn, pressed = {}, time.perf_counter()

    def note(_):
        if len(viewer.layers) == 2:
            drawn.setdefault(
                "side by side" if viewer.canvas.grid.enabled else "in place", time.perf_counter() - pressed
            )

    viewer.window._qt_viewer.canvas.events.draw.connect(note, position="last")
    train.start()
    watch(train, lambda: "side by side" in drawn)
    for place, wait in drawn.items():
        print(f"first preview drawn {place}: {wait:.1f} s, {wait / torch_import:.1f} times the import of torch")
    watch(train, lambda: train.session.denoiser)
    train.runner.stop()
    print(f"Stop: {watch(train, lambda: not train.runner.busy)[1]:.2f} s")
    viewer.layers.clear()

    scene, rng = np.tile(cells(512).clean - 100, (2, 2)), np.random.default_rng(0)
    viewer.add_image(np.stack([rng.poisson(scene).astype(np.uint16) for _ in range(args.planes)]))
    shown = time.perf_counter()
    watch(train, lambda: time.perf_counter() > shown + 2)
    noise.measure()
    print("Noise:", watch(noise, lambda: not noise.runner.busy)[0])
    train.advanced.controls["time"].value = "10"
    train.start()
    print("Denoise:", watch(train, lambda: not train.runner.busy)[0])
    start = time.perf_counter()
    train.slider.setValue(60)
    print(f"Strength: {1000 * (time.perf_counter() - start):.0f} ms")
    viewer.close()


if __name__ == "__main__":
    main()
