"""The commands on feature files, and the plots and tables that they write."""

import csv
import json
import shlex
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import make_bank
from typer.testing import CliRunner

import fastproto as fp
from fastproto.cli import app
from fastproto.utils.progress import watched_by

BANK = make_bank(4, 20, 6).double()
NAMES = ["=1+1", "<b>[red]", "$\\oops$", "_plain"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(BANK.flatten(0, 1).numpy()).assign(label=np.repeat(NAMES, 20))
    frame.to_csv("bank.csv")
    frame[:62].to_csv("small.csv")
    np.save("base.npy", make_bank(5, 9, 6, seed=1).flatten(0, 1))
    np.save("base_labels.npy", np.arange(45) // 9)
    plt.switch_backend("agg")
    yield
    plt.close("all")


def run(line):
    return CliRunner().invoke(app, line.split())


def test_json_is_the_python_result_with_versions():
    options = "--shots 1-2,5 --ways 3 --episodes 50 --seed 4 --device cpu --transform est+l2 --json"
    printed = json.loads(
        run(f"evaluate bank.csv --base base.npy --base-labels base_labels.npy {options}").stdout
    )
    base = ("base.npy", "base_labels.npy")
    result = fp.evaluate(
        BANK,
        shots=[1, 2, 5],
        ways=3,
        episodes=50,
        seed=4,
        transform="est+l2",
        base=base,
        interval="fresh",
    )
    assert result.to_dict().items() <= printed.items()
    assert printed["versions"]["fastproto"] == fp.__version__


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("evaluate --ways all --head ridge", "4 of 4 classes"),
        ("compare --methods none,l2+logistic,episode-lda(shrinkage=2)", "* best"),
        ("diagnose --transform l2", "variance ratio"),
    ],
)
def test_commands_print_plot_and_write_csv(tmp_path, command, expected):
    done = run(f"{command} bank.csv --episodes 20 --shots 1,3 --plot out.png --csv out.csv")
    assert done.exit_code == 0, done.output
    assert expected in done.stdout
    assert "80 rows of 6 features in 4 classes" in done.stdout
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert set(pd.read_csv("out.csv").shots) == {1, 3}


def test_bare_commands_lead_with_all_classes_and_end_with_what_to_deploy():
    bank, line = make_bank(12, 20, 6), "--episodes 60 --device cpu"
    fp.FeatureBank(bank).save("my bank.npz")
    np.save("many.npy", bank)
    options = {"ways": "all", "episodes": 60, "interval": "fresh"}
    whole, usual = fp.evaluate(bank, **options), fp.evaluate(bank, episodes=60, interval="fresh")
    printed = json.loads(run(f"evaluate many.npy {line} --json").stdout)
    assert usual.to_dict().items() <= printed.items()
    assert printed["all_classes"] == whole.to_dict()
    text = run(f"evaluate many.npy {line} --csv out.csv").stdout
    (row,) = [each.split() for each in text.splitlines() if each.startswith("10 ")]
    assert [row[1], row[-3]] == [f"{100 * each.accuracy[-1]:.2f}" for each in (whole, usual)]
    figures = pd.read_csv("out.csv")[["accuracy", "all_classes_accuracy"]]
    assert_allclose(figures.T, [usual.accuracy, whole.accuracy])
    assert "all_classes" not in run(f"evaluate many.npy {line} --ways 5 --json").stdout

    done = CliRunner().invoke(app, ["compare", "my bank.npz", *line.split()])
    assert done.stdout.index("12 of 12 classes") < done.stdout.index("5 of 12 classes")
    _, *command = shlex.split(done.stdout.splitlines()[-1])
    table = fp.compare(bank, shots=[1, 2, 5, 10], ways="all", episodes=60)
    assert command[:4] == ["fit", "my bank.npz", "--method", table[table.best[10]].method]
    assert CliRunner().invoke(app, command).exit_code == 0


def test_many_classes_get_fewer_episodes():
    np.save("many.npy", make_bank(50, 3, 4))
    printed = json.loads(run("evaluate many.npy --shots 1 --episodes 400 --json").stdout)
    assert (printed["episodes"], printed["all_classes"]["episodes"]) == (400, 300)


def test_the_command_to_deploy_fits_what_was_compared():
    rows, labels = BANK.flatten(0, 1).numpy(), np.repeat(NAMES, 20)
    table = pd.DataFrame(rows).assign(label=labels, plot=np.arange(len(rows)) % 4)
    table.to_csv("bare.csv", index=False, header=False)
    table.to_csv("plots.csv", index=False)
    fp.FeatureBank(BANK, class_embeddings=dict(enumerate(BANK.mean(1)))).save("named.npz")
    width = rows.shape[1]
    for line in [
        f"bare.csv --no-header --label-column #{width + 1} --groups #{width + 2}",
        "plots.csv --groups plot",
        "named.npz",
    ]:
        done = run(f"compare {line} --methods l2 --shots 1 --episodes 5 --device cpu")
        _, *command = shlex.split(done.stdout.splitlines()[-1])
        done = CliRunner().invoke(app, [*command, "--overwrite", "--device", "cpu"])
        assert f"of {width} features" in done.stdout
        assert "prior" not in done.stdout


def test_the_features_settle_the_columns_of_a_pool():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(40, 2)), columns=["mass", "length"])
    table = table.assign(age=random.integers(9, size=40), label=["a", "b"] * 20)
    table[:20].to_csv("train.csv", index=False)
    table[20:].sort_values("age").to_csv("test.csv", index=False)  # alone, age may be a counter
    done = run("evaluate train.csv --query-pool test.csv --episodes 5 --device cpu")
    assert "test.csv: 20 rows of 3 features" in done.stdout


def test_several_files_are_several_models():
    fp.FeatureBank(BANK[..., :2].flatten(0, 1), np.repeat(NAMES, 20)).save("narrow.npz")
    options = "--methods none,l2 --episodes 30 --device cpu --json"
    printed = json.loads(run(f"compare narrow.npz bank.csv {options}").stdout)
    models = {"narrow": BANK[..., :2], "bank": BANK}
    table = fp.compare_models(models, methods=["none", "l2"], episodes=30)
    assert table.to_dict().items() <= printed.items()
    assert printed["deploy"].startswith("fastproto fit bank.csv ")


def test_the_protocols_options_and_class_embeddings_reach_the_commands():
    bank = fp.FeatureBank(BANK, class_embeddings=dict(enumerate(BANK.mean(1))))
    bank.save("named.npz")
    for line, options in {
        "--ways 2-3 --dirichlet 1.5 --queries 2": {
            "ways": range(2, 4),
            "dirichlet": 1.5,
            "queries": 2,
        },
        "--shots 0,2 --class-embeddings": {"shots": [0, 2], "class_embeddings": True},
        "--shots 1,all --queries 5": {"shots": [1, "all"], "queries": 5},
    }.items():
        done = run(f"evaluate named.npz {line} --episodes 9 --device cpu --json --plot out.png")
        result = fp.evaluate(bank, episodes=9, interval="fresh", **options)
        assert result.to_dict().items() <= json.loads(done.stdout).items()


def test_a_failed_plot_leaves_the_old_picture(tmp_path, monkeypatch):
    def fail(self, file, **options):
        file.write(b"half a picture")
        raise OSError("the disk is full")

    (tmp_path / "out.png").write_bytes(b"old")
    monkeypatch.setattr(plt.Figure, "savefig", fail)
    assert "disk is full" in run("evaluate bank.csv --episodes 2 --plot out.png").stderr
    assert (tmp_path / "out.png").read_bytes() == b"old"


def test_small_classes_can_be_left_out():
    assert "--min-rows 6" in run("evaluate small.csv --shots 5").stderr
    assert "small classes left out: 1" in run("evaluate small.csv --shots 5 --min-rows 6").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate missing.csv", "missing.csv"),
        ("evaluate base.npy", "--labels"),
        ("evaluate bank.csv --shots 5-1", "--shots takes"),
        ("evaluate bank.csv --ways many", "--ways takes"),
        ("evaluate bank.csv --transform lda", "--base"),
        ("compare bank.csv --methods none,magic", "'magic'"),
        ("diagnose bank.csv --device tpu", "device 'tpu'"),
        ("evaluate bank.csv --csv bank.csv", "would be overwritten"),
        ("evaluate bank.csv --plot out.doc", "must end in .png"),
        ("evaluate bank.csv --plot nowhere/out.png", "no folder"),
    ],
)
def test_errors_take_one_line(line, message):
    done = run(line)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_plots_show_the_figures():
    table = fp.compare(BANK, methods=["none", "l2"], shots=[5, 1], episodes=30)
    (axes,) = table.plot().axes
    for line in axes.lines:
        assert_allclose(
            line.get_xydata(), np.c_[[1, 5], 100 * table[line.get_label()].accuracy[::-1]]
        )
    assert len(axes.lines) == len(axes.collections) == 2
    assert (table["l2"] - table["none"]).plot(ax=axes) is axes.figure
    figure = fp.diagnose("bank.csv", transform="l2", episodes=5).plot()
    assert len(figure.axes) == 3
    assert [text.get_text() for text in figure.axes[2].get_legend().get_texts()] == NAMES


def test_frames_and_csv():
    table = fp.compare(BANK, methods=["none", "l2"], shots=[5, 1], episodes=30)
    frame = table.to_frame().set_index(["method", "shots"])
    assert tuple(frame.loc[("l2", 1), ["accuracy", "ci95", "loss"]]) == table["l2"].at(1)
    assert frame.loc[(table.best[5], 5), "best"]
    fp.Comparison({"=HYPERLINK(1)": table["l2"]}).to_csv("out.csv")
    with open("out.csv", newline="") as file:
        assert next(csv.DictReader(file))["method"] == "'=HYPERLINK(1)"


def test_long_work_reports_its_progress():
    seen = []
    with watched_by(lambda *state: seen.append(state)):
        fp.evaluate(BANK, episodes=200_000, device="cpu")
    assert len(seen) > 1
    assert seen == sorted(seen)


def test_matplotlib_and_pandas_load_only_when_asked_for():
    program = (
        "import sys, fastproto as fp\n"
        "print(fp.diagnose('bank.csv', episodes=5), fp.compare('bank.csv', episodes=5))\n"
        "assert not {'matplotlib', 'pandas'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npz"])
def test_groups_and_a_pool_from_files(suffix):
    banks, speakers = {}, np.arange(80) % 5
    for name, rows in (("train", BANK), ("test", BANK + 0.5)):
        columns = {"label": np.repeat(NAMES, 20), "Speaker": speakers}
        banks[name] = fp.FeatureBank(rows.flatten(0, 1), columns["label"], groups=speakers)
        frame = pd.DataFrame(rows.flatten(0, 1).numpy(), columns=list("uvwxyz")).assign(**columns)
        if suffix == "npz":
            np.savez(f"{name}.npz", features=rows.flatten(0, 1), **columns)
        else:
            order = frame.columns[:: -1 if name == "test" else 1]
            getattr(frame[order], f"to_{suffix}")(f"{name}.{suffix}")
    options = "--groups speaker --min-shots 2 --shots 4 --episodes 40 --device cpu --json"
    line = f"evaluate train.{suffix} --query-pool test.{suffix} {options} --plot-confusion c.png"
    protocol = {"min_shots": 2, "shots": 4, "episodes": 40, "interval": "fresh", "by_class": True}
    result = fp.evaluate(banks["train"], query_pool=banks["test"], **protocol)
    assert result.to_dict().items() <= json.loads(run(line).stdout).items()
    assert plt.imread("c.png").std() > 0


def test_groups_in_a_second_file_and_the_default_interval():
    np.savetxt("groups.txt", np.arange(80) % 5, "%d")
    assert "for fresh groups" in run("evaluate bank.csv --groups groups.txt --episodes 9").stdout
    assert "for fresh rows" in run("compare bank.csv --episodes 9 --queries all").stdout
    assert "over episodes" in run("evaluate bank.csv --episodes 9 --interval episodes").stdout
    assert "no one column called 'nobody'" in run("evaluate bank.csv --groups nobody").stderr
