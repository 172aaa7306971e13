"""Shards from elsewhere are read from start to end, and give what their index would."""

import json
import pickle
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import webdataset
from PIL import Image

import benchlib
from benchlib import BenchlibError
from benchlib.loading.streaming import choice
from tests.sources.test_web import serving
from tests.support import encoded, on_ranks

LENGTHS = [30, 22, 41, 17, 26, 35, 19, 28, 33, 24]
COUNT = sum(LENGTHS)
OPTIONS = {"recipe": "none", "dtype": "uint8", "batch_size": 8, "workers": 1, "seed": 0, "stream": True}
NAMES = list("abcdefg")


def picture(number):
    """Its first pixel holds its number. The rest is noise, so that it takes some room."""
    pixels = np.random.default_rng(number).integers(0, 256, (24, 24, 3), np.uint8)
    pixels[0, 0] = *divmod(number, 100), 0
    return encoded(Image.fromarray(pixels), "PNG")


def write_shards(folder, label_of=lambda number: number % 7):
    folder.mkdir()
    for shard, numbers in enumerate(np.split(np.arange(COUNT), np.cumsum(LENGTHS)[:-1])):
        numbers = numbers.tolist()
        with webdataset.TarWriter(str(folder / f"t-{shard:02}.tar")) as writer:
            for n in numbers:
                about = {"weight": n / 4, "kind": NAMES[n % 7]}
                writer.write(
                    {
                        "__key__": f"{n:04}",
                        "png": picture(n),
                        "cls": label_of(n),
                        "txt": f"number {n}",
                        "json": about,
                    }
                )
        columns = {
            "image": [{"bytes": picture(n), "path": None} for n in numbers],
            "label": [*map(label_of, numbers)],
        }
        columns |= {"txt": [f"number {n}" for n in numbers], "weight": [n / 4 for n in numbers]}
        pyarrow.parquet.write_table(
            pyarrow.table(columns), folder / f"t-{shard:02}.parquet", row_group_size=10
        )
    return folder


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("streamed") / "set")


@pytest.fixture
def few_are_many(monkeypatch):
    monkeypatch.setattr(choice, "_MOST_INDEXED_SHARDS", 4)


def load(source, **options):
    return benchlib.load(source, backend="native", **OPTIONS | options)


def numbers_in(images):
    return (100 * images[:, 0, 0, 0].int() + images[:, 1, 0, 0]).tolist()


def epoch(loader, batches=None):
    pairs = [
        pair
        for images, labels in islice(loader, batches)
        for pair in zip(numbers_in(images), labels, strict=True)
    ]
    return [(number, label.item() if torch.is_tensor(label) else label) for number, label in pairs]


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"y": "weight"},
        {"target": "text"},
        {"unlabelled": True},
        {"classes": NAMES},
        {"classes": list("6543210")},
        {"target_transform": lambda label: label + 1, "transform": lambda image: image.copy(), "workers": 2},
    ],
)
def test_a_stream_has_the_samples_and_targets_of_the_index(shards, suffix, options):
    source = shards / f"t-*.{suffix}"
    wanted = epoch(load(source, stream=False, shuffle=False, **options))
    assert epoch(load(source, shuffle=False, **options)) == wanted
    with load(source, buffer_mb=0.1, **options) as loader:
        first, second = epoch(loader), epoch(loader)
        loader.set_epoch(0)
        assert epoch(pickle.loads(pickle.dumps(loader))) == first != second
    assert sorted(first) == sorted(second) == wanted


def test_names_need_classes_and_a_bad_cell_is_named(shards):
    assert sorted(epoch(load(shards / "*.tar", y="kind", classes=NAMES[::-1]))) == [
        (n, 6 - n % 7) for n in range(COUNT)
    ]
    with pytest.raises(BenchlibError, match="cannot be streamed: the names in kind need classes="):
        load(shards / "*.tar", y="kind")
    with pytest.raises(
        BenchlibError, match=r"The kind of \d+ in .*\.tar is 'g', which is not among classes="
    ):
        epoch(load(shards / "*.tar", y="kind", classes=NAMES[:-1]))


@pytest.mark.parametrize("options", [{"val_fraction": 0.2}, {"with_index": True}, {"on_error": "skip"}])
def test_what_needs_an_index_is_refused(shards, options):
    with pytest.raises(BenchlibError, match="needs an index"):
        load(shards / "*.tar", **options)


def test_what_a_stream_does_not_know_is_an_error(shards):
    loader = load(shards / "*.tar")
    with pytest.raises(TypeError, match="is streamed"):
        len(loader)
    with pytest.raises(BenchlibError, match="how many classes"):
        _ = loader.classes
    assert (
        benchlib.run(
            shards / "*.tar", backend="native", stream=True, encoding=None, results_dir=shards.parent
        )["status"][0]
        == "skipped"
    )


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_remote_shards_stream_by_themselves_and_no_byte_comes_twice(shards, few_are_many, suffix):
    asked = []
    with serving(
        shards, before=lambda request: asked.append((request.path, request.headers["Range"]))
    ) as url:
        loader = load(f"{url}/t-{{00..09}}.{suffix}", stream=None)
        asked.clear()
        assert "a stream of 10 shards" in repr(loader)
        assert sorted(epoch(loader)) == [(n, n % 7) for n in range(COUNT)]
        ranges = [(path, *map(int, part[6:].split("-"))) for path, part in asked if part]
        assert loader.shuffle_quality() > 0.9
    footers = 1 if suffix == "tar" else 2  # these shards are so small that a footer's read is all of one
    for path, size in Counter({path: (shards / path[1:]).stat().st_size for path, _, _ in ranges}).items():
        assert sum(last + 1 - first for other, first, last in ranges if other == path) <= footers * size


def test_sorted_shards_and_our_own_are_indexed(tmp_path, few_are_many):
    write_shards(tmp_path / "sorted", label_of=lambda number: number // 40)
    own = benchlib.convert(
        tmp_path / "sorted" / "*.tar", tmp_path / "own" / "t.tar", shards=6, shuffle=True, workers=0
    )
    with serving(tmp_path) as url:
        for source in ("sorted/t-{00..09}.tar", f"own/{own.name}"):
            assert len(load(f"{url}/{source}", stream=None)) == -(-COUNT // 8)
    with pytest.warns(UserWarning, match="are sorted"):
        load(tmp_path / "sorted" / "*.tar")
    assert epoch(load(own, shuffle=False)) == epoch(load(own, shuffle=False, stream=False))


def test_a_state_of_an_indexed_loader_resumes_where_shards_now_stream(shards, few_are_many):
    with serving(shards) as url:
        indexed, source = load(f"{url}/t-{{00..09}}.tar", stream=False), f"{url}/t-{{00..09}}.tar"
        whole = epoch(indexed)
        indexed.set_epoch(0)
        epoch(indexed, 3)
        (resumed := load(source, stream=None)).load_state_dict(indexed.state_dict())
        assert epoch(resumed) == whole[24:]


def test_a_cut_shard_is_an_error(shards, tmp_path):
    (tmp_path / "a.tar").write_bytes((shards / "t-02.tar").read_bytes()[:-60_000])
    with pytest.raises(BenchlibError, match=r"Cannot read .*a\.tar"):
        epoch(load(tmp_path / "a.tar"))


def on_each_rank(source, batch_size, state, batches):
    loader = load(source, batch_size=batch_size, buffer_mb=0.1, seed=None)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    seen = [numbers_in(images) for images, _ in islice(loader, batches)]
    return seen, loader.state_dict()


def test_ranks_take_equally_many_batches_and_a_state_resumes_on_others(shards, tmp_path):
    state, seen = None, []
    for ranks, batch_size, batches in ((2, 4, 9), (3, 6, 4), (3, 6, 2), (2, 5, None)):
        found = on_ranks(ranks, partial(on_each_rank, shards / "*.tar", batch_size, state, batches), tmp_path)
        assert len({len(own) for own, _ in found}) == 1
        assert all(other == found[0][1] for _, other in found)
        earlier, state = set(seen), found[0][1]
        seen += (new := [number for own, _ in found for batch in own for number in batch])
        assert not earlier & set(new)
    assert set(seen) == set(range(COUNT))
    assert (state["epoch"], state["batches"]) == (1, 0)


def test_ranks_that_evaluate_get_each_sample_once(shards):
    shares = [epoch(load(shards / "*.tar", split="all", shard=(rank, 3))) for rank in range(3)]
    assert sorted(number for share in shares for number, _ in share) == list(range(COUNT))
    with pytest.raises(BenchlibError, match="need a process group"):
        epoch(load(shards / "*.tar", shard=(0, 3)))
