"""The notebooks under papermill, as users call them. nbval runs their defaults: see the Makefile."""

import os
import re
import subprocess
import sys
from contextlib import chdir

import nbformat
import pytest
import torch

import benchlib
from benchlib import notebook
from tests.named_files import write_small_datasets
from tests.support import ROOT, require_backend, require_disk, table_from

NOTEBOOKS = [
    ROOT / "notebooks" / f"{name}.ipynb"
    for name in re.search(r"NOTEBOOKS := .*,(.*)\)", (ROOT / "Makefile").read_text())[1].split()
]


def papermill(name, folder, **parameters):
    flags = [part for key, value in parameters.items() for part in ("-p", key, str(value))]
    command = [sys.executable, "-m", "papermill", ROOT / "notebooks" / name, "out.ipynb", *flags]
    environment = {key: value for key, value in os.environ.items() if key != "BENCHLIB_QUICK"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_one_backend_on_own_data_with_a_list_of_workers(varied_tree, tmp_path):
    (tmp_path / "2024_01").symlink_to(varied_tree)  # a name that papermill takes for a number
    require_backend("dali")
    require_disk(tmp_path)
    options = {
        "workers": "1,2",
        "repeats": 1,
        "seconds": 0.1,
        "image_size": 32,
        "baseline": "false",
        "cache": "cold",
    }
    done = papermill("bench.ipynb", tmp_path, backend="dali", source="2024_01", **options)
    assert done.returncode == 0, done.stderr
    table = benchlib.read_results(tmp_path / "results" / "local")
    assert table["backend"].str.startswith("dali").all()
    assert table[["workers", "status"]].values.tolist() == [[1, "ok"], [2, "ok"]]
    assert set(table["cache"]) == {"cold"}
    outputs = [
        out for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for out in cell.get("outputs", [])
    ]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3

    code = re.search(r"loader = (.*)", outputs[-1]["text"])[1]
    with chdir(tmp_path), eval(code) as loader:
        assert next(iter(loader))[0].shape == (64, 3, 32, 32)


def test_papermill_gives_a_path_as_typed_and_a_misspelt_parameter_fails(tmp_path):
    cells = [
        nbformat.v4.new_code_cell("source = None", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(
            "from benchlib import notebook\n"
            "notebook.tidy(globals(), 'source', others=['bakend'])\n"
            "print(source)"
        ),
        nbformat.v4.new_code_cell("notebook.tidy(globals(), 'source', others=['backend'])"),
    ]
    metadata = nbformat.read(NOTEBOOKS[0], 4).metadata
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "in.ipynb")
    done = papermill(tmp_path / "in.ipynb", tmp_path, source="2024_01", bakend="dali")
    assert "Unknown parameter 'bakend'. Did you mean 'backend'? Choices: source, backend" in done.stderr
    outputs = [
        out for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for out in cell.get("outputs", [])
    ]
    assert outputs[0]["text"] == "2024_01\n"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_backend_that_cannot_run_is_an_error_only_when_alone(tree):
    require_backend("dali")
    notebook.check({"source": tree, "backend": ["pytorch", "dali-gpu"]})
    with pytest.raises(benchlib.BenchlibError, match="needs a CUDA GPU"):
        notebook.check({"source": tree, "backend": "dali-gpu"})


def test_a_backend_that_fails_alone_is_an_error_although_the_baseline_ran(tree):
    from tests.results.test_table import case

    table = table_from([case("pytorch", [100], variant="textbook"), case("hdf5", [], status="failed")])
    assert (
        notebook.verdict(table, {"source": tree, "backend": "all"}) == "failed: hdf5 on original files: why"
    )
    with pytest.raises(benchlib.BenchlibError, match=r"failed: hdf5.*why"):
        notebook.verdict(table, {"source": tree, "backend": "hdf5"})


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("1,2", [1, 2]),
        ("[1, 2]", [1, 2]),
        ("['a', \"b\"]", ["a", "b"]),
        ("false", False),
        ("none,32", [None, 32]),
        (3, 3),
    ],
)
def test_parameters_mean_what_they_look_like(given, meant):
    assert notebook.parameters(size=given, source="a,1", seed="auto", backend="auto") == {
        "size": meant,
        "source": "a,1",
        "backend": "auto",
    }


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_committed_notebooks_have_outputs_and_no_local_path(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    compared = [
        cell for cell in cells if cell.outputs and "nbval-ignore-output" not in cell.metadata.get("tags", [])
    ]
    assert all(cell.execution_count for cell in cells)
    assert compared
    texts = [out.get("text") or out["data"].get("text/plain", "") for cell in cells for out in cell.outputs]
    assert not re.search(r"(^|\s)/(home|root|tmp|work|Users)/", "\n".join(texts))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_every_parameter_is_passed_on_and_documented(path):
    cells = nbformat.read(path, 4).cells
    (defaults,) = [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    code, manual = "".join(cell.source for cell in cells), (ROOT / "docs" / "notebooks.md").read_text()
    names = re.findall(r"^(\w+) =", defaults, re.MULTILINE)
    assert names
    assert [name for name in names if f'"{name}"' not in code or f"`{name}`" not in manual] == []
    assert len(names) <= 10


@pytest.mark.slow
def test_two_ranks_on_a_named_dataset(tmp_path):
    root = write_small_datasets(tmp_path / "data")
    options = {"backend": "native", "baseline": "false", "batch_size": 4, "repeats": 1, "seconds": 0.1}
    done = papermill("bench.ipynb", tmp_path, source="CIFAR10", root=root, ranks=2, workers=1, **options)
    assert done.returncode == 0, done.stderr
    (row,) = benchlib.read_results(tmp_path / "results" / "local").iloc
    assert (row["ranks"], len(row["images_per_s_by_rank"]), row["reads"]) == (2, 2, "32-px raw in memory")
    conclusion = nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[0]["text"]
    assert "total of 2 ranks" in conclusion
    assert eval(re.search(r"loader = (.*)", conclusion)[1]).classes[0] == "c0"


@pytest.mark.slow
def test_compare_runs_without_torch(tmp_path, monkeypatch):
    for name in ("torch", "torchvision", "numba", "h5py"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = papermill("compare.ipynb", tmp_path, results=ROOT / "results", export_dir="out")
    assert done.returncode == 0, done.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "results.csv",
        "changes.csv",
        "report.html",
    }


def test_a_recipe_called_none_is_not_the_default():
    assert notebook.parameters(recipe="none", size="none") == {"recipe": "none", "size": None}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebooks_import_only_benchlib_and_its_notebook_package(path):
    code = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    assert set(re.findall(r"(?:from|import) benchlib\.(\w+)", code)) <= {"notebook"}
