"""The reference run: every backend on the whole of a photo set, stored as a run with its plot."""

from collections.abc import Sequence
from pathlib import Path

import benchlib
from benchlib.results.style import png_of
from benchmarks.rounds import arguments

_SHOWN = ["case", "reads", "images_per_s", "speedup", "speedup_low", "speedup_high", "noisy"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=5)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--backends", nargs="+", default="all")
    parser.add_argument("--results", default="results/local")
    args = parser.parse_args(argv)
    table = benchlib.run(
        args.source,
        backend=args.backends,
        workers=2,
        copy=False,
        baseline=True,
        repeats=args.rounds,
        seconds=args.seconds,
        results_dir=args.results,
        progress=False,
    )
    timed = table[table["status"] == "ok"].sort_values("speedup", ascending=False)
    print(f"run {Path(table.attrs['path']).stem}", timed[_SHOWN].round(2).to_string(index=False), sep="\n")
    plot = png_of(lambda ax: benchlib.plot_throughput(table, ax), 1.4 + 0.52 * len(timed))
    Path(args.results, "throughput.png").write_bytes(plot)


if __name__ == "__main__":
    main()
