import h5py
import numpy as np
import pytest

import benchlib


def inspected(tmp_path, labels=None, **options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((400, 8, 8, 3), np.uint8), **options)
        file["y"] = np.arange(400) % 10 if labels is None else labels
    return benchlib.inspect(tmp_path / "a.h5")


def test_big_compressed_chunks(tmp_path):
    report = inspected(tmp_path, np.arange(400) // 40, chunks=(100, 8, 8, 3), compression="lzf")
    assert (report.layout, report.chunk_bytes, report.filters, report.read_amplification) == (
        "nhwc",
        19200,
        ("lzf",),
        100,
    )
    assert "chunk=1" in report.advice[0]
    assert "shuffle=True" in report.advice[1]
    assert "100x for a shuffled read" in str(report)


@pytest.mark.parametrize(
    ("options", "amplification", "advice"),
    [
        ({}, 1, []),
        ({"chunks": (1, 8, 8, 3), "compression": "gzip"}, 1, []),
        ({"chunks": (100, 8, 8, 3)}, 1, ["rdcc_nbytes=0"]),
        ({"chunks": (100, 8, 8, 3), "compression": False}, 100, ["compression=False", "decompresses 100"]),
        ({"chunks": (50, 4, 4, 1), "compression": "gzip"}, 50, ["decompresses 50", "cut into 12 chunks"]),
    ],
)
def test_amplification_and_advice(tmp_path, options, amplification, advice):
    report = inspected(tmp_path, **options)
    assert report.read_amplification == amplification
    assert all(words in sentence for words, sentence in zip(advice, report.advice, strict=True))


def test_encoded_images_and_other_formats(tree, tmp_path):
    report = benchlib.inspect(benchlib.convert(tree, tmp_path / "a.h5", encoding="jpeg"))
    assert (report.layout, report.samples, report.read_amplification, report.advice) == ("jpeg", 23, 1, ())
    assert (benchlib.inspect(tree).samples, benchlib.inspect(tree).chunks) == (23, None)
    assert benchlib.inspect(benchlib.convert(tree, tmp_path / "a.parquet")).read_amplification == 23
