import inspect
import re
import subprocess
import sys
import tomllib

import pytest

import benchlib
from benchlib.base.signatures import explanations
from benchlib.loading.planning import option_names
from tests.support import ROOT


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


def test_importing_the_package_loads_no_heavy_library():
    assert not modules_after("import benchlib") & {"torch", "numpy", "pandas", "h5py", "matplotlib", "PIL"}


def test_reports_and_conversion_need_no_torch():
    modules = modules_after(
        "from benchlib import read_results, plot_throughput, convert, compare, export_results, notebook"
    )
    assert "pandas" in modules
    assert "torch" not in modules


def test_native_loads_class_folders_without_torchvision(tree):
    assert "torchvision" not in modules_after(
        f"import benchlib; list(benchlib.load({str(tree)!r})); benchlib.run"
    )


RELEASED = """
    BenchlibError Recipe RegressionDataset RegressionSampler check_regression clear_cache collect_results
    compare convert dataset_info diagnose export_results inspect list_cache load load_regression measure
    plot_samples plot_scaling plot_throughput prefetch read_results recommend register_backend run
    split_hdf5 verify
"""


def test_every_released_name_is_still_public_and_documented():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert set(RELEASED.split()) <= set(benchlib.__all__)
    for name in benchlib.__all__:
        assert getattr(benchlib, name).__name__ == name  # not a submodule of the same name
        assert re.search(rf"`(benchlib\.)?{name}`", manual), name


def test_every_subpackage_goes_into_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "benchlib").rglob("__init__.py")
    }
    assert set(listed) == {*found, "benchlib._docs", "benchlib._notebooks"}


@pytest.mark.parametrize(
    "name",
    [
        "load",
        "run",
        "verify",
        "diagnose",
        "recommend",
        "convert",
        "inspect",
        "measure",
        "prefetch",
        "plot_batches",
        "compare",
        "split_hdf5",
        "load_regression",
        "RegressionSampler",
    ],
)
def test_help_explains_every_argument(name):
    function = getattr(benchlib, name)
    named = {p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD}
    assert named <= explanations(function).keys()
    if name in ("run", "verify", "diagnose", "recommend"):
        assert {"batch_size", "transform"} <= named


def test_every_option_that_help_names_exists():
    assert explanations(benchlib.load).keys() - {"source", "backend"} <= {*option_names()}
