"""Regenerate the tutorial's pictures from the built-in samples.

xvfb-run -a -s '-screen 0 1600x1000x24' python docs/screenshots.py
"""

from pathlib import Path

from qtpy.QtTest import QTest
from skimage.io import imsave

from napari_esure.plugin.launcher import PLUGIN, open_viewer

IMAGES = Path(__file__).with_name("images")


def main():
    IMAGES.mkdir(exist_ok=True)
    viewer = open_viewer([])
    viewer.window.resize(1280, 720)
    viewer.layers[0].contrast_limits = (96, 124)
    QTest.qWait(500)
    viewer.fit_to_view()
    for name, action in (("Noise", "measure"), ("Train", "start")):
        dock, widget = viewer.window.add_plugin_dock_widget(PLUGIN, name)
        dock.raise_()
        getattr(widget, action)()
        while widget.runner.busy:
            QTest.qWait(100)
        QTest.qWait(500)
        imsave(IMAGES / f"{name.lower()}.png", viewer.screenshot(canvas_only=False, flash=False)[..., :3])
    viewer.close()


if __name__ == "__main__":
    main()
