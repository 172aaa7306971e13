"""What the benchmarks share: interleaved rounds, and how their outcome is printed."""

import argparse
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd


def arguments(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("source", nargs="?", default="demo", help="a folder of class folders")
    parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def in_rounds(contenders: Mapping[str, Callable[[int], float]], rounds: int) -> pd.DataFrame:
    """One row per round, one column per contender. Every other round runs backwards, to cancel drift."""
    names = list(contenders)
    rows = [{name: contenders[name](n) for name in names[:: -1 if n % 2 else 1]} for n in range(rounds)]
    return pd.DataFrame(rows, columns=names)


def compare(rates: pd.DataFrame, ours: str, other: str) -> str:
    """The ratio is taken within each round, so a slow spell of the machine affects both of its sides."""
    ratios = rates[ours] / rates[other]
    return (
        f"{ours}: {rates[ours].median():,.0f} images/s; {other}: {rates[other].median():,.1f}; "
        f"ratio {np.median(ratios):,.2f} ({ratios.min():,.2f} to {ratios.max():,.2f})"
    )
