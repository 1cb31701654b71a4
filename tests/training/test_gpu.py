import numpy as np
import pytest
import torch

import fastproto as fp
from fastproto.embedding import feed
from fastproto.training import trainer
from fastproto.training.graphs import Graphed
from training.pictures import patterns, quick_run

pytestmark = pytest.mark.gpu


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def losses(run):
    return [record["loss"] for record in run.metrics]


def test_a_graphed_job_runs_once_a_call_for_shapes_in_any_order():
    total = torch.zeros((), device="cuda")
    graphed = Graphed(lambda values: total.add_((2 * values).sum()))
    calls = [torch.full((1 + number % 3,), float(number), device="cuda") for number in range(30)]
    for values in calls:
        graphed(values)
    assert total == 2 * torch.cat(calls).sum()


@pytest.mark.parametrize(
    "options",
    [{"shots": [1, 2, 3], "episodes": 40}, {"method": "baseline", "epochs": 8}],
    ids=["mixed", "augmented"],
)
def test_graphs_take_the_same_steps_as_eager_mode(options, exact, tmp_path, monkeypatch):
    options = options | {"device": "cuda", "compile": False, "validate_every": 2, "halve_every": 4}
    graphed = quick_run(patterns(), tmp_path / "graphed", **options)
    monkeypatch.setattr(trainer, "Graphed", lambda job: job)
    eager = quick_run(patterns(), tmp_path / "eager", **options)
    np.testing.assert_allclose(losses(graphed), losses(eager), rtol=1e-2, atol=1e-3)


def test_images_that_do_not_fit_are_streamed(monkeypatch):
    images, device = patterns(), torch.device("cuda", 0)
    rows, places = images.rows("test"), torch.tensor([7, 0, 7, 59])
    before = torch.cuda.memory_allocated()
    with monkeypatch.context() as patch:
        patch.setattr(feed, "_DEVICE_SHARE", 0)
        streamed = feed.ImageFeed(images.images, rows, device)
    assert torch.cuda.memory_allocated() <= before
    for source in (streamed, feed.ImageFeed(images.images, rows, device)):
        assert torch.equal(source[places].cpu(), images.images[rows[places]])


def test_a_run_moves_between_devices(exact, tmp_path):
    images, state = patterns(), torch.cuda.get_rng_state()
    for episodes, device in ((6, "cuda"), (12, "cpu"), (18, "cuda")):
        options = {"episodes": episodes, "device": device, "compile": False, "resume": True}
        run = quick_run(images, tmp_path / "run", **options)
    assert [record["step"] for record in run.metrics] == [6, 12, 18]
    assert torch.equal(torch.cuda.get_rng_state(), state)
    features = (fp.extract(run, images, device=device).features for device in ("cuda", "cpu"))
    torch.testing.assert_close(*features, rtol=1e-3, atol=1e-4)
