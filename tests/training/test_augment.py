import numpy as np
import torch
from PIL import Image, ImageEnhance

from fastproto.training import augment


def test_each_image_gets_its_own_window_and_flip():
    torch.manual_seed(0)
    ramp = (torch.arange(32) + 0.5) / 32
    places = torch.stack(torch.meshgrid(ramp, ramp, indexing="ij")).expand(4000, 2, 32, 32)
    crops = augment.crop_and_flip(places)
    height = (crops[:, 0, 24, 0] - crops[:, 0, 8, 0]) * 2
    width = (crops[:, 1, 0, 24] - crops[:, 1, 0, 8]) * 2
    area, ratio = height * width.abs(), height / width.abs()
    assert 0.079 < area.min() < 0.09
    assert 0.95 < area.max() < 1.001
    assert 0.749 < ratio.min() < 0.76
    assert 1.32 < ratio.max() < 1.334
    assert abs((width < 0).float().mean() - 0.5) < 0.03
    centres = crops[:, :, 15:17, 15:17].mean((2, 3))
    assert ((centres - 0.5).abs() + torch.stack([height, width.abs()], 1) / 2).max() < 0.501
    assert (centres.mean(0) - 0.5).abs().max() < 0.01
    assert centres.std(0).min() > 0.05


def test_jitter_is_pillows():
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
    torch.manual_seed(0)
    factors = 0.6 + 0.8 * torch.rand(3, 6)
    torch.manual_seed(0)
    found = augment.jitter(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255) * 255
    steps = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    for before, after, own in zip(pixels, found, factors.T.tolist(), strict=True):
        image = Image.fromarray(before)
        for step, factor in zip(steps, own, strict=True):
            image = step(image).enhance(factor)
        # Pillow rounds down after each of the three steps.
        np.testing.assert_allclose(after.permute(1, 2, 0), image, atol=4)
