import multiprocessing
import os
import shutil
from pathlib import Path

import pytest

import benchlib
from benchlib.base.cache import cache_dir
from benchlib.data.formats.conversions import converted
from benchlib.data.formats.source import open_source
from benchlib.data.formats.table import FORMATS
from tests.support import CLASSES, COUNT, coded_picture


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHLIB_CACHE", str(tmp_path / "cache"))


def ask(source, format="hdf5", **options):
    return converted(
        open_source(source),
        FORMATS[format],
        FORMATS[format].options(**({} if format == "files" else {"size": 8, **options})),
    )


def test_a_conversion_is_reused_until_an_option_or_a_file_changes(tree, tmp_path):
    source = shutil.copytree(tree, tmp_path / "tree")
    first, again = ask(source), ask(source)
    assert (first.reused, again.reused, again.convert_s) == (False, True, first.convert_s)
    assert ask(source, compression=False).reused
    for change in (
        {"size": 9},
        {"chunk": 2},
        {"compression": "lzf"},
        {"resizer": "nearest"},
        {"preshuffle": True},
    ):
        assert not ask(source, **change).reused
    coded_picture(20).save(source / CLASSES[0] / "00.jpg")
    assert ask(source).samples.image(0).getpixel((4, 4))[0] == pytest.approx(215, abs=3)


@pytest.mark.parametrize("format", ["hdf5", "beton"])
def test_a_damaged_conversion_is_made_again(tree, format):
    path = ask(tree, format).samples.path
    size = path.stat().st_size
    os.truncate(path, size - 1)
    assert not ask(tree, format).reused
    assert path.stat().st_size == size


def test_processes_that_ask_together_convert_once(varied_tree):
    context = multiprocessing.get_context("fork")
    together, outcomes = context.Barrier(3), context.SimpleQueue()

    def contend():
        together.wait()
        outcomes.put(ask(varied_tree, size=200).reused)

    processes = [context.Process(target=contend) for _ in range(3)]
    for process in processes:
        process.start()
    assert sorted(outcomes.get() for _ in processes) == [False, True, True]
    for process in processes:
        process.join()


def test_the_cache_can_be_listed_and_cleared(tree, even_tree):
    ask(ask(tree).samples.path, "files")
    ask(even_tree, "beton", encoding="jpeg")
    listed = benchlib.list_cache().set_index("format")
    assert listed.loc["beton", ["source", "samples"]].tolist() == [str(even_tree), COUNT]
    assert listed["options"]["beton"]["encoding"] == "jpeg"
    assert listed["disk_bytes"]["hdf5"] == Path(listed["path"]["hdf5"]).stat().st_size

    assert benchlib.clear_cache(tree) >= listed["disk_bytes"][["hdf5", "files"]].sum()
    assert benchlib.list_cache()["format"].tolist() == ["beton"]
    assert benchlib.clear_cache() > 0
    assert benchlib.list_cache().empty
    assert len(open_source(tree)) == COUNT


def test_what_a_killed_conversion_left_is_listed_and_cleared(tree):
    def killed():
        os.fsync = lambda file: os._exit(9) if os.fstat(file).st_size > 2000 else None
        ask(tree)

    process = multiprocessing.get_context("fork").Process(target=killed)
    process.start()
    process.join()
    (row,) = benchlib.list_cache().iloc
    assert (row["source"], row["finished"], row["disk_bytes"]) == (
        str(tree),
        False,
        Path(row["path"]).stat().st_size,
    )
    assert benchlib.clear_cache(tree) >= row["disk_bytes"] > 2000
    assert benchlib.list_cache().empty


def test_the_cache_is_in_the_systems_usual_place(tmp_path, monkeypatch):
    for name in ("BENCHLIB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_dir("demo") == tmp_path / ".cache" / "benchlib" / "demo"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert cache_dir("demo") == tmp_path / "other" / "benchlib" / "demo"
    monkeypatch.setenv("BENCHLIB_CACHE", str(tmp_path / "own"))
    assert cache_dir("demo") == tmp_path / "own" / "demo"
