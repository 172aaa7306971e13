"""Trains a small network with each way of sampling, and tests it."""

import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from itertools import chain, islice, product, repeat
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchlib.base.errors import check_int
from benchlib.base.progress import Bar
from benchlib.notebook.sampling.draws import expecting_repeats
from benchlib.order.histogram import bin_of, magnitudes

_RARE_SHARE = 0.05  # of the training rows

Methods = Mapping[str, Mapping[str, Any]]  # each one's arguments


def errors(loaders: Callable[..., Any], methods: Methods, seeds: int, steps: int, bins: int) -> pd.DataFrame:
    """Returns one row per method and seed, with the test error for common and for rare targets.

    `loaders` takes a seed and a method's arguments, and gives the loaders for training and for testing.
    """
    results, steps = [], check_int("steps", steps, 1)
    with Bar("Training", len(methods) * check_int("seeds", seeds, 1), " models") as bar:
        for (name, method), seed in product(methods.items(), range(seeds)):
            with (
                expecting_repeats(),
                redirect_stderr(io.StringIO()),
            ):  # each would say where it holds its data
                training, testing = loaders(seed=seed, **method)
            with training, testing, expecting_repeats():
                rare = _rare(training.dataset.targets, testing.dataset.targets, bins)
                error = _train_and_test(training, testing, seed, steps)
            means = [error[rows].mean() if rows.any() else np.nan for rows in (~rare, rare)]
            results.append({"method": name, "seed": seed, "common": means[0], "rare": means[1]})
            bar.update()
    table = pd.DataFrame(results)
    table.attrs = {"common": int((~rare).sum()), "rare": int(rare.sum())}
    return table


def _rare(train: np.ndarray, test: np.ndarray, bins: int) -> np.ndarray:
    """Returns which test rows fall in the emptiest bins, which hold a twentieth of the training rows."""
    values = magnitudes(train)
    counts = np.bincount(bin_of(values, bins), minlength=bins)
    emptiest_first = np.argsort(counts, kind="stable")
    rare_bins = emptiest_first[counts[emptiest_first].cumsum() <= _RARE_SHARE * len(values)]
    return np.isin(bin_of(magnitudes(test), bins, (values.min(), values.max())), rare_bins)


def _train_and_test(training: Any, testing: Any, seed: int, steps: int) -> np.ndarray:
    """Trains a model, and returns each test row's absolute error, in the target's units."""
    dataset = training.dataset
    sample = np.random.default_rng(0).permutation(len(dataset))[:4096]
    batch = dataset.with_targets(dataset.inputs(sample), sample)
    x, y = (torch.from_numpy(part).reshape(len(sample), -1) for part in batch)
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
