"""Opening shards reads little, and only once on a machine."""

import io
import tarfile
from contextlib import contextmanager

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import webdataset

import benchlib
from benchlib.base.cache import cache_dir
from benchlib.data.formats import tar_index
from tests.sources.test_web import serving
from tests.support import CLASSES, COUNT, ROOT, SMALL, coded_picture, encoded, epoch_of, label_of, on_ranks

OPTIONS = {"recipe": SMALL, "workers": 0, "shuffle": False}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHLIB_CACHE", str(tmp_path / "cache"))


@contextmanager
def counting(folder):
    """Yields a URL, and a list that gets the length of each range that is asked for."""
    lengths = []

    def note(request):
        if part := request.headers["Range"]:
            first, last = map(int, part[6:].split("-"))
            lengths.append(last + 1 - first)

    with serving(folder, before=note) as url:
        yield url, lengths


def test_a_converted_shard_opens_with_one_small_read(varied_tree, tmp_path):
    benchlib.convert(varied_tree, tmp_path / "t.tar", shards=2, workers=0)
    with counting(tmp_path) as (url, lengths):
        loader = benchlib.load(f"{url}/t-{{000000..000001}}.tar", **OPTIONS)
        assert lengths == [32 << 10] * 2
        assert (tmp_path / "t-000000.tar").stat().st_size > 4 * lengths[0]
        assert np.concatenate([labels for _, labels in loader]).tolist() == [n // 26 for n in range(130)]


@pytest.mark.parametrize("name", ["a.h5", "masks.tar", "captions.tar", "objects.tar"])
def test_the_index_in_a_shard_is_what_reading_it_finds(name, tmp_path, monkeypatch):
    shard = benchlib.convert(
        ROOT / "tests" / "stored" / "v3" / name, tmp_path / "a.tar", split="all", workers=0
    )
    monkeypatch.setattr(tar_index, "_LEAST_TAIL_BYTES", 11_800)  # so that its start takes a second read
    table, about = tar_index.index_of(shard)
    assert not list(
        cache_dir("indexes").glob(f"{tar_index.digest(tar_index.VERSION, tar_index.file_stamp(shard))}*")
    )
    monkeypatch.setattr(tar_index, "_index_within", lambda shard: None)
    assert (table, about) == tar_index.index_of(shard)


def test_webdataset_passes_over_the_index_and_an_appended_sample_is_seen(tree, tmp_path):
    shard = benchlib.convert(tree, tmp_path / "a.tar", workers=0)
    assert len(list(webdataset.WebDataset(str(shard), shardshuffle=False))) == COUNT
    with tarfile.open(shard, "a") as archive:
        for name, content in (("more.jpg", encoded(coded_picture(0))), ("more.cls", b"0")):
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    assert epoch_of(benchlib.load(shard, **OPTIONS)) == [*range(COUNT), 0]


def test_the_pinned_shard_with_an_index():
    shard = ROOT / "tests" / "stored" / "v3" / "indexed.tar"
    assert tar_index._index_within(shard)
    assert epoch_of(benchlib.load(shard, split="all", **OPTIONS)) == list(range(COUNT))


def test_ranks_of_a_machine_read_the_shards_once(tree, tmp_path):
    benchlib.convert(tree, tmp_path / "site" / "t.tar", shards=4, workers=0)
    with counting(tmp_path / "site") as (url, lengths):
        source = f"{url}/t-{{000000..000003}}.tar"
        assert on_ranks(3, lambda: benchlib.load(source).classes, tmp_path) == [CLASSES] * 3
    assert len(lengths) == 4


@pytest.mark.parametrize("as_dictionary", [False, True])
def test_parquet_reads_only_the_columns_that_are_needed(tmp_path, as_dictionary):
    images = pyarrow.array([encoded(coded_picture(n)) + bytes(20_000) for n in range(COUNT)])
    columns = {
        "image": images.dictionary_encode() if as_dictionary else images,
        "label": [*map(label_of, range(COUNT))],
        "embedding": list(np.random.default_rng(0).random((COUNT, 8000))),
        "height": list(range(COUNT)),
    }
    pyarrow.parquet.write_table(
        pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=8, compression="none"
    )
    with counting(tmp_path) as (url, lengths):
        loader = benchlib.load(f"{url}/a.parquet", **OPTIONS)
        assert sum(lengths) < 0.15 * (tmp_path / "a.parquet").stat().st_size
        assert epoch_of(loader) == list(range(COUNT))
        ((_, _, more),) = benchlib.load(f"{url}/a.parquet", columns=["Height"], **OPTIONS)
    assert more["Height"].tolist() == list(range(COUNT))
