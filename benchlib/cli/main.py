"""The `benchlib` command. Each subcommand is one call of the API, whose arguments are its flags."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import benchlib
from benchlib.base.errors import BenchlibError, printable
from benchlib.cli.flags import Command, options_in
from benchlib.cli.notebook_files import copy_notebooks

_OF_BENCH = {"baseline": True, "sample": 2048}


def _bench(args: argparse.Namespace) -> int:
    from benchlib.bench.runner import check_something_ran
    from benchlib.loading.ranks import rank_and_world_size, under_torchrun
    from benchlib.results import summary

    options = {"source": args.source, **_OF_BENCH, **options_in(args)}
    table = benchlib.run(**{"ranks": "torchrun" if under_torchrun() else 1, **options})
    check_something_ran(table, {"backend": "usual", **options})
    if rank_and_world_size()[0] == 0:
        print(summary.readable(table).to_string(index=False), "", *summary.not_timed(table), sep="\n")
        more = summary.how_to_ask_for_more(options.get("backend", "usual"))
        print(*summary.conclusion(table), *more, f"Results: {printable(table.attrs['path'])}", sep="\n")
    return int((table["status"] == "failed").any())


def _diagnose(args: argparse.Namespace) -> int:

    found = benchlib.diagnose(args.source, **options_in(args))
    print(found.readable().to_string(index=False), "", printable(found), sep="\n")
    return 0


def _recommend(args: argparse.Namespace) -> int:

    with warnings.catch_warnings(record=True) as raised:
        advice = benchlib.recommend(args.source, **options_in(args))
    for warning in raised:
        if str(warning.message) not in advice.warnings:  # which it prints itself
            print(f"benchlib: {printable(warning.message)}", file=sys.stderr)
    print(advice.readable().to_string(index=False), "", printable(advice), sep="\n")
    return 0


def _convert(args: argparse.Namespace) -> int:
    print(printable(benchlib.convert(args.source, args.dest, **options_in(args))))
    return 0


def _split(args: argparse.Namespace) -> int:
    print(
        *map(printable, benchlib.split_hdf5(args.file, args.folder, **options_in(args))),
        sep="\n",
    )
    return 0


def _inspect(args: argparse.Namespace) -> int:
    print(benchlib.inspect(args.file, **options_in(args)))
    return 0


def _compare(args: argparse.Namespace) -> int:
    from benchlib.results import changes

    options = options_in(args)
    table = benchlib.compare(args.old, args.new, **options)
    print(changes.readable(table).to_string(index=False), "", *changes.conclusion(table), sep="\n")
    for dest in args.export:
        benchlib.export_results(table, dest, overwrite=args.overwrite)
    try:
        benchlib.check_regression(args.old, args.new, **options)
    except BenchlibError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _doctor(args: argparse.Namespace) -> int:
    from benchlib.cli.doctor import findings

    for well, what, details in findings():
        print(f"{'ok' if well else '--'}  {what:<17} {details}", flush=True)
    return 0


def _notebooks(args: argparse.Namespace) -> int:
    print(*map(printable, copy_notebooks(Path(args.folder).expanduser(), args.overwrite)), sep="\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("benchlib", description="Compare PyTorch data loaders on your own data.")
    parser.add_argument("--version", action="version", version=benchlib.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=Command)

    def command(work: Callable[..., int], function: str, text: str, example: str, **positional: str) -> Any:
        name = work.__name__[1:]
        one = commands.add_parser(
            name,
            help=text,
            description=f"{text}. A list is written 1,2.",
            epilog=f"example:\n  benchlib {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        one.usage = " ".join(["%(prog)s", *map(str.upper, positional), "[FLAGS]"])
        one.function, one.own_defaults = function, _OF_BENCH if function == "run" else {}
        one.set_defaults(work=work)
        for place, meaning in positional.items():
            one.add_argument(place, help=meaning)
        return one

    data, run = (
        "a folder, a table, a file, a URL or a dataset's name",
        "a results file, a run's id, or a folder",
    )
    for one in (
        command(
            _bench,
            "run",
            "verify and time loaders, also under torchrun",
            "~/photos --backend native,dali --workers 2,4",
        ),
        command(
            _diagnose, "diagnose", "say whether training waits for data, and why", "~/photos --step 0.05"
        ),
        command(
            _recommend, "recommend", "pick a loader, and print its code", "~/photos --step-s 0.05 --epochs 30"
        ),
    ):
        one.usage = "%(prog)s [SOURCE] [FLAGS]"
        one.add_argument("source", nargs="?", default=argparse.SUPPRESS, help=f"{data} (default: demo)")
        one.add_argument("--source", default="demo", help="the same")
        one.add_argument("--plugin", action="append", default=[], help="a module that registers a backend")
    text = "write a dataset as HDF5, beton, tar or Parquet"
    command(
        _convert,
        "convert",
        text,
        "~/photos photos.h5 --size 128",
        source=data,
        dest="its suffix picks the format",
    )
    places = {"file": "the HDF5 file", "folder": "it gets train/ and test/"}
    command(_split, "split_hdf5", "split an HDF5 file in two", "data.h5 out --key X", **places)
    command(_inspect, "inspect", "show how a dataset is stored", "data.h5 --y label", file=data)
    text = "compare two runs; exit with 1 on a regression"
    compare = command(_compare, "compare", text, "old.json new.json --threshold 0.2", old=run, new=run)
    compare.add_argument(
        "--export", action="append", default=[], metavar="FILE", help="a .csv or .html to write"
    )
    compare.add_argument("--overwrite", action="store_true", help="replace a file that is no earlier export")
    command(_doctor, "", "show what is installed, what is missing and how to get it", "")
    notebooks = command(
        _notebooks, "", "copy the notebooks and the manual", "lessons", folder="where to put them"
    )
    notebooks.add_argument("--overwrite", action="store_true", help="replace notebooks that differ")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 for a failed case or a regression, and with 2 for bad input."""
    try:
        args = _parser().parse_args(argv)
        return args.work(args)
    except BenchlibError as error:
        print(f"benchlib: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
