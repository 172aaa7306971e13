"""Is the pick of `recommend` as good as the best of an exhaustive sweep over the whole dataset?"""

import argparse
import math
import time
from collections.abc import Sequence

from benchlib.advice import ranking
from benchlib.advice.recommend import recommend
from benchlib.base.limits import usable_cores
from benchlib.bench.runner import run
from benchlib.results.rows import cases_of
from benchlib.results.summary import label
from benchlib.results.table import read_results

_BATCH_SIZE = 64


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="demo")
    parser.add_argument("--sweep", help="a stored run of every case on this source, in place of a new one")
    parser.add_argument("--step-s", type=float, help="per batch of 64")
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--budget-s", type=float, default=180)
    args = parser.parse_args(argv)
    every_count = list(range(1, usable_cores() + 1))
    sweep = (
        read_results(args.sweep)
        if args.sweep
        else run(args.source, workers=every_count, copy=False, repeats=5)
    )
    began = time.perf_counter()
    found = recommend(
        args.source, step_s=args.step_s, epochs=args.epochs, budget_s=args.budget_s, progress=False
    )
    print(f"{found.why}\nThat took {time.perf_counter() - began:.0f} s.")

    cases, pick = cases_of(sweep), found.table.iloc[0]
    job = ranking.Job(
        cases[0].dataset.samples or 0, args.epochs, _BATCH_SIZE / args.step_s if args.step_s else math.inf
    )
    table = ranking.judged(sweep, cases, job, ranking.Limits())
    best = table.loc[table["job_s"].idxmin()]
    same = table[
        (table[["case", "reads", "workers"]] == pick[["case", "reads", "workers"]]).all(axis=1)
    ].iloc[0]
    print(
        f"The sweep gives {same['job_s']:,.1f} s with the pick, and {best['job_s']:,.1f} s at best "
        f"({label(best)}, workers={best['workers']}): ratio {same['job_s'] / best['job_s']:.2f}"
    )


if __name__ == "__main__":
    main()
