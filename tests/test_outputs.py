"""The one writer, and the checks before a command writes."""

import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastproto.cli.common import check_outputs
from fastproto.io.atomic import atomic_write, locked


def write(path, data=b"new"):
    with atomic_write(path) as file:
        file.write(data)


@pytest.fixture(params=["unnamed", "named"])
def old(request, tmp_path, monkeypatch):
    """An existing output, on a system that has files with no name, and on one that has not."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    (tmp_path / "out").write_bytes(b"old")
    return tmp_path / "out"


def test_the_mode_and_links_are_kept(old):
    old.chmod(0o600)
    (link := old.with_name("link")).symlink_to(old)
    write(link)
    assert (old.read_bytes(), stat.S_IMODE(old.stat().st_mode)) == (b"new", 0o600)
    assert link.is_symlink()


def test_a_failure_leaves_the_old_file(old):
    with pytest.raises(TypeError):
        write(old, "not bytes")
    assert [path.read_bytes() for path in old.parent.iterdir()] == [b"old"]


def test_what_a_killed_writer_left_is_removed_but_not_a_live_ones(old):
    old.with_name(".out.0123abcd.partial").write_bytes(b"half")
    with atomic_write(old) as slower:
        slower.write(b"last")
        slower.flush()
        write(old)
    assert [path.read_bytes() for path in old.parent.iterdir()] == [b"last"]


def in_another_process(path, then, **streams):
    code = (
        "import os, sys; from fastproto.io.atomic import atomic_write\n"
        f"with atomic_write(sys.argv[1]) as file: file.write(b'new'); file.flush(); {then}"
    )
    return subprocess.run([sys.executable, "-c", code, path], check=False, **streams).returncode


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs files with no name")
def test_a_kill_leaves_nothing(tmp_path):
    assert in_another_process(tmp_path / "out", "os.kill(os.getpid(), 9)") == -signal.SIGKILL
    assert not any(tmp_path.iterdir())


def test_standard_output_is_appended_to(tmp_path):
    (log := tmp_path / "log").write_bytes(b"old ")
    with open(log, "ab") as stream:
        in_another_process("/dev/stdout", "pass", stdout=stream)
    assert log.read_bytes() == b"old new"


def test_a_fifo_is_written_through(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(fifo)
        assert reader.read() == b"new"
    assert fifo.is_fifo()


def test_no_simultaneous_update_is_lost(tmp_path):
    path = tmp_path / "count"

    def update(_):
        with locked(path):
            before = path.read_bytes() if path.exists() else b""
            time.sleep(0.005)
            write(path, before + b"x")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update, range(12)))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"x" * 12]


def test_outputs_that_would_lose_data_are_refused(tmp_path):
    model, table = tmp_path / "model.npz", tmp_path / "table.csv"
    np.savez(model, weights=[1])
    table.write_text("row,label\n")
    os.link(model, tmp_path / "alias")
    with pytest.raises(ValueError, match="is an input"):
        check_outputs([model], tmp_path / "alias", overwrite=True)
    with pytest.raises(FileExistsError, match="holds a model or data"):
        check_outputs([], model)
    with pytest.raises(ValueError, match="two outputs"):
        check_outputs([], table, table)
    with pytest.raises(IsADirectoryError):
        check_outputs([], tmp_path)
    check_outputs([model], table)
