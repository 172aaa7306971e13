# The public API. lazy_loader reads this file too.
from .advice.diagnose import diagnose as diagnose
from .advice.recommend import recommend as recommend
from .backends.custom import register_backend as register_backend
from .base.errors import BenchlibError as BenchlibError
from .bench.measure import measure as measure
from .bench.runner import run as run
from .compiled.compile import compile as compile
from .data.formats.conversions import clear_cache as clear_cache
from .data.formats.conversions import list_cache as list_cache
from .data.formats.convert import convert as convert
from .data.formats.inspection import inspect as inspect
from .data.named.catalogue import dataset_info as dataset_info
from .loading.load import load as load
from .loading.prefetch import prefetch as prefetch
from .regression.dataset import RegressionDataset as RegressionDataset
from .regression.loader import load_regression as load_regression
from .regression.sampler import RegressionSampler as RegressionSampler
from .regression.split import split_hdf5 as split_hdf5
from .results.compare import check_regression as check_regression
from .results.compare import collect_results as collect_results
from .results.compare import compare as compare
from .results.export import export_results as export_results
from .results.plots import plot_samples as plot_samples
from .results.plots import plot_scaling as plot_scaling
from .results.plots import plot_throughput as plot_throughput
from .results.table import read_results as read_results
from .transforms.recipe import Recipe as Recipe
from .verification.side_by_side import plot_batches as plot_batches
from .verification.verify import verify as verify
from .watching.watch import watch as watch

__version__: str
