"""Measures every timing of docs/benchmarks.md, one program after another. Run it on a quiet machine."""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# Each program, and its arguments. Words in capitals stand for this command's own.
PROGRAMS = (
    "trust demo --check scatter --rounds 3",
    "trust demo --check itself --rounds 10",
    "trust demo --check epochs --rounds 3",
    "reference PHOTOS --results RESULTS",
    "datasets PHOTOS --rounds 3",
    "annotations COCO",
    "native PHOTOS --rounds 3 --seconds 1",
    "photos PHOTOS --rounds 3",
    "remote PHOTOS --seconds 1",
    "shards PHOTOS",
    "watching",
    "projection PHOTOS",
    "recipes PHOTOS --rounds 3 --seconds 1",
    "regression",
    "sources PHOTOS --rounds 3",
    "overhead PHOTOS --rounds 3 --seconds 2",
    "peers PHOTOS",
    "hdf5 PHOTOS --only read",
)


def _printed_by(program: str, folders: dict[str, str]) -> tuple[str, bool]:
    """Runs a program in an interpreter of its own. Returns what it printed, and whether it worked."""
    name, *arguments = (folders.get(word, word) for word in program.split())
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip(), done.returncode == 0


def main(argv: Sequence[str] | None = None) -> None:
    names = [program.split()[0] for program in PROGRAMS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("photos", help="the reference photo set")
    parser.add_argument("--coco", required=True, help="some of COCO's photos, with their annotations")
    parser.add_argument("--results", default="results/local", help="the folder that gets figures.txt")
    parser.add_argument("--only", nargs="+", choices=sorted({*names}), default=names)
    args = parser.parse_args(argv)
    folders = {name.upper(): value for name, value in vars(args).items() if name != "only"}
    Path(args.results).mkdir(parents=True, exist_ok=True)
    failed = []
    with Path(args.results, "figures.txt").open("w") as figures:
        for name, program in zip(names, PROGRAMS, strict=True):
            if name not in args.only:
                continue
            began = time.monotonic()
            printed, worked = _printed_by(program, folders)
            if not worked:
                failed.append(name)
            ending = f"{time.monotonic() - began:.0f} s" if worked else "FAILED"
            for file in (sys.stdout, figures):
                print(f"## {program} ({ending})\n{printed}\n", file=file, flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
