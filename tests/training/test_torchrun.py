import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fastproto as fp
from training.pictures import assert_same_run, floats, patterns
from training.two_ranks import linear, measure


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where two gloo ranks have run two_ranks.py."""
    folder = tmp_path_factory.mktemp("ranks")
    patterns().save(folder / "set.npz")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    loopback = "lo" if sys.platform == "linux" else "lo0"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "-m",
            "training.two_ranks",
            folder,
        ],
        env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback},
        check=True,
        timeout=300,
    )
    return folder


@pytest.mark.parametrize("rank", [0, 1])
def test_features_statistics_and_episodes_match_one_process(folder, rank):
    found, expected = torch.load(folder / f"rank{rank}.pt"), measure(folder / "whole", patterns())
    torch.testing.assert_close(found["features"], expected["features"])
    torch.testing.assert_close(found["stats"], expected["stats"])
    assert torch.equal(found["episodes"], expected["episodes"])


def test_the_command_writes_the_whole_bank_once(folder):
    expected = fp.extract(folder / "whole", patterns(), device="cpu").features
    torch.testing.assert_close(fp.load(folder / "features.npz").features, expected)


def test_the_evaluate_command_matches_one_process(folder):
    fp.evaluate(folder / "features.npz", episodes=50, interval="fresh").to_csv(folder / "alone.csv")
    assert (folder / "curve.csv").read_text() == (folder / "alone.csv").read_text()


def test_a_step_averages_the_gradients_of_both_ranks_episodes(folder):
    images, network = patterns(), linear(seed=0)
    labels = images.labels[images.rows("train")]
    for rows in fp.EpisodeSampler(labels, ways=3, shots=2, queries=2, episodes=2):
        support, query = network(floats(images)[rows]).split(6)
        logits = -torch.cdist(query, support.view(3, 2, -1).mean(1)).square()
        (F.cross_entropy(logits, torch.arange(6) // 2) / 2).backward()
    momentum = torch.load(folder / "once" / "last.pt")["optimizer"][0]["exp_avg"]
    torch.testing.assert_close(momentum / 0.1, network[1].weight.grad)


def test_ranks_share_an_epoch_and_resume_to_the_same_bits(folder):
    assert [record["step"] for record in fp.load_run(folder / "whole").metrics] == [6, 12]
    assert_same_run(folder / "parts", folder / "whole")
    with pytest.raises(ValueError, match="ranks=2, not 1"):
        fp.train(patterns(), folder / "whole", resume=True)
