import pytest
import torch

import fastproto as fp
from fastproto.training import conv_block
from training.pictures import plain_conv4


@pytest.mark.parametrize(
    ("name", "side", "width", "parameters"),
    [
        ("conv4", 28, 64, 113_088),
        ("conv4", 84, 1600, 113_088),
        ("fc60", 84, 60, 113_088 + 1601 * 60),
        ("resnet7", 28, 256, 2_331_712),
        ("resnet12", 16, 640, 12_424_320),
        ("resnet18", 96, 512, 11_176_512),
        ("resnet18", 8, 512, 11_176_512 - 64 * 3 * (49 - 9)),
    ],
)
def test_backbones_have_the_published_sizes(name, side, width, parameters):
    network = fp.build_backbone(name, 3, (side, side))
    assert sum(weight.numel() for weight in network.parameters()) == parameters
    assert network(torch.rand(2, 3, side, side)).shape == (2, width)


def test_a_size_may_be_one_side():
    assert fp.build_backbone("fc60", 3, 32)(torch.rand(2, 3, 32, 32)).shape == (2, 60)


def conv4_pair(channels, monkeypatch):
    monkeypatch.setattr(conv_block, "_PIXELS_AT_ONCE", 1000)  # several chunks, the last short
    torch.manual_seed(0)
    ours = fp.build_backbone("conv4", channels)
    for block in ours[:4]:  # a negative scale turns the maximum into a minimum
        torch.nn.init.normal_(block.norm.weight)
        torch.nn.init.normal_(block.norm.bias, 0.5)
    return ours, plain_conv4(ours, channels).double()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels", [1, 3])
def test_conv4_is_the_plain_network_to_the_second_derivative(channels, training, monkeypatch):
    ours, plain = conv4_pair(channels, monkeypatch)
    images, results = torch.rand(7, channels, 19, 22, dtype=torch.float64), []
    for network in (ours.double(), plain):
        weights = list(network.train(training).parameters())
        features = network(images)
        first = torch.autograd.grad(features.sin().sum(), weights, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), weights)
        results.append([features, first, second, list(network.buffers())])
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-7)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (200, 5), (0.5, 0), (0, 0)])
def test_the_first_block_is_accurate_in_float32(offset, scale, monkeypatch):
    ours, plain = conv4_pair(3, monkeypatch)
    images = offset + scale * torch.rand(7, 3, 28, 28)
    torch.testing.assert_close(
        ours[0](images), plain[:4](images.double()).float(), rtol=0, atol=1e-4
    )


def test_conv4_has_gradients_for_its_images(monkeypatch):
    ours, plain = conv4_pair(3, monkeypatch)
    images = torch.rand(4, 3, 16, 16, dtype=torch.float64, requires_grad=True)
    grads = [torch.autograd.grad(net(images).sum(), images) for net in (ours.double(), plain)]
    torch.testing.assert_close(*grads)


def test_bad_backbones_are_refused():
    with pytest.raises(ValueError, match="one of"):
        fp.build_backbone("vgg")
    with pytest.raises(ValueError, match="16 pixels a side"):
        fp.build_backbone("conv4", 1, (8, 8))
