"""Input past a limit of docs/limits.md is refused within 10 s and 2.5 GB, in a short message."""

import json
import os
import resource
import signal
import struct
import tarfile
from functools import partial

import h5py
import numpy as np
import pandas as pd
import psutil
import pyarrow
import pyarrow.parquet
import pytest

import benchlib
from benchlib import BenchlibError
from tests.support import SMALL, coded_picture, encoded, in_fresh_process, put

JPEG = encoded(coded_picture(0))
DEEP = "[" * 100_000 + "]" * 100_000


def capped(work):
    """Returns what `work` gives or its error's message, and the megabytes that it took."""
    process = psutil.Process()
    before, most = process.memory_info().rss, process.memory_info().data + 2500 * 10**6
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        outcome = work()
    except BenchlibError as error:
        outcome = str(error)
    return outcome, (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def first_batch(source, **options):
    with benchlib.load(source, recipe=SMALL, shuffle=False, workers=0, **options) as loader:
        return next(iter(loader))[1].numpy()


def sparse_file(path, start, size):
    os.truncate(put(path, start), size)
    return path


def headerless_table(folder):
    return put(folder / "a.csv", b"1" * 5000 + b".jpg,cat\n2.jpg,dog\n")


def tar_header(folder):
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.XHDTYPE, 6 * 10**9
    return sparse_file(folder / "a.tar", header.tobuf(tarfile.GNU_FORMAT), 7 * 10**9)


def huge_jpeg(folder):
    put(folder / "b" / "1.jpg", JPEG)
    return sparse_file(folder / "a" / "1.jpg", JPEG, 8 * 10**9).parents[1]


def many_rows(folder, rows=10**10):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("images", (rows, 8, 8, 3), "u1", chunks=(1, 8, 8, 3))
        file.create_dataset("labels", (rows,), "i8", chunks=(1000,))
    return folder / "a.h5"


def repeated(cell, count=5000):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(count, np.int32), [cell])


def parquet(folder, metadata=None, **columns):
    table = pyarrow.table(columns, metadata=metadata)
    pyarrow.parquet.write_table(
        table, folder / "a.parquet", store_schema=bool(metadata), write_statistics=False
    )
    return folder / "a.parquet"


def huge_webp(folder):
    header = b"VP8X" + struct.pack("<II", 10, 0) + (16000).to_bytes(3, "little") * 2
    body = header + encoded(coded_picture(0), "WEBP")[12:]
    put(folder / "b" / "1.jpg", JPEG)
    return put(folder / "a" / "1.webp", b"RIFF" + struct.pack("<I", len(body) + 4) + b"WEBP" + body).parents[
        1
    ]


def deep_json_in_tar(folder, depth=100_000):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for name, data in {"1.jpg": JPEG, "1.json": b'{"label": %b}' % (b"[" * depth + b"]" * depth)}.items():
            archive.add(put(folder / name, data), name)
    return folder / "a.tar"


def deep_groups(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file["/".join("g" * 2000) + "/x"] = np.zeros((2, 8, 8, 3), np.uint8)
    return folder / "a.h5"


def huge_cell(folder, rows_before):
    put(folder / "1.jpg", JPEG)
    rows = b"1.jpg,cat\n" * rows_before + b"1" * 50 * 10**6 + b".jpg,dog\n"
    return put(folder / "a.csv", b"image,label\n" + rows)


REFUSED = {
    "headerless table": (headerless_table, "a.csv"),
    "tar header": (tar_header, "over the limit of 64 MiB"),
    "8 GB jpg": (huge_jpeg, "over the limit of 256 MiB"),
    "1e10 rows": (many_rows, "over the limit"),
    "9e8 empty rows": (partial(many_rows, rows=9 * 10**8), "never written"),
    "repeated text": (
        lambda f: parquet(f, image=repeated(JPEG), label=repeated("x" * 10**6)),
        "limit of 1 GiB",
    ),
    "repeated paths": (lambda f: parquet(f, image=repeated("x" * 10**6), label=[0] * 5000), "limit of 1 GiB"),
    "webp header": (huge_webp, "megapixels"),
    "deep json in tar": (deep_json_in_tar, "a.tar"),
    "less deep json in tar": (partial(deep_json_in_tar, depth=500), "a.tar"),
    "deep metadata": (lambda f: parquet(f, {"huggingface": DEEP}, image=[JPEG], label=[0]), "metadata"),
    "deep json lines": (lambda f: put(f / "a.jsonl", b'{"a": %b}' % DEEP.encode()), "a.jsonl"),
    "deep groups": (deep_groups, "nested over 100"),
    "brace ranges": (lambda f: f / "{0..999999999}-{0..999999999}.tar", "stands for"),
    "early cell": (partial(huge_cell, rows_before=1), "a line is over the limit"),
    "late cell": (partial(huge_cell, rows_before=100), "a.csv"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_refusal_is_quick_small_and_short(tmp_path, name):
    make, expected = REFUSED[name]
    message, megabytes = in_fresh_process(capped, partial(first_batch, make(tmp_path)))
    assert expected in message
    assert len(message) < 5000
    assert megabytes < (2500 if "cell" in name else 500)


def test_deep_json_in_a_results_file(tmp_path):
    with pytest.raises(BenchlibError, match="damaged"):
        benchlib.read_results(put(tmp_path / "a.json", DEEP.encode()))


def test_a_row_group_that_repeats_one_image_to_5_gb_loads(tmp_path):
    source = parquet(tmp_path, image=repeated(JPEG.ljust(10**6, b"\0")), label=np.arange(5000) % 2)
    labels, megabytes = in_fresh_process(capped, partial(first_batch, source))
    assert (labels.tolist(), megabytes < 500) == ([0, 1] * 32, True)


def test_many_rows_with_many_possible_tags_take_little_memory(tmp_path):
    count = 20_000
    put(tmp_path / "0.jpg", JPEG)
    for number in range(1, count):
        os.link(tmp_path / "0.jpg", tmp_path / f"{number}.jpg")
    tags = [json.dumps([f"t{n:05}", f"t{(n + 7) % count:05}"]) for n in range(count)]
    pd.DataFrame({"image": [f"{n}.jpg" for n in range(count)], "tags": tags}).to_csv(tmp_path / "a.csv")
    work = partial(first_batch, tmp_path / "a.csv", target="multilabel", y="tags")
    labels, megabytes = in_fresh_process(capped, work)
    assert np.array_equal(labels, np.eye(64, count) + np.eye(64, count, 7))
    assert megabytes < 500
