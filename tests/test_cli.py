import re
from dataclasses import replace

import h5py
import numpy as np
import pytest

import benchlib
from benchlib.cli import doctor
from benchlib.cli.main import main
from benchlib.loading.registry import BACKENDS
from tests.regression.test_split import write
from tests.support import ROOT


def test_convert_and_inspect(tree, tmp_path, capsys):
    dest = str(tmp_path / "a.h5")
    assert (
        main(
            ["convert", str(tree), dest, "--size", "8", "--chunk=10", "--compression", "gzip:1", "--shuffle"]
        )
        == 0
    )
    with h5py.File(dest) as file:
        assert (file["imgs"].chunks, file["imgs"].compression_opts) == ((10, 8, 8, 3), 1)
        assert (np.diff(file["labels"]) < 0).any()
    assert main(["inspect", dest]) == 0
    assert "gzip" in capsys.readouterr().out


def test_split(tmp_path, capsys):
    source = write(tmp_path / "a.h5", X=np.arange(1000))
    assert main(["split", str(source), str(tmp_path / "out"), "--key", "X", "--test-fraction", "0.5"]) == 0
    lengths = []
    for path in capsys.readouterr().out.splitlines()[-2:]:
        with h5py.File(path) as file:
            lengths.append(len(file["X"]))
    assert (sum(lengths), 400 < lengths[1] < 600) == (1000, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("convert a b.h5 --sise 3", "Did you mean 'size'"),
        ("convert a b.h5 --size 3 4", "Cannot place '4'"),
        ("bench gone --workers 2", "gone: No such file"),
        ("bench --plugin gone", "Cannot import the plugin gone"),
        ("compare a.json b.json", "Cannot read a.json"),
    ],
)
def test_bad_input_is_one_line_and_status_2(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_notebooks_are_copied_but_never_over_edited_ones(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == main(["notebooks", str(tmp_path)]) == 0
    assert (tmp_path / "explore.ipynb").read_bytes() == (ROOT / "notebooks" / "explore.ipynb").read_bytes()
    (tmp_path / "bench.ipynb").write_text("mine")
    assert (main(["notebooks", str(tmp_path)]), (tmp_path / "bench.ipynb").read_text()) == (2, "mine")


def test_every_link_in_the_copied_notebooks_and_manual_leads_somewhere(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == 0
    pages = [*tmp_path.glob("*.ipynb"), *tmp_path.glob("*/*.md")]
    links = [(p, link) for p in pages for link in re.findall(r"\]\((?!http)([\w./-]+)[^)]*\)", p.read_text())]
    assert len(links) > 50
    assert [link for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("bench", r"--sample \[X\] +Of a larger[^(]*\(default:\s+2048\)"),
        ("diagnose", r"--batch-size \[X\] +Images in a batch. \(default: 64\)"),
        ("recommend", r"--epochs .*\(default: 90\)"),
        ("convert", r"--shuffle .*\(default: false\)"),
        ("split", r"--test-fraction .*\(default: 0.2\)"),
        ("inspect", "--axes"),
        ("compare", r"--threshold .*\(default: 0.1\)"),
        ("notebooks", "--overwrite"),
    ],
)
def test_help_lists_a_commands_flags_with_their_defaults_and_an_example(command, flag, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert re.search(rf"{flag}(?s:.*)example:\n  benchlib {command} ", capsys.readouterr().out)


def test_diagnose_and_recommend(tree, tmp_path, capsys):
    flags = f"--backend native --encoding none --image-size 16 --workers 1 --results-dir {tmp_path}".split()
    assert (
        main(
            [
                "diagnose",
                str(tree),
                *flags,
                *["--step", "0.01", "--repeats", "1", "--seconds", "0.02", "--baseline", "false"],
            ]
        )
        == 0
    )
    assert re.search("Loading is (not )?the bottleneck", capsys.readouterr().out)
    assert main(["recommend", str(tree), *flags, "--step-s", "0.01", "--budget-s", "1"]) == 0
    with eval(re.search("loader = (.*)", capsys.readouterr().out)[1], {"benchlib": benchlib}) as loader:
        assert next(iter(loader))[0].shape[1:] == (3, 16, 16)


def test_doctor_says_how_to_get_what_is_missing(monkeypatch):
    for name in [name for name, backend in BACKENDS.items() if backend.requires and name != "webdataset"]:
        monkeypatch.setitem(BACKENDS, name, replace(BACKENDS[name], requires="not_installed"))
    found = {what: (well, details) for well, what, details in doctor.findings()}
    assert found["backend native"] == found["backend webdataset"] == (True, "ready")
    assert found["backend dali-cpu"] == (
        False,
        "dali-cpu is not installed. To get it: pip install nvidia-dali-cuda120",
    )
