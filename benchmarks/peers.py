"""The peers of speed.py, as a process of their own: `peers.py IN.npy OUT.npy [NOISE2VOID_EPOCHS]`."""

import sys
import tempfile

import numpy as np


def anscombe_bm3d(image):
    """With the closed-form unbiased inverse of Mäkitalo and Foi."""
    import bm3d
    from scipy import ndimage

    detail = np.diff(np.diff(image, 2, axis=0), 2, axis=1).ravel() ** 2 / 36
    mean = ndimage.uniform_filter(image, 5)[1:-1, 1:-1].ravel()
    groups = np.array_split(np.argsort(mean)[: int(0.995 * mean.size)], 24)
    means, variances = np.array([(mean[group].mean(), detail[group].mean()) for group in groups]).T
    gain, intercept = np.polyfit(means, variances, 1, w=1 / (variances + variances.mean() / 20))
    shift = intercept / gain**2
    d = bm3d.bm3d(2 * np.sqrt((image / gain + shift + 3 / 8).clip(0)), 1.0).clip(1.23)
    return gain * (np.polyval([5 / 8 * 1.5**0.5, -11 / 8, 1.5**0.5 / 4, -1 / 8], 1 / d) + d**2 / 4 - shift)


def noise2void(image, epochs):
    """With the settings of CAREamics' napari plugin."""
    from careamics import CAREamist
    from careamics.config import create_advanced_n2v_config

    config = create_advanced_n2v_config(
        "speed", "array", "YX", (64, 64), 16, num_epochs=epochs, num_steps=100, num_workers=0, seed=1
    )
    with tempfile.TemporaryDirectory() as folder:
        careamist = CAREamist(config, work_dir=folder, enable_progress_bar=False)
        careamist.train(train_data=image)
        return careamist.predict(image)[0][0].squeeze()


if __name__ == "__main__":
    source, target, *epochs = sys.argv[1:]
    noisy = np.load(source)
    np.save(
        target, noise2void(noisy.astype(np.float32), int(epochs[0])) if epochs else anscombe_bm3d(noisy.astype(float))
    )
