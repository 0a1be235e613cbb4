import base64
import html
import re

import imagecodecs
import numpy as np
import pytest
from scenes import blobs, white

import napari_esure as ne


@pytest.fixture(scope="module")
def page(denoiser, tmp_path_factory):
    clean = np.zeros((5, 2, 48, 80))
    clean[:, 0, :, :40], clean[:, 1, :, 40:] = 100, 3000
    noisy = white(clean + 50 * blobs((48, 80)), 10)
    stack = ne.Stack(
        noisy, "ZCYX", {"Z": 1.5, "Y": 0.3, "X": 0.3}, ("GFP", "<i>"), extras={"colours": ("#ff0000", None)}
    )
    path = tmp_path_factory.mktemp("report") / "report.html"
    ne.examine(denoiser, stack, passes=1, strength=0.8, context=0).save_report(path)
    return path.read_text("utf-8")


def test_the_composite_has_each_channel_in_its_colour_and_contrast(page):
    before, after = (imagecodecs.png_decode(base64.b64decode(png)) for png in re.findall('base64,(.*?)"', page)[:2])
    assert (after[:, :38].mean((0, 1)).argmax(), after[:, 42:].mean((0, 1)).argmax()) == (0, 1)
    assert np.diff(after[:, :38, 0].astype(int)).std() < np.diff(before[:, :38, 0].astype(int)).std() / 2
    assert "<i>" not in page


def test_it_plots_the_recovery_curves_and_states_the_limits_for_a_paper(page):
    assert page.count("% of the intensity that is kept") == 2
    assert re.search(r"kept on average for spots \S+ pixels wide with a peak of over \S+ \(GFP\)", page)


def test_it_says_where_the_picture_is_and_how_large(page):
    assert "Z = 2 (3 µm), rows 0 to 47, columns 0 to 79" in page
    assert f'style="width: {100 * 5 / (80 * 0.3):.2f}%"><span>5 µm<' in page


def test_it_gives_what_was_chosen_and_what_to_cite(page):
    settings = dict(re.findall("<tr><td>(.*?)<td>([^<]*)", page))
    assert settings.items() >= {"Method": "eSURE", "Noise type": "gaussian", "Steps": "3", "Strength": "0.8"}.items()
    assert "auto" not in settings.values()
    methods = html.unescape(re.search("<blockquote>(.*)</blockquote>", page)[1])
    assert "80% that result" in methods
    cited = re.findall(r"\(([A-Z]\w+)[^()]*, (\d{4})\)", methods)
    assert sorted(cited) == re.findall(r"<li>(\w+) .*?\((\d{4})\)", page)
    assert len(cited) == 3
