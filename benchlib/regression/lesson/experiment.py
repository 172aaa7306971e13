"""The experiments of the sampling.ipynb of version 0.1.0."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from benchlib.cache import cache_dir
from benchlib.errors import BenchlibError, check_int
from benchlib.regression.dataset import RegressionDataset
from benchlib.regression.lesson import draws, trial
from benchlib.regression.lesson.files import as_hdf5
from benchlib.regression.lesson.report import Drawn
from benchlib.regression.loader import load_regression
from benchlib.regression.sampler import RegressionSampler
from benchlib.regression.split import split_hdf5
from benchlib.system import scratch


class SamplingExperiment:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._given = given = dict(arguments)
        for name in ("bins", "pairs", "pair_bins", "seeds", "steps", "max_repeats"):
            check_int(name, given[name], 1)
        self._path, columns = as_hdf5(given["file"], given["x"], given["y"])
        self._columns = {**columns, "on_error": given["on_error"]}
        self._targets = RegressionDataset(self._path, **self._columns).targets
        strength = given["strength"]
        self._methods: dict[str, dict[str, Any]] = (
            {
                f"flat, strength {strength:g}": {"strength": strength},
                f"flat, strength {strength / 2:g}": {"strength": strength / 2},
                f"flat, at most {given['max_repeats']} repeats": {
                    "strength": strength,
                    "max_repeats": given["max_repeats"],
                },
                "1 - share": {"weighting": "complement", "strength": strength},
                "LDS": {"weighting": "lds", "strength": strength},
                "DenseWeight": {"weighting": "denseweight", "strength": strength},
            }
            if isinstance(strength, int | float) and strength > 0
            else {}
        )
        if not self._methods or strength > 1:
            raise BenchlibError(
                f"strength={strength!r} is not valid here. Give a number above 0, up to 1 (flat)."
            )

    def __repr__(self) -> str:
        return draws.describe(self._targets, self._given["bins"])

    def _with_natural(self, names: list[str], bins: int) -> dict[str, dict[str, Any]]:
        balanced = {name: {"sampling": "histogram", "bins": bins, **self._methods[name]} for name in names}
        return {"natural": {}, **balanced}

    @draws.expecting_repeats()
    def _samplers(self, names: list[str], bins: int, **options: Any) -> dict[str, RegressionSampler]:
        methods = self._with_natural(names, bins)
        return {
            name: RegressionSampler(self._targets, **method, **options) for name, method in methods.items()
        }

    def rows(self) -> list[Drawn]:
        bins = self._given["bins"]
        return draws.of_rows(self._samplers(list(self._methods), bins), self._targets, bins)

    def pairs(self) -> list[Drawn]:
        names, bins = (
            [n for n, method in self._methods.items() if "max_repeats" not in method],
            self._given["pair_bins"],
        )
        return draws.of_pairs(self._samplers(names, bins, pairs=self._given["pairs"]), self._targets, bins)

    def first_row_mistake(self) -> str:
        return draws.first_row_mistake(self._targets, self._given["bins"])

    def density_mistake(self) -> pd.DataFrame:
        return draws.density_mistake(self._targets, self._given["bins"])

    def errors(self) -> pd.DataFrame:
        given = self._given
        with scratch(cache_dir("tables") / "split") as folder:
            train, test = split_hdf5(
                self._path, folder, test_fraction=given["test_fraction"], key=self._columns["x"]
            )
            loaders = partial(load_regression, train, test=test, batch_size=256, workers=0, **self._columns)
            methods = self._with_natural(list(self._methods)[:3], given["bins"])
            return trial.errors(loaders, methods, given["seeds"], given["steps"], given["bins"])
