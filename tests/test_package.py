"""The package as a user meets it: installed, from the shell, and through its docs."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fastproto as fp
from fastproto.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python(*arguments, cwd):
    run = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_every_public_name_resolves():
    assert all(getattr(fp, name) is not None for name in fp.__all__)


def test_demo():
    run = CliRunner().invoke(app, ["demo"])
    assert run.exit_code == 0
    assert "5 of 10 classes an episode" in run.output
    assert re.search(r"^5 +89\.\d\d ±", run.output, re.MULTILINE)
    assert "* best" in run.output


def test_help_does_not_load_torch(tmp_path):
    program = "import sys, fastproto.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert python("-c", program, cwd=tmp_path).strip() == "set()"


def test_a_wheel_built_from_the_sdist_runs_elsewhere(tmp_path):
    python("-m", "build", "--no-isolation", "--sdist", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    python("-m", "tarfile", "--extract", *tmp_path.glob("*.tar.gz"), "source", cwd=tmp_path)
    (source,) = (tmp_path / "source").iterdir()
    for path in filter(Path.is_file, (ROOT / "csrc").rglob("*")):
        assert (source / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    # The installed modules came from those same files. Finding them built saves minutes.
    built = source / "build" / f"lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    (built / "fastproto/kernels/cpp").mkdir(parents=True)
    for module in (ROOT / "fastproto/kernels/cpp").glob("*.so"):
        shutil.copyfile(module, built / module.relative_to(ROOT))
    python("-m", "build", "--no-isolation", "--wheel", "--outdir", tmp_path, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("fastproto_fewshot-*.whl")
    python("-m", "zipfile", "--extract", wheel, tmp_path / "site", cwd=tmp_path)
    program = (
        "import numpy, fastproto, fastproto.kernels.cpp._core as native\n"
        "print(native.__file__, fastproto.evaluate(numpy.eye(3)[:, None].repeat(2, 1)).average)"
    )
    location, accuracy = python("-c", program, cwd=tmp_path / "site").split()
    assert Path(location).is_relative_to(tmp_path)
    assert accuracy == "1.0"
    assert (tmp_path / "site" / "fastproto" / "py.typed").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_run_and_their_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", text, flags=re.S)):
        assert (page.parent / link).exists(), link


def test_every_contest_of_the_suite_checks_its_answer_and_runs(tmp_path):
    program = f"""
import argparse, pathlib, torch, suite
args = argparse.Namespace(device=torch.device("cpu"), compile=False)
for name, make in suite.features(pathlib.Path({str(tmp_path)!r}), args).items():
    if not name.startswith(("cold", "embed")):
        contest = make(suite.Draw(0, name, "tiny"))
        answers = [job() for job in contest.ours.values()]
        print(name, len([job() for job in contest.rivals(answers[0]).values()]))
"""
    rivals = dict(line.split() for line in python("-c", program, cwd=ROOT / "bench").splitlines())
    assert {"evaluate", "easyfsl", "load-wide.csv"} < set(rivals)
    assert "0" not in rivals.values()


def test_the_episode_benchmark_runs_on_a_file(tmp_path):
    from oracles import make_bank

    fp.FeatureBank(make_bank()).save(tmp_path / "bank.npz")
    options = ["--features", "bank.npz", "--episodes", "20", "--no-compile", "--json"]
    assert '"vs_batched"' in python(ROOT / "bench" / "episodes.py", *options, cwd=tmp_path)
