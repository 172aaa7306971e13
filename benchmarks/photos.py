"""`native` on original photos: with and without its index, with pip alone, on phone photos and on PNG."""

import os
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

import benchlib
from benchlib.bench.isolation import Isolation
from benchlib.data.decoding import turbojpeg
from benchlib.data.formats.source import open_source
from benchmarks.rounds import arguments, compare, in_rounds

WORKERS = 2
_PHONE_SIZE, _PHONE_TILES = (4032, 3024), 8
_COPIES = 8

NATIVE: dict[str, Any] = {"backend": "native"}
CASES: dict[str, dict[str, dict[str, Any]]] = {
    "originals": {
        "native": NATIVE,
        "dali-cpu": {"backend": "dali-cpu"},
        "pytorch": {"backend": "pytorch"},
        "native, first epoch": {**NATIVE, "first": True},
        "native without its index": {**NATIVE, "jpeg_index": False},
        "native with pip alone": {**NATIVE, "pip_alone": True},
    },
    "phone": {
        "native": NATIVE,
        "pytorch": {"backend": "pytorch"},
        "native, first epoch": {**NATIVE, "first": True},
    },
    "png": {"native": NATIVE, "pytorch": {"backend": "pytorch"}},
    "webp": {"native": NATIVE, "pytorch": {"backend": "pytorch"}},
}


def _like_a_phones(photos: list[Image.Image], file: Path) -> None:
    """12 megapixels of other photos side by side, turned by EXIF, with bytes after the end."""
    whole, exif = Image.new("RGB", _PHONE_SIZE), Image.Exif()
    width, height = (side // _PHONE_TILES for side in _PHONE_SIZE)
    for number, photo in enumerate(photos):
        whole.paste(
            photo.resize((width, height)), (number % _PHONE_TILES * width, number // _PHONE_TILES * height)
        )
    exif[ExifTags.Base.Orientation] = 6
    whole.save(file, "JPEG", quality=90, exif=exif)
    with file.open("ab") as appended:
        appended.write(bytes(range(200)) * 200)


def _written(case: str, source: str, folder: Path, count: int) -> Path:
    samples, rng = open_source(source), np.random.default_rng(0)
    for number, index in enumerate(
        rng.integers(len(samples), size=count // _COPIES if case == "phone" else count)
    ):
        (
            file := folder / case / str(number % 2) / f"{number}.{'jpg' if case == 'phone' else case}"
        ).parent.mkdir(parents=True, exist_ok=True)
        if case == "phone":
            _like_a_phones([*map(samples.image, rng.integers(len(samples), size=_PHONE_TILES**2))], file)
        else:
            samples.image(index).save(file)
        for copy in range(1, _COPIES):
            file.with_stem(f"{number}-{copy}").write_bytes(file.read_bytes())
    return folder / case


def _epoch_rate(
    source: Any, epoch: int, first: bool = False, pip_alone: bool = False, **options: Any
) -> float:
    if pip_alone:
        os.environ["BENCHLIB_TURBOJPEG"] = "none"
        turbojpeg.library.cache_clear()
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update({"BENCHLIB_CACHE": empty} if first else {})
        with benchlib.load(source, workers=WORKERS, copy=False, **options) as loader:
            if not first:
                loader.build_index()
                next(iter(loader))  # so that its workers have started
            loader.set_epoch(epoch + 1)
            began = time.perf_counter()
            return sum(len(labels) for _, labels in loader) / (time.perf_counter() - began)


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--photos", type=int, default=256, help="how many to write as PNG or WebP")
    args = parser.parse_args(argv)
    with Isolation(timeout_s=600) as isolation, tempfile.TemporaryDirectory() as folder:

        def rate(source: Any, options: dict[str, Any], round: int) -> float:
            return isolation.call(partial(_epoch_rate, source, round, **options), WORKERS)

        for case in args.cases:
            source = (
                args.source if case == "originals" else _written(case, args.source, Path(folder), args.photos)
            )
            rates = in_rounds(
                {name: partial(rate, source, one) for name, one in CASES[case].items()}, args.rounds
            )
            print(
                f"\n{case}",
                *(compare(rates, "native", name) for name in list(rates)[1:]),
                sep="\n",
                flush=True,
            )
            if case == "originals":
                print(compare(rates, "native, first epoch", "dali-cpu"), flush=True)


if __name__ == "__main__":
    main()
