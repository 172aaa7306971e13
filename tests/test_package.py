import ast
import subprocess
import sys
import tomllib

import pytest

import benchlib
from tests.support import ROOT

# What each part may import, beyond itself and the top-level helpers.
LAYERS = {
    "data": set(),
    "order": set(),
    "report": set(),
    "formats": {"data", "order"},
    "kernels": {"data"},
    "loaders": {"kernels", "formats", "data", "order"},
    "measurement": {"loaders", "formats", "data", "order", "report"},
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


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    files = list((ROOT / "benchlib" / layer).glob("*.py"))
    used = {name.split(".")[1] for file in files for name in imports_of(file) if name.startswith("benchlib.")}
    assert len(files) > 1
    assert used & {*LAYERS, "benchmarks", "notebook"} <= LAYERS[layer] | {layer}


def test_backends_do_not_import_each_other():
    backends = ("pytorch", "hdf5", "ffcv", "dali", "native")
    for backend in backends:
        used = list(imports_of(ROOT / "benchlib" / "loaders" / f"{backend}.py"))
        assert not [
            name for name in used for other in backends if name.startswith(f"benchlib.loaders.{other}.")
        ]


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs" / "api.md").read_text()
    for name in benchlib.__all__:
        assert callable(getattr(benchlib, name))
        assert name in manual
    assert not hasattr(benchlib, "loda")


def test_every_subpackage_goes_into_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "benchlib").rglob("__init__.py")
    }
    assert set(listed) == {*found, "benchlib._notebooks"}
