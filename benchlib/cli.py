"""The `benchlib` command. Each subcommand is one call of the API, whose arguments are its flags."""

import argparse
import inspect
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import benchlib
from benchlib.arguments import argument_of
from benchlib.errors import BenchlibError, check_names, printable
from benchlib.system import atomic

_MORE = "Any other argument of benchlib.{} is a flag too, as in: {}"


def _options(flags: Sequence[str], function: Callable[..., Any] | None) -> dict[str, Any]:
    """`--batch-size 32`, `--workers=1,2`, and `--overwrite` for true."""
    texts: dict[str, Any] = {}
    name = None
    for word in flags:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            texts[name := flag.replace("-", "_")] = value if equals else True
        elif name is not None and texts[name] is True:
            texts[name] = word
        else:
            raise BenchlibError(
                f"Cannot place {word!r}. Give options as --name value, and lists with commas."
            )
    parameters = inspect.signature(function).parameters.values() if function else []
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        check_names("option", texts, [p.name for p in parameters if p.kind is p.KEYWORD_ONLY])
    return {name: argument_of(name, text) for name, text in texts.items()}


def _bench(args: argparse.Namespace, flags: Sequence[str]) -> int:
    from benchlib.bench.runner import check_something_ran
    from benchlib.loading.ranks import rank_and_world_size, under_torchrun
    from benchlib.loading.registry import import_plugins
    from benchlib.results import summary

    import_plugins(args.plugin)
    options = {"source": args.source, "baseline": True, "sample": 2048, **_options(flags, benchlib.run)}
    table = benchlib.run(**{"ranks": "torchrun" if under_torchrun() else 1, **options})
    check_something_ran(table, {"backend": "usual", **options})
    if rank_and_world_size()[0] == 0:
        print(summary.readable(table).to_string(index=False), "", *summary.not_timed(table), sep="\n")
        more = summary.how_to_ask_for_more(options.get("backend", "usual"))
        print(*summary.conclusion(table), *more, f"Results: {printable(table.attrs['path'])}", sep="\n")
    return int((table["status"] == "failed").any())


def _convert(args: argparse.Namespace, flags: Sequence[str]) -> int:
    print(printable(benchlib.convert(args.source, args.dest, **_options(flags, benchlib.convert))))
    return 0


def _split(args: argparse.Namespace, flags: Sequence[str]) -> int:
    print(
        *map(printable, benchlib.split_hdf5(args.file, args.folder, **_options(flags, benchlib.split_hdf5))),
        sep="\n",
    )
    return 0


def _inspect(args: argparse.Namespace, flags: Sequence[str]) -> int:
    print(benchlib.inspect(args.file, **_options(flags, benchlib.inspect)))
    return 0


def _compare(args: argparse.Namespace, flags: Sequence[str]) -> int:
    from benchlib.results import changes

    options = _options(flags, benchlib.compare)
    table = benchlib.compare(args.old, args.new, **options)
    print(changes.readable(table).to_string(index=False), "", *changes.conclusion(table), sep="\n")
    for dest in args.export:
        benchlib.export_results(table, dest)
    try:
        benchlib.check_regression(args.old, args.new, **options)
    except BenchlibError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


def _doctor(args: argparse.Namespace, flags: Sequence[str]) -> int:
    from benchlib.doctor import findings

    _options(flags, None)
    for well, what, details in findings():
        print(f"{'ok' if well else '--'}  {what:<17} {details}", flush=True)
    return 0


def _notebooks(args: argparse.Namespace, flags: Sequence[str]) -> int:
    _options(flags, None)
    package = Path(benchlib.__file__).parent
    home = package / "_notebooks" if (package / "_notebooks").is_dir() else package.parent / "notebooks"
    copies = {path: Path(args.folder).expanduser() / path.name for path in sorted(home.glob("*.ipynb"))}
    changed = [
        str(dest) for path, dest in copies.items() if dest.exists() and dest.read_bytes() != path.read_bytes()
    ]
    if changed and not args.overwrite:
        raise BenchlibError(
            f"These exist and differ: {', '.join(changed)}. To replace them, pass --overwrite."
        )
    for path, dest in copies.items():
        with atomic(dest) as unfinished:
            shutil.copyfile(path, unfinished)
        print(printable(dest))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("benchlib", description="Compare PyTorch data loaders on your own data.")
    parser.add_argument("--version", action="version", version=benchlib.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(work: Callable[..., int], text: str, *positional: str, more: str | None = None) -> Any:
        one = commands.add_parser(
            work.__name__[1:], help=text, description=text, epilog=more, allow_abbrev=False
        )
        one.set_defaults(work=work)
        for name in positional:
            one.add_argument(name)
        return one

    example = "--backend native,dali --workers 2,4 --cache cold. Put the source first."
    bench = command(_bench, "verify and time loaders, also under torchrun", more=_MORE.format("run", example))
    bench.add_argument("--source", default="demo", help="also as the first word (default: demo)")
    bench.add_argument("--plugin", action="append", default=[], help="a module that registers a backend")
    command(
        _convert,
        "write a dataset as HDF5, beton, tar or Parquet",
        "source",
        "dest",
        more=_MORE.format("convert", "--size 128"),
    )
    command(_split, "split an HDF5 file in two", "file", "folder", more=_MORE.format("split_hdf5", "--key X"))
    command(_inspect, "show how a dataset is stored", "file")
    compare = command(
        _compare,
        "compare two runs; exit with 1 on a regression",
        "old",
        "new",
        more=_MORE.format("compare", "--threshold 0.2"),
    )
    compare.add_argument(
        "--export", action="append", default=[], metavar="FILE", help="a .csv or .html to write"
    )
    command(_doctor, "show what is installed, what is missing and how to get it")
    notebooks = command(_notebooks, "copy the notebooks into a folder", "folder")
    notebooks.add_argument("--overwrite", action="store_true")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 for a failed case or a regression, and with 2 for bad input."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["bench"] and words[1:] and not words[1].startswith("-"):
        words[1] = f"--source={words[1]}"  # argparse cannot tell it from the value of a flag that it lacks
    args, flags = _parser().parse_known_args(words)
    try:
        return args.work(args, flags)
    except BenchlibError as error:
        print(f"benchlib: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
