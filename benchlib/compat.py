"""The names that the notebooks of version 0.1.0 import, and where they are now.

Users keep copies of those.
"""

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_MOVED = {
    "benchlib.notebook.compare": {"Study": "benchlib.notebook.stored_runs:StoredRuns"},
    "benchlib.notebook.diagnose": {"Study": "benchlib.notebook.training_job:TrainingJob"},
    "benchlib.notebook.hdf5": {"Study": "benchlib.notebook.storage_sweep:StorageSweep"},
    "benchlib.notebook.sampling": {"Study": "benchlib.regression.lesson.experiment:SamplingExperiment"},
    "benchlib.report": {
        "changes": "benchlib.results.changes:",
        "chunking": "benchlib.results.chunking:",
        "compression": "benchlib.results.compression:",
        "sampling": "benchlib.regression.lesson.report:",
    },
}


def _look_up(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return resolve_name(_MOVED[module][name])


def install() -> None:
    """Makes the old modules importable. Each imports what it stands for on first use."""
    for name in _MOVED:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = partial(_look_up, name)
