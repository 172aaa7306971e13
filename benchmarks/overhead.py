"""What does the loader contract cost? The FFCV and DALI backends against pipelines written by hand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchlib.bench.isolation import Isolation
from benchlib.bench.jobs import time_repeat
from benchlib.loading.planning import make_plan
from benchmarks.by_hand import dali_by_hand, ffcv_by_hand
from benchmarks.rounds import arguments, compare, in_rounds

BATCH_SIZE = 64


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=7)
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--cases", nargs="+", choices=("dali", "jpeg", "raw"), default=["dali", "jpeg", "raw"]
    )
    args = parser.parse_args(argv)
    common = {"batch_size": BATCH_SIZE, "workers": args.workers, "copy": False}

    with Isolation(timeout_s=300) as isolation:

        def rate(open_loader: Callable[[], Any], round: int) -> float:
            timing = isolation.call(
                partial(time_repeat, open_loader, args.seconds, round, False), args.workers
            )
            return timing.images_per_s

        for case in args.cases:
            if case == "dali":
                plan, ours = make_plan(args.source, "dali-cpu", common), "dali-cpu"
                others = {"by hand": partial(dali_by_hand, plan.where.path, BATCH_SIZE, args.workers)}
            else:
                plan = make_plan(args.source, "ffcv", {**common, "encoding": case, "size": 256})
                ours = f"ffcv {case}"
                conversion = plan.conversion(plan.source())
                path = conversion.samples.path if conversion else plan.where.path
                by_hand = partial(ffcv_by_hand, path, BATCH_SIZE, args.workers)
                others = {
                    "by hand, flip in place": partial(by_hand, stock_flip=False),
                    "by hand, stock flip": partial(by_hand, stock_flip=True),
                }
            loaders: dict[str, Any] = {ours: plan.open, **others}
            rates = in_rounds({name: partial(rate, opener) for name, opener in loaders.items()}, args.rounds)
            for other in others:
                print(compare(rates, ours, other), flush=True)


if __name__ == "__main__":
    main()
