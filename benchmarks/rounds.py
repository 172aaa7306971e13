"""What the benchmarks share: interleaved rounds, and how their outcome is printed."""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd

from benchlib.bench.rounds import in_order_of_round


def arguments(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("source", nargs="?", default="demo", help="a folder of class folders")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def in_rounds(contenders: Mapping[str, Callable[[int], float]], rounds: int) -> pd.DataFrame:
    """Returns what each contender measures, with a row for each round and a column for each contender."""
    names = list(contenders)
    rows = [{name: contenders[name](n) for name in in_order_of_round(names, n)} for n in range(rounds)]
    return pd.DataFrame(rows, columns=names)


def rates_of(work: Mapping[str, Callable[[], int]], rounds: int) -> pd.DataFrame:
    """Each piece of work returns how many things it did."""

    def rate(name: str, round: int) -> float:
        start = time.perf_counter()
        return work[name]() / (time.perf_counter() - start)

    return in_rounds({name: partial(rate, name) for name in work}, rounds)


def compare(rates: pd.DataFrame, ours: str, other: str, unit: str = "images/s") -> str:
    """The ratio is taken within each round, so a slow spell of the machine affects both of its sides."""
    ratios = rates[ours] / rates[other]
    return (
        f"{ours}: {rates[ours].median():,.0f} {unit}; {other}: {rates[other].median():,.1f}; "
        f"ratio {np.median(ratios):,.2f} ({ratios.min():,.2f} to {ratios.max():,.2f})"
    )
