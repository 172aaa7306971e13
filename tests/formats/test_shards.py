"""Tar and Parquet shards, against the real `webdataset` and `datasets`."""

import io
import os
import tarfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import benchlib
from benchlib import BenchlibError
from tests.support import (
    CLASSES,
    COUNT,
    CPU_BACKENDS,
    SMALL,
    coded_picture,
    encoded,
    epoch_of,
    label_of,
    require_backend,
)

os.environ["HF_DATASETS_OFFLINE"] = "1"
pytestmark = pytest.mark.filterwarnings("ignore:.*no split folders", "ignore:Batches from")
EVERY_SAMPLE = list(range(COUNT))
JPEGS = [encoded(coded_picture(sample), quality=98) for sample in EVERY_SAMPLE]


def samples_of(source, **options):
    with benchlib.load(source, **{"recipe": SMALL, "workers": 1, "batch_size": 4, **options}) as loader:
        return sorted(epoch_of(loader))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    import datasets
    import webdataset

    folder = tmp_path_factory.mktemp("theirs")
    (folder / "tar").mkdir()
    with webdataset.ShardWriter(str(folder / "tar" / "train-%03d.tar"), maxcount=10, verbose=0) as shards:
        for sample in EVERY_SAMPLE:
            image = {"jpg": JPEGS[sample]} if sample % 5 else {"png": coded_picture(sample)}
            more = {"json": {"weight": sample / 2, "site": sample // 8}, "pyd": {"a": 1}}
            shards.write({"__key__": f"n/{sample}", **image, "cls": label_of(sample), **more})
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES)})
    rows = {"image": [{"bytes": data, "path": f"{n}.jpg"} for n, data in enumerate(JPEGS)]}
    whole = datasets.Dataset.from_dict({**rows, "label": [*map(label_of, EVERY_SAMPLE)]}, features)
    for name, rows in (
        ("train-00000", range(9)),
        ("train-00001", range(9, COUNT)),
        ("validation-0", [1, 20]),
    ):
        (folder / "parquet" / "data").mkdir(parents=True, exist_ok=True)
        whole.select(rows).to_parquet(folder / "parquet" / "data" / f"{name}.parquet", batch_size=4)
    return folder


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("source", ["tar/train-*.tar", "parquet"])
def test_we_read_what_they_write(theirs, source, backend):
    require_backend(backend)
    assert samples_of(theirs / source, backend=backend) == EVERY_SAMPLE


def test_their_names_fields_and_splits(theirs):
    assert samples_of(theirs / "tar/train-{001..002}.tar") == EVERY_SAMPLE[10:]
    assert samples_of(theirs / "parquet", split="val") == [1, 20]
    assert benchlib.load(theirs / "parquet").classes == CLASSES
    assert [benchlib.load(theirs / kind).names[12] for kind in ("tar", "parquet")] == ["n/12", "12.jpg"]
    ((_, weights),) = benchlib.load(theirs / "tar", y="weight", shuffle=False)
    assert torch.equal(weights, torch.arange(COUNT) / 2)
    sides = [
        samples_of(theirs / "tar", val_fraction=0.5, group="site", split=split) for split in ("train", "val")
    ]
    assert not {sample // 8 for sample in sides[0]} & {sample // 8 for sample in sides[1]}


def test_row_groups_are_read_once_in_a_small_buffer_also_for_own_code(theirs, monkeypatch):
    from benchlib.data.formats.parquet import ParquetShards

    reads, read = [], ParquetShards._read_group
    monkeypatch.setattr(
        ParquetShards, "_read_group", lambda self, group: reads.append(group) or read(self, group)
    )
    assert samples_of(theirs / "parquet", buffer_mb=0.03, batch_size=2) == EVERY_SAMPLE
    assert sorted(reads) == list(range(7))
    assert samples_of(theirs / "parquet", transform=lambda picture: picture.resize((8, 8))) == EVERY_SAMPLE


@pytest.mark.parametrize("source", ["tar", "parquet"])
def test_they_pass_verification(theirs, source):
    verdict = benchlib.verify(theirs / source, image_size=16, workers=1)
    assert (verdict.problems, verdict.training_checked) == ((), True)


def test_they_read_what_we_write(tree, tmp_path):
    import datasets
    import webdataset

    originals = [(path.read_bytes(), label_of(int(path.stem))) for path in sorted(tree.glob("*/*"))]
    tars, parquets = (
        benchlib.convert(tree, tmp_path / f"train.{kind}", shards=3) for kind in ("tar", "parquet")
    )
    shards = webdataset.WebDataset(str(tars), shardshuffle=False)
    assert [(sample["jpg"], int(sample["cls"])) for sample in shards] == originals
    table = datasets.Dataset.from_parquet(
        [*map(str, sorted(tmp_path.glob("*.parquet")))], cache_dir=tmp_path / "hf"
    )
    assert (table.features["label"].names, table[1]["image"].size) == (CLASSES, (37, 52))
    undecoded = table.cast_column("image", datasets.Image(decode=False))
    assert [(row["image"]["bytes"], row["label"]) for row in undecoded] == originals
    assert benchlib.load(tars).classes == benchlib.load(parquets).classes == CLASSES


def test_fewer_shards_replace_more_and_a_shuffle_goes_over_all(tree, tmp_path):
    for count in (4, 2):
        pattern = benchlib.convert(tree, tmp_path / "a.tar", shards=count, shuffle=True)
    assert samples_of(tmp_path / "a-*.tar") == samples_of(pattern) == EVERY_SAMPLE
    assert samples_of(tmp_path / "a-000000.tar") != EVERY_SAMPLE[:12]


def tar_of(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_a_tar_of_class_folders_and_names_that_lead_outside(tmp_path):
    members = {f"../../{CLASSES[label_of(n)]}/{n}.jpg": data for n, data in enumerate(JPEGS)}
    path = tar_of(tmp_path / "a.tar", members)
    assert samples_of(path) == samples_of(path, backend="hdf5") == EVERY_SAMPLE
    assert not list(tmp_path.parents[1].glob(CLASSES[0]))


def test_samples_that_lack_something_are_named_or_skipped(tmp_path):
    members = {f"{n}.jpg": JPEGS[n] for n in (0, 1, 8, 9)} | {
        f"{n}.cls": b"%d" % label_of(n) for n in (0, 2, 8, 9)
    }
    path = tar_of(tmp_path / "a.tar", members | {"9.jpg": b"no image"})
    with pytest.raises(BenchlibError, match=r"1 in .*a\.tar has no target, and 1 more"):
        benchlib.load(path)
    with pytest.warns(UserWarning, match="Leaving out"):
        assert samples_of(path, on_error="skip") == [0, 8]
    with pytest.raises(BenchlibError, match=r"Choose with x= from: jpg, seg\.png"):
        benchlib.load(tar_of(tmp_path / "b.tar", {"0.jpg": JPEGS[0], "0.seg.png": JPEGS[0], "0.cls": b"0"}))
    with pytest.raises(BenchlibError, match="is compressed"):
        benchlib.load(tar_of(tmp_path / "c.tar.gz", members, "w:gz"))


def test_a_sample_over_the_limit_is_refused_by_its_header(tmp_path):
    (member := tarfile.TarInfo("huge.jpg")).size = 1 << 32
    (tmp_path / "a.tar").write_bytes(member.tobuf() + bytes(1024))
    with pytest.raises(BenchlibError, match=r"huge\.jpg in .*a\.tar has .* over the limit of 256 MiB"):
        benchlib.load(tmp_path / "a.tar")


@pytest.mark.parametrize("name", ["tar/train-000.tar", "parquet/data/train-00000.parquet"])
@given(data=st.data())
def test_a_shard_that_is_cut_anywhere_is_refused_by_name(theirs, tmp_path_factory, name, data):
    whole = (theirs / name).read_bytes()
    used = len(whole.rstrip(b"\0"))
    cut = data.draw(st.integers(0, used - 1) | st.integers(0, used // 512).map(lambda blocks: 512 * blocks))
    path = tmp_path_factory.mktemp("cut") / f"cut{(theirs / name).suffix}"
    path.write_bytes(whole[:cut])
    with pytest.raises(BenchlibError, match=path.name):
        benchlib.load(path)


def test_a_damaged_header_does_not_end_a_tar_early(theirs, tmp_path):
    content = bytearray((theirs / "tar/train-000.tar").read_bytes())
    with tarfile.open(theirs / "tar/train-000.tar") as archive:
        content[archive.getmember("n/5.cls").offset] ^= 1
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(BenchlibError, match=r"a\.tar: it is cut short or damaged"):
        benchlib.load(tmp_path / "a.tar")


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_a_shard_that_is_replaced_under_a_loader_is_an_error(tree, tmp_path, suffix):
    path = benchlib.convert(tree, tmp_path / f"a.{suffix}")
    with benchlib.load(path, recipe=SMALL) as loader:
        benchlib.convert(tree, path, shuffle=True)
        with pytest.raises(BenchlibError, match=path.name):
            list(loader)
