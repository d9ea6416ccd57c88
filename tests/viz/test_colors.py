"""Devices' colours can be told apart, and written on."""

import itertools

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from meshsim.viz import device_color
from meshsim.viz.colors import EMPTY, FAINT, ink_on

SRGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)
# Machado, Oliveira and Fernandes (2009), at full severity.
VISION = {
    "normal": np.eye(3),
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
}


def xyz(color, vision="normal"):
    rgb = np.array(to_rgb(color))
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    return SRGB_TO_XYZ @ np.clip(VISION[vision] @ linear, 0, 1)


def lab(color, vision="normal"):
    share = xyz(color, vision) / SRGB_TO_XYZ.sum(axis=1)
    x, y, z = np.where(share > 0.008856, np.cbrt(share), 7.787 * share + 16 / 116)
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def ciede2000(first, second):
    """The difference of CIELAB colours, by row. About 2 is the least that can be seen."""
    lightness, a, b = np.array([first, second]).T
    chroma = np.hypot(a, b).mean(axis=-1, keepdims=True)
    z = a * (1.5 - 0.5 * np.sqrt(chroma**7 / (chroma**7 + 25**7))) + 1j * b
    turn = np.angle(z[:, 1] / z[:, 0])
    hue = np.degrees(np.angle(z[:, 0]) + turn / 2) % 360
    chroma = abs(z).mean(axis=-1)
    grey = (lightness.mean(axis=-1) - 50) ** 2
    waves = np.cos(np.radians([hue - 30, 2 * hue, 3 * hue + 6, 4 * hue - 63]))
    hue_weight = 1 + 0.015 * chroma * (1 + [-0.17, 0.24, 0.32, -0.2] @ waves)
    by_lightness = np.diff(lightness)[:, 0] / (1 + 0.015 * grey / np.sqrt(20 + grey))
    by_chroma = np.diff(abs(z))[:, 0] / (1 + 0.045 * chroma)
    by_hue = 2 * np.sqrt(abs(z).prod(axis=-1)) * np.sin(turn / 2) / hue_weight
    blue = np.sin(np.radians(60 * np.exp(-(((hue - 275) / 25) ** 2))))
    rotation = -2 * np.sqrt(chroma**7 / (chroma**7 + 25**7)) * blue
    return np.sqrt(by_lightness**2 + by_chroma**2 + by_hue**2 + rotation * by_chroma * by_hue)


def least_difference(pairs):
    return ciede2000(*zip(*pairs, strict=True)).min()


def test_the_measure_gives_sharma_wu_and_dalals_figures():
    first = [(50, 2.6772, -79.7751), (50, 2.5, 0)]
    second = [(50, 0, -82.7485), (73, 25, -18)]
    assert ciede2000(first, second) == pytest.approx([2.0425, 27.1492], abs=1e-4)


@pytest.mark.parametrize(
    ("devices", "vision", "least"),
    [(32, "normal", 14.9), (64, "normal", 12), (16, "deuteranopia", 9), (16, "protanopia", 9)],
)
def test_every_two_devices_differ(devices, vision, least):
    colors = [lab(device_color(rank), vision) for rank in range(devices)]
    assert least_difference(itertools.combinations(colors, 2)) > least


def test_no_device_looks_empty_or_idle():
    devices = [lab(device_color(rank)) for rank in range(8, 64)]
    assert least_difference(itertools.product(devices, map(lab, ["white", EMPTY, FAINT]))) > 12


def test_a_label_on_any_device_has_the_contrast_that_wcag_asks_for():
    for color in map(device_color, range(64)):
        darker, lighter = sorted(xyz(each)[1] for each in (color, ink_on(color)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, color


def test_the_released_colours_stay():
    released = "#332288 #88CCEE #CC6677 #DDCC77 #117733 #AA4499 #44AA99 #882255"
    assert [device_color(rank) for rank in range(8)] == released.split()
