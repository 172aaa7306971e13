"""What `benchlib.watch` costs for each batch."""

import argparse
from collections.abc import Sequence
from functools import partial

import benchlib
from benchmarks.rounds import rates_of


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)

    def epoch(is_watched: bool) -> int:
        batches = range(args.batches)
        return sum(1 for _ in (benchlib.watch(batches) if is_watched else batches))

    rates = rates_of({"watched": partial(epoch, True), "plain": partial(epoch, False)}, args.rounds)
    cost = 1e6 / rates["watched"] - 1e6 / rates["plain"]
    print(f"watch costs {cost.median():.1f} microseconds a batch ({cost.min():.1f} to {cost.max():.1f})")


if __name__ == "__main__":
    main()
