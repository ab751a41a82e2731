"""An output is whole or absent, whatever happens while it is written."""

import os
import shutil
import signal
import sys
from itertools import count
from types import SimpleNamespace

import pytest

import diffattn
from diffattn.conversion import conversion
from diffattn.runs import disk
from tests.support.processes import cli, cli_error, listing


def test_an_existing_output_needs_overwrite(source, out):
    cli("convert", source, out)
    before = listing(out)
    assert "--overwrite" in cli_error("convert", source, out, "--variant", "shared")
    assert listing(out) == before


@pytest.mark.slow
def test_overwrite_replaces_only_what_we_wrote(source, out):
    out.mkdir()  # an empty folder is no obstacle
    cli("convert", source, out)
    (out / "notes").mkdir()
    (out / "notes/mine.txt").write_text("mine")
    cli("convert", source, out, "--variant", "shared", "--overwrite")
    assert diffattn.inspect(out).variant == "shared"
    assert (out / "notes/mine.txt").read_text() == "mine"
    cli("convert", source, out, "--overwrite")
    assert (out / "notes/mine.txt").read_text() == "mine"

    (out / "LICENSE").write_text("mine")
    (source / "LICENSE").write_text("theirs")
    before = listing(out)
    assert "LICENSE" in cli_error("convert", source, out, "--overwrite")
    assert listing(out) == before


def test_someone_elses_folder_or_file_is_never_replaced(source, out):
    shutil.copytree(source, out)
    assert "did not write it" in cli_error("convert", source, out, "--overwrite")
    assert "is a file" in cli_error("convert", source, out / "config.json", "--overwrite")
    assert "Cannot write" in cli_error("convert", source, out / "config.json" / "below")
    assert listing(out) == listing(source)


@pytest.mark.parametrize("place", ["source", "source/inner", "source/../source", "link", "link/inner", "."])
def test_output_at_inside_or_around_the_source_is_refused(source, tmp_path, place):
    (tmp_path / "link").symlink_to(source)
    before = listing(source)
    assert "overlaps the input" in cli_error("convert", source, tmp_path / place, "--overwrite")
    assert listing(source) == before


def test_free_space_is_checked_first(source, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    for flags in ([], ["--dry-run"]):
        assert "has 1.0 kB free" in cli_error("convert", source, out, *flags)
    assert list(out.parent.iterdir()) == [source]


def test_an_error_in_reading_is_not_called_one_in_writing(source, out, monkeypatch):
    monkeypatch.setattr(conversion, "write_conversion", lambda plan, folder: (source / "absent").read_bytes())
    assert f"Cannot read {source / 'absent'}" in cli_error("convert", source, out)
    monkeypatch.setattr(conversion, "write_conversion", lambda plan, folder: (folder / "a/b").write_bytes(b""))
    assert f"Cannot write {out}" in cli_error("convert", source, out)


def killed_at(point, work, under):
    """Run `work` in a child that gets SIGKILL before its `point`-th change below `under`. False if it finished."""
    if (child := os.fork()) == 0:
        changes = count()

        def watch(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            is_change = writes or event in ("os.rename", "os.mkdir", "os.link", "os.rmdir", "shutil.rmtree")
            if is_change and str(under) in str(arguments) and next(changes) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize(
    "earlier", ["swapped in one step", *(pytest.param(e, marks=pytest.mark.sweep) for e in ("none", "swapped in two"))]
)
@pytest.mark.slow
def test_a_kill_at_any_point_loses_nothing(zoo, tmp_path, out, monkeypatch, earlier):
    source, untouched = zoo.smallest(), listing(zoo.smallest())
    new, old = listing(diffattn.convert(source, out, verify=False).output), {}
    if earlier == "swapped in two":  # as on systems without renameat2
        monkeypatch.setattr(disk, "_exchange", lambda first, second: False)

    def work():
        diffattn.convert(source, out, verify=False, overwrite=True)

    for point in count():
        shutil.rmtree(out, ignore_errors=True)
        if earlier != "none":
            shutil.copytree(zoo.smallest_converted("shared"), out)
            (out / "mine.txt").write_bytes(b"mine")
            old, new = listing(out), new | {"mine.txt": b"mine"}
        if not killed_at(point, work, tmp_path):
            break
        between = earlier == "swapped in two" and not out.exists()
        assert listing(tmp_path / ".out.diffattn-old" if between else out) in (old, new)
        work()
        assert listing(out) == new
        assert list(tmp_path.iterdir()) == [out]
    assert point > 12
    assert listing(source) == untouched
