import numpy as np
import pytest
import torch
from scenes import blobs, white

import napari_esure as ne
from napari_esure.networks import model
from napari_esure.networks.orientations import ORIENTATIONS, orient, undo_orientation

SQUARE = torch.arange(9.0).view(1, 3, 3)


@pytest.mark.parametrize("number", range(ORIENTATIONS))
def test_a_number_on_the_device_turns_as_a_plain_one_does(number):
    turned = orient(SQUARE, torch.tensor([number]))
    assert turned.equal(orient(SQUARE, number))
    assert undo_orientation(turned, torch.tensor([number])).equal(SQUARE)


def test_training_takes_every_orientation(monkeypatch):
    seen = []
    monkeypatch.setattr(model, "orient", lambda images, each: seen.append(each) or orient(images, each))
    ne.train(white(100 * blobs((64, 64)), 10), steps=30, batch=1)
    assert len(np.unique([each.item() for each in seen if torch.is_tensor(each)])) == ORIENTATIONS
