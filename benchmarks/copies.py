"""What does each kind of copy cost a pretrained classifier?"""

import argparse
from collections.abc import Sequence
from typing import Any

import benchlib

COPIES: dict[str, dict[str, Any]] = {
    "the originals": {},
    "short side 256, raw": {"encoding": "raw"},
    "short side 256, JPEG": {"encoding": "jpeg"},
    "centre square 256, raw": {"format": "hdf5"},
    "long side 256, raw": {"encoding": "raw", "size": 256},
    "long side 256, JPEG": {"encoding": "jpeg", "size": 256},
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--judge", default="resnet50.a1_in1k")
    parser.add_argument("--samples", type=int, default=300)
    args = parser.parse_args(argv)
    for name, options in COPIES.items():
        how: dict[str, Any] = {"backend": "native", "split": "all", **options}
        verdict = benchlib.verify(args.source, samples=args.samples, judge=args.judge, **how)
        with benchlib.load(args.source, **how) as loader:
            size = loader.samples.disk_bytes / len(loader.samples)
        print(
            f"{name}: {size / 1000:,.0f} kB an image; pixel error {verdict.pixel_error:.2f}; "
            f"agreement {verdict.agreement:.1%} of {verdict.samples_compared}",
            flush=True,
        )


if __name__ == "__main__":
    main()
