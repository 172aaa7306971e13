"""Compare PyTorch data loaders on your own data and machine, and train with the winner.

The names in `__all__` are the public API. Every submodule is private. Each name is imported on first
use, so that `import benchlib` loads no heavy library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from benchlib.errors import BenchlibError

if TYPE_CHECKING:
    from benchlib.data.catalogue import dataset_info
    from benchlib.data.recipe import Recipe
    from benchlib.formats.cache import clear_cache, list_cache
    from benchlib.formats.convert import convert
    from benchlib.formats.hdf5_inspect import inspect
    from benchlib.formats.split import split_hdf5
    from benchlib.loaders.custom import register_backend
    from benchlib.loaders.load import load
    from benchlib.loaders.prefetch import prefetch
    from benchlib.loaders.regression import load_regression
    from benchlib.loaders.regression_data import RegressionDataset
    from benchlib.loaders.regression_sampler import RegressionSampler
    from benchlib.measurement.diagnose import diagnose
    from benchlib.measurement.measure import measure
    from benchlib.measurement.recommend import recommend
    from benchlib.measurement.runner import run
    from benchlib.measurement.verify import verify
    from benchlib.report.compare import check_regression, collect_results, compare
    from benchlib.report.export import export_results
    from benchlib.report.plots import plot_samples, plot_scaling, plot_throughput
    from benchlib.report.table import read_results

__version__ = "0.1.0"

__all__ = [
    "BenchlibError",
    "Recipe",
    "RegressionDataset",
    "RegressionSampler",
    "check_regression",
    "clear_cache",
    "collect_results",
    "compare",
    "convert",
    "dataset_info",
    "diagnose",
    "export_results",
    "inspect",
    "list_cache",
    "load",
    "load_regression",
    "measure",
    "plot_samples",
    "plot_scaling",
    "plot_throughput",
    "prefetch",
    "read_results",
    "recommend",
    "register_backend",
    "run",
    "split_hdf5",
    "verify",
]

_HOMES = {
    "Recipe": "data.recipe",
    "RegressionDataset": "loaders.regression_data",
    "RegressionSampler": "loaders.regression_sampler",
    "check_regression": "report.compare",
    "clear_cache": "formats.cache",
    "collect_results": "report.compare",
    "compare": "report.compare",
    "convert": "formats.convert",
    "dataset_info": "data.catalogue",
    "diagnose": "measurement.diagnose",
    "export_results": "report.export",
    "inspect": "formats.hdf5_inspect",
    "list_cache": "formats.cache",
    "load": "loaders.load",
    "load_regression": "loaders.regression",
    "measure": "measurement.measure",
    "plot_samples": "report.plots",
    "plot_scaling": "report.plots",
    "plot_throughput": "report.plots",
    "prefetch": "loaders.prefetch",
    "read_results": "report.table",
    "recommend": "measurement.recommend",
    "register_backend": "loaders.custom",
    "run": "measurement.runner",
    "split_hdf5": "formats.split",
    "verify": "measurement.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'benchlib' has no attribute {name!r}")
    return getattr(import_module(f"benchlib.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
