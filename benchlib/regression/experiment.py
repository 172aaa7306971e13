"""The experiments behind sampling.ipynb."""

import re
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch

from benchlib.cache import cache_dir, derived
from benchlib.errors import BenchlibError, check_int
from benchlib.formats.location import as_path
from benchlib.order.histogram import bin_of, magnitudes
from benchlib.progress import Bar
from benchlib.regression.dataset import RegressionDataset
from benchlib.regression.loader import load_regression
from benchlib.regression.report import Drawn
from benchlib.regression.sampler import RegressionSampler
from benchlib.regression.split import split_hdf5
from benchlib.regression.table_columns import TableColumns, other_columns
from benchlib.sources.samples import digest, file_stamp
from benchlib.sources.tables import read_table
from benchlib.system import scratch

_RARE_SHARE = 0.05  # of the training rows


def _sampler(targets: np.ndarray, **options: Any) -> RegressionSampler:
    """The notebook shows how often rows repeat, so it needs no warning of that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Row .* has so rare a target")
        return RegressionSampler(targets, **options)


def _generated() -> tuple[np.ndarray, np.ndarray]:
    """A target with a long right tail, which the inputs explain up to noise."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((20_000, 8))
    signal = 0.8 * inputs[:, 0] + 0.5 * np.sin(2 * inputs[:, 1]) + 0.4 * inputs[:, 2] * inputs[:, 3]
    return inputs.astype(np.float32), 10 * np.logaddexp(
        0, 2 * (signal + 0.6 * rng.standard_normal(len(signal))) - 1
    )


def _table(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        for number, line in enumerate(lines, 1):
            cells = [cell.strip() for cell in line.partition("#")[0].split("\t")]
            if any(cells) and not all(cells[: -1 if "#" in line else None]):  # it would shift the columns
                raise ValueError(f"line {number} has an empty cell in column {cells.index('') + 1}")
        table = np.loadtxt(lines, ndmin=2)
        if table.shape[1] < 2:
            raise ValueError("it has fewer than two columns")
    except (OSError, ValueError) as error:
        raise BenchlibError(
            f"Cannot read {path}: {error}. Give an HDF5 file, a table with a header, or plain numbers "
            "separated by white space with the target last."
        ) from error
    return table[:, :-1], table[:, -1]


def _has_header(path: Path) -> bool:
    if path.suffix.lower() in (".parquet", ".jsonl", ".ndjson"):
        return True
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        first = next((text for line in file if (text := line.partition("#")[0].strip())), "")
        return bool(re.search(r"[^\s\d.,;eE+-]", re.sub(r"(?i)\b(nan|inf)\b", "", first)))
    return False


def _named_columns(path: Path, x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The defaults X and Y stand for the last column and all others, unless it has such columns."""
    table = read_table(path)
    y = table.columns[-1] if y == "Y" and not table.has(y) else y
    x = other_columns(table, y) if x == "X" and not table.has(x) else x
    inputs, targets = (
        TableColumns(*named, [table]).read_all(np.dtype(float)) for named in (("x", x), ("y", y))
    )
    return inputs, targets


def _as_hdf5(file: str, x: Any, y: Any) -> tuple[Path, dict[str, Any]]:
    """And its datasets."""
    path = None if file == "demo" else as_path("file", file)
    if path and h5py.is_hdf5(path):
        return path, {"x": x, "y": y}
    named = path is not None and _has_header(path)

    def build(dest: Path) -> None:
        inputs, targets = _generated() if not path else _named_columns(path, x, y) if named else _table(path)
        with h5py.File(dest, "w") as stored:
            stored["X"], stored["Y"] = inputs, targets

    if path and not path.is_file():
        raise BenchlibError(f"Cannot read {path}: it is no file. Check the path.")
    name = f"{digest(file_stamp(path), x, y)}/{path.stem}.h5" if path else "demo.h5"
    return derived(cache_dir("tables") / name, build).path, {"x": "X", "y": "Y"} if named else {
        "x": x,
        "y": y,
    }


class SamplingExperiment:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._given = given = dict(arguments)
        for name in ("bins", "pairs", "pair_bins", "seeds", "steps", "max_repeats"):
            check_int(name, given[name], 1)
        self._path, columns = _as_hdf5(given["file"], given["x"], given["y"])
        self._columns = {**columns, "on_error": given["on_error"]}
        self._targets = RegressionDataset(self._path, **self._columns).targets
        self._values = magnitudes(self._targets)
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
        values, bins = self._values, self._given["bins"]
        counts = np.bincount(bin_of(values, bins))
        return (
            f"{len(values):,} rows, with targets from {values.min():.3g} to {values.max():.3g}. "
            f"{np.count_nonzero(counts)} of {bins} bins are occupied, by {counts[counts > 0].min():,} "
            f"to {counts.max():,} rows."
        )

    def _draw(
        self, methods: Mapping[str, Mapping[str, Any]], **options: Any
    ) -> dict[str, tuple[np.ndarray, float]]:
        """One epoch of each method, and its draws per second."""
        drawn = {}
        for name, method in {"natural": None, **methods}.items():
            balance = {} if method is None else {"sampling": "histogram", **method}
            sampler = _sampler(self._targets, **options, **balance)
            seconds = []
            for epoch in (2, 1, 0):
                start = time.perf_counter()
                indices = sampler.indices(epoch)
                seconds.append(time.perf_counter() - start)
            drawn[name] = indices, len(indices) / float(np.median(seconds))
        return drawn

    def rows(self) -> list[Drawn]:
        bins = self._given["bins"]
        edges = np.linspace(self._values.min(), self._values.max(), bins + 1)
        binned = bin_of(self._values, bins)
        return [
            Drawn(name, edges, np.bincount(binned[indices], minlength=bins), np.bincount(indices), rate)
            for name, (indices, rate) in self._draw(self._methods, bins=bins).items()
        ]

    def pairs(self) -> list[Drawn]:
        bins = self._given["pair_bins"]
        methods = {name: method for name, method in self._methods.items() if "max_repeats" not in method}
        drawn = self._draw(methods, bins=bins, pairs=self._given["pairs"])
        gaps = {
            name: magnitudes(self._targets[p[:, 0]] - self._targets[p[:, 1]])
            for name, (p, _) in drawn.items()
        }
        scalar = self._targets[0].size == 1
        reach = np.ptp(self._values) if scalar else max(gap.max() for gap in gaps.values())
        span = (-reach if scalar else 0.0, reach)
        edges = np.linspace(*span, bins + 1)
        return [
            Drawn(
                name,
                edges,
                np.bincount(bin_of(gaps[name], bins, span), minlength=bins),
                np.bincount(p.ravel()),
                rate,
            )
            for name, (p, rate) in drawn.items()
        ]

    def first_row_mistake(self) -> str:
        count, bins = len(self._values), self._given["bins"]
        first_rows = np.unique(bin_of(self._values, bins), return_index=True)[1]
        wrong = np.random.default_rng(0).choice(first_rows, count)
        right = _sampler(self._targets, sampling="histogram", bins=bins).indices(0)
        return (
            f"In {count:,} draws, taking each bin's first row gives {len(np.unique(wrong)):,} distinct rows. "
            f"Taking any of its rows gives {len(np.unique(right)):,}."
        )

    def density_mistake(self) -> pd.DataFrame:
        bins, rows = self._given["bins"], []
        for scale in (1, 1e-2, 1e-5):
            wrong = 1 - np.histogram(self._values * scale, bins, density=True)[0] / bins
            right = _sampler(self._targets * scale, bins=bins, weighting="complement").weights
            rows.append((f"{scale:g}", *(f"{v.min():.5g} to {v.max():.5g}" for v in (wrong, right))))
        return pd.DataFrame(
            rows, columns=["target scaled by", "1 - density / bins", "row weights from 1 - share"]
        )

    def errors(self) -> pd.DataFrame:
        """Test error of a small network, one row per method and seed, for common and for rare targets."""
        given, results = self._given, []
        methods: dict[str, dict[str, Any]] = {"natural": {}}
        methods |= {
            name: {"sampling": "histogram", **self._methods[name]} for name in list(self._methods)[:3]
        }
        with (
            scratch(cache_dir("tables") / "split") as folder,
            Bar("Training", len(methods) * given["seeds"], " models") as bar,
        ):
            train, test = split_hdf5(
                self._path, folder, test_fraction=given["test_fraction"], key=self._columns["x"]
            )
            training, testing = load_regression(train, test=test, batch_size=256, workers=0, **self._columns)
            with training, testing:
                rare = _rare(training.dataset.targets, testing.dataset.targets, given["bins"])
                for name, method in methods.items():
                    for seed in range(given["seeds"]):
                        training.sampler = _sampler(
                            training.dataset.targets, bins=given["bins"], seed=seed, **method
                        )
                        error = _train_and_test(training, testing, seed, given["steps"])
                        common_error, rare_error = (
                            error[rows].mean() if rows.any() else np.nan for rows in (~rare, rare)
                        )
                        results.append(
                            {"method": name, "seed": seed, "common": common_error, "rare": rare_error}
                        )
                        bar.update()
        table = pd.DataFrame(results)
        table.attrs = {"common": int((~rare).sum()), "rare": int(rare.sum())}
        return table


def _rare(train: np.ndarray, test: np.ndarray, bins: int) -> np.ndarray:
    """Which test rows fall in the emptiest bins, which together hold a twentieth of the training rows."""
    values = magnitudes(train)
    counts = np.bincount(bin_of(values, bins), minlength=bins)
    emptiest_first = np.argsort(counts, kind="stable")
    rare_bins = emptiest_first[counts[emptiest_first].cumsum() <= _RARE_SHARE * len(values)]
    return np.isin(bin_of(magnitudes(test), bins, (values.min(), values.max())), rare_bins)


def _train_and_test(training: Any, testing: Any, seed: int, steps: int) -> np.ndarray:
    """Each test row's absolute error, in the target's units."""
    dataset = training.dataset
    sample = np.random.default_rng(0).permutation(len(dataset))[:4096]
    x, y = (torch.from_numpy(part).reshape(len(sample), -1) for part in dataset.batch(sample))
    # Quartiles and clipping, because catalogues mark missing values with numbers such as 99.
    low, centre, high = x.nanquantile(torch.tensor([0.25, 0.5, 0.75]), dim=0)
    x_scale, y_centre, y_scale = (high - low).where(high > low, 1), y.mean(0), y.std(0).clamp(min=1e-30)

    def inputs(batch: torch.Tensor) -> torch.Tensor:
        return ((batch.reshape(len(batch), -1) - centre) / x_scale).nan_to_num().clamp(-5, 5)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        layers = [torch.nn.Linear(*sizes) for sizes in ((x.shape[1], 64), (64, 64), (64, y.shape[1]))]
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    training.set_epoch(0)
    for batch_x, batch_y in islice(chain.from_iterable(repeat(training)), steps):
        wanted = (batch_y.reshape(len(batch_y), -1) - y_centre) / y_scale
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(inputs(batch_x)), wanted).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        misses = [model(inputs(a)) * y_scale + y_centre - b.reshape(len(b), -1) for a, b in testing]
    return torch.cat(misses).norm(dim=1).numpy()
