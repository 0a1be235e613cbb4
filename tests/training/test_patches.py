import numpy as np
import torch
from scenes import blobs, white

import napari_esure as ne
from napari_esure.analysis.pipeline import analyse_stack
from napari_esure.events import run_task
from napari_esure.losses.additive import SureLoss
from napari_esure.training.patches import Patches, read_training_planes

CPU = torch.device("cpu")


def test_patches_are_drawn_more_often_where_there_is_detail():
    clean = np.concatenate([np.zeros((128, 512)), 100 + 100 * blobs((128, 512), width=2)], 1)
    analyses = run_task(analyse_stack(ne.Stack(white(clean, 10), "YX"), ne.Settings()))
    patches = Patches(run_task(read_training_planes(analyses, [None], SureLoss(), CPU)), analyses, SureLoss(), CPU)
    detailed = patches.draw(400, torch.Generator().manual_seed(0)).y.mean((1, 2, 3)) > 0
    assert 0.7 < detailed.float().mean() < 0.95


def test_a_dim_channel_is_drawn_as_often_as_a_bright_one():
    image = np.stack([white(300 * blobs(), 1), white(10 * blobs(), 10)])
    analyses = run_task(analyse_stack(ne.Stack(image, "CYX"), ne.Settings()), lambda event: None)
    patches = Patches(run_task(read_training_planes(analyses, [None] * 2, SureLoss(), CPU)), analyses, SureLoss(), CPU)
    assert 0.4 < (patches.draw(400, torch.Generator().manual_seed(0)).unit > 5).float().mean() < 0.6
