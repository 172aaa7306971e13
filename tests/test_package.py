import ast
import inspect
import re
import subprocess
import sys
import tomllib

import pytest

import benchlib
from benchlib.base.signatures import explanations
from benchlib.loading.plan import option_names
from tests.support import ROOT

# What each part may import, beyond itself and the top-level helpers.
LAYERS = {
    "order": set(),
    "recipes": set(),
    "results": set(),
    "sources": {"recipes"},
    "formats": {"sources", "order"},
    "loading": {"formats", "sources", "recipes", "order"},
    "backends": {"loading", "formats", "sources", "recipes", "order"},
    "regression": {"loading", "formats", "sources", "order", "results"},
    "verification": {"loading", "formats", "sources", "recipes", "order", "results"},
    "bench": {"verification", "loading", "formats", "sources", "recipes", "results"},
    "advice": {"bench", "verification", "loading", "formats", "sources", "recipes", "results"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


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


def parts_used_by(path, depth=1):
    """The packages at that depth below benchlib that a module or a folder imports."""
    names = [
        name.split(".")
        for file in ([path] if path.is_file() else path.rglob("*.py"))
        for name in imports_of(file)
    ]
    return {".".join(name[1 : depth + 1]) for name in names if name[0] == "benchlib"}


def test_every_package_has_its_place_in_the_order_of_imports():
    assert {path.parent.name for path in (ROOT / "benchlib").glob("*/__init__.py")} == {*LAYERS, "notebook"}
    assert "notebook" not in parts_used_by(ROOT / "benchlib" / "cli.py")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    assert parts_used_by(ROOT / "benchlib" / layer) & {*LAYERS, "notebook"} <= LAYERS[layer] | {layer}


def test_backends_do_not_import_each_other():
    backends = list((ROOT / "benchlib" / "backends").glob("[a-z]*"))
    assert len(backends) > 5
    for path in backends:
        used = {name for name in parts_used_by(path, depth=2) if name.startswith("backends.")}
        assert used <= {f"backends.{path.stem}"}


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
