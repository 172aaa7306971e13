"""Can a run be trusted? Do its speed-ups repeat, does it invent differences, and are its rates biased?"""

import argparse
import tempfile
import time
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

import benchlib
from benchlib.bench.cases import expand, opened
from benchlib.bench.isolation import Isolation
from benchlib.bench.resources import Resources
from benchlib.loading.plan import Plan
from benchlib.results.rows import ratio_of
from benchlib.results.summary import label
from benchmarks.rounds import arguments

# What bench.ipynb asks for by default.
DEFAULTS: dict[str, Any] = {"repeats": 3, "seconds": 0.6, "sample": 2048, "copy": False, "progress": False}


def _scatter(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Makes the run of bench.ipynb several times, each with a benchmark host of its own."""
    seconds = []
    for _ in range(args.rounds):
        began = time.monotonic()
        benchlib.run(args.source, backend=args.backends or "usual", workers=[1, 2], baseline=True, **options)
        seconds.append(time.monotonic() - began)
    runs = benchlib.collect_results(options["results_dir"]).query("status == 'ok' and speedup != 1")
    speedups = runs.pivot_table("speedup", ["case", "reads", "workers"], "run")
    furthest = speedups.div(speedups.median(axis=1), axis=0).sub(1).abs().max(axis=1)
    print(speedups.set_axis(range(speedups.shape[1]), axis=1).assign(furthest=furthest).round(3).to_string())
    print(
        f"{(furthest <= 0.05).sum()} of {len(furthest)} stay within 5% of their median; the worst, "
        f"{furthest.max():.1%}. A run takes {np.median(seconds):.0f} s"
    )


def _against_itself(args: argparse.Namespace, options: dict[str, Any]) -> None:
    twice: dict[str, Any] = {"workers": 2, "on_error": ["raise", "skip"]}  # the same where no file is bad
    loaders: dict[str, Any] = {"backend": ["pytorch", "native"], "variant": "fast", "encoding": None}
    different = Counter[str]()
    for _ in range(args.rounds):
        for backend, rows in benchlib.run(args.source, **options, **twice, **loaders).groupby("backend"):
            different[backend] += ratio_of(rows.iloc[0], rows.iloc[1]).is_clear
    print(
        *(
            f"{name} differs from itself in {count} of {args.rounds} runs"
            for name, count in different.items()
        ),
        sep="\n",
    )


def _plain_rate(plan: Plan, seconds: float) -> float:
    """Whole epochs, timed as plainly as can be, after a few batches that start the loader up."""
    with plan.open() as loader:
        deque(islice(loader, 4), maxlen=0)
        Resources().wait_until_idle()
        began, images = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            images += sum(len(labels) for _, labels in loader)
        return images / (time.perf_counter() - began)


def _against_whole_epochs(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """A run of all cases, then plain epochs of each, and so on in alternation."""
    loaders: dict[str, Any] = {"workers": 2, "copy": False}
    backends = args.backends or ["pytorch", "dali-cpu", "ffcv", "native"]
    cases = opened(expand(args.source, backends, loaders, baseline=False), options["sample"])
    ratios = []
    with Isolation(timeout_s=300) as isolation:
        for _ in range(args.rounds):
            table = benchlib.run(args.source, backend=backends, **options | loaders)
            plain = [
                isolation.call(partial(_plain_rate, case.plan, 3 * args.seconds), 2)
                for case in cases
                if case.plan
            ]
            ratios.append(table["images_per_s"] / plain)
    for row, each in zip(table.iloc, np.transpose(ratios), strict=True):
        print(f"{label(row)}: ratio {np.median(each):.2f} ({each.min():.2f} to {each.max():.2f})")


_CHECKS = {"scatter": _scatter, "itself": _against_itself, "epochs": _against_whole_epochs}


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=20)
    parser.add_argument("--check", choices=_CHECKS, required=True)
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--seconds", type=float, default=DEFAULTS["seconds"])
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        _CHECKS[args.check](args, {**DEFAULTS, "seconds": args.seconds, "results_dir": folder})


if __name__ == "__main__":
    main()
