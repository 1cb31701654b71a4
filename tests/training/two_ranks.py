"""What each process of test_torchrun.py does. It saves what it found in the folder given."""

import os
import sys
from pathlib import Path

import pytest
import torch

import fastproto as fp
from fastproto.cli import app
from training.pictures import patterns, quick_run


def linear(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 4, bias=False))


def measure(model, images):
    bank = fp.extract(model, images, batch_size=7, device="cpu")
    stats, result = fp.class_stats(bank.select("train")), fp.evaluate(bank, episodes=101)
    return {
        "features": bank.features,
        "stats": [
            torch.as_tensor(getattr(stats, n)) for n in ("means", "between", "within", "total")
        ],
        "episodes": torch.from_numpy(result.per_episode),
    }


def main(folder, rank):
    images = patterns()
    # The modules start out different, and each rank sees other episodes.
    quick_run(images, folder / "once", backbone=linear(seed=rank), episodes=1)
    for name, lengths in (("whole", [2]), ("parts", [1, 2])):
        for epochs in lengths:
            options = {"method": "baseline", "epochs": epochs, "batch_size": 8, "resume": True}
            run = quick_run(images, folder / name, **options)
    with pytest.raises(FileExistsError):
        quick_run(images, folder / "whole")
    with fp.spread():
        torch.save(measure(run, images), folder / f"rank{rank}.pt")
    arguments = [folder / "whole", folder / "set.npz", "--out", folder / "features.npz"]
    app(["extract", *map(str, arguments), "--device", "cpu"], standalone_mode=False)
    table = ["--episodes", "50", "--device", "cpu", "--csv", str(folder / "curve.csv")]
    app(["evaluate", str(folder / "features.npz"), *table])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
