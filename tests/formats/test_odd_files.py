"""HDF5 files and betons that would be misread give the right samples, or an error that names the cause."""

import re
from functools import partial
from importlib import import_module

import h5py
import numpy as np
import pytest

import benchlib
from benchlib import BenchlibError
from tests.backends.test_hdf5 import LABELS, PIXELS, write
from tests.sources.test_odd_folders import warnings_of
from tests.support import require_backend, stored

NAMES = np.array([b"ant", b"bee", b"cow", b"dog"])[LABELS]
IDS = np.arange(100, 112)


def assert_stored(source, backend, pixels=PIXELS, **options):
    images, labels = stored(source, backend, batch_size=5, **options)
    assert np.array_equal(images, pixels)
    assert labels == LABELS.tolist()


def linked(folder, name="images", **storage):
    write(folder / "store.h5", pixels={"data": PIXELS, **storage})
    with h5py.File(folder / "top.h5", "w") as file:
        file["padding"], file["labels"] = np.full(9000, 7, np.uint8), LABELS
        file[name] = h5py.ExternalLink("store.h5", "pixels")
    return folder / "top.h5"


def virtual(folder, parts=2):
    layout = h5py.VirtualLayout(PIXELS.shape, np.uint8)
    for part in range(parts):
        write(folder / f"part{part}.h5", pixels=PIXELS[6 * part :][:6])
        layout[6 * part : 6 * part + 6] = h5py.VirtualSource(f"part{part}.h5", "pixels", (6, 6, 5, 3))
    with h5py.File(folder / "top.h5", "w") as file:
        file.create_virtual_dataset("images", layout)
        file["labels"] = LABELS
    return folder / "top.h5"


@pytest.mark.parametrize("backend", ["hdf5", "native", "pytorch"])
@pytest.mark.parametrize("name", ["pixels", "deep/images"])
@pytest.mark.parametrize("storage", [{}, {"chunks": (8, 6, 5, 3), "compression": "gzip"}])
def test_images_behind_an_external_link(tmp_path, backend, name, storage):
    assert_stored(linked(tmp_path, name, **storage), backend)
    assert benchlib.inspect(tmp_path / "top.h5").x == f"/{name}"


def test_a_soft_link_is_no_second_candidate(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", images=PIXELS, labels=LABELS), "a") as file:
        file["alias"], file["loop"] = h5py.SoftLink("/images"), h5py.SoftLink("/")
    assert_stored(tmp_path / "a.h5", "native")


@pytest.mark.parametrize(("make", "part"), [(linked, "store.h5"), (virtual, "part1.h5")])
def test_a_cached_copy_follows_the_files_behind_its_source(tmp_path, make, part):
    source = make(tmp_path)
    assert_stored(source, "pytorch")
    with h5py.File(tmp_path / part, "a") as file:
        file["pixels"][-1] = 9
    assert_stored(source, "pytorch", np.concatenate([PIXELS[:-1], np.full_like(PIXELS[:1], 9)]))


@pytest.mark.parametrize(
    "call",
    [
        lambda source: benchlib.load(source, backend="native"),
        lambda source: benchlib.load(source, backend="hdf5", x="images"),
        lambda source: benchlib.convert(source, source.with_name("b.beton")),
        lambda source: benchlib.load_regression(source, x="images", y="labels"),
        lambda source: benchlib.split_hdf5(source, source.parent / "out", key="images"),
    ],
)
@pytest.mark.parametrize(("make", "part"), [(linked, "store.h5"), (virtual, "part1.h5")])
def test_a_missing_file_behind_a_dataset_is_named(tmp_path, make, part, call):
    source = make(tmp_path)
    (tmp_path / part).unlink()
    with pytest.raises(BenchlibError, match=part):
        call(source)


@pytest.mark.parametrize("content", [{"other": PIXELS[:6]}, {"pixels": PIXELS[:5]}])
def test_a_virtual_source_that_lacks_its_data_is_named(tmp_path, content):
    source = virtual(tmp_path)
    write(tmp_path / "part1.h5", **content)
    with pytest.raises(BenchlibError, match=r"part1\.h5.*absent or too small"):
        benchlib.load(source)


def test_images_that_were_never_written_are_refused_or_skipped(tmp_path):
    with pytest.raises(BenchlibError, match=r"50\.0% of /images.*never written"):
        benchlib.load(virtual(tmp_path, parts=1))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        images = file.create_dataset("images", PIXELS.shape, "u1", chunks=(3, 6, 5, 3), compression="gzip")
        images[:9], file["labels"] = PIXELS[:9], LABELS
    for call in (benchlib.load, partial(benchlib.convert, dest=tmp_path / "a.tar")):
        with pytest.raises(BenchlibError, match="never written"):
            call(tmp_path / "a.h5")
    with pytest.warns(UserWarning, match="never written"):
        images, labels = stored(tmp_path / "a.h5", on_error="skip")
    assert (np.array(images).tolist(), labels) == (PIXELS[:9].tolist(), LABELS[:9].tolist())


def test_labels_that_were_never_written_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"] = PIXELS
        file.create_dataset("labels", LABELS.shape, "i8", chunks=(4,))[:8] = LABELS[:8]
    with pytest.raises(BenchlibError, match=r"of /labels.*never written"):
        benchlib.load(tmp_path / "a.h5")


@pytest.mark.parametrize("kind", ["external", "link", "virtual"])
def test_data_from_outside_the_files_folder_needs_the_users_word(tmp_path, kind):
    (tmp_path / "download").mkdir()
    (tmp_path / "private").write_bytes(PIXELS.tobytes())
    write(tmp_path / "private.h5", pixels=PIXELS)
    with h5py.File(source := tmp_path / "download" / "a.h5", "w") as file:
        file["labels"] = LABELS
        if kind == "external":
            file.create_dataset("images", PIXELS.shape, "u1", external=tmp_path / "private")
        elif kind == "link":
            file["images"] = h5py.ExternalLink("../private.h5", "pixels")
        else:
            layout = h5py.VirtualLayout(PIXELS.shape, "u1")
            layout[:] = h5py.VirtualSource(tmp_path / "private.h5", "pixels", PIXELS.shape)
            file.create_virtual_dataset("images", layout)
    calls = [
        partial(benchlib.convert, source, tmp_path / "a.tar"),
        partial(benchlib.convert, source, tmp_path / "b.h5", chunk=2),
        partial(benchlib.split_hdf5, source, tmp_path / "split", key="images"),
        partial(benchlib.load_regression, source, x="images", y="labels"),
        partial(benchlib.load, source),
    ]
    for call in calls:
        with pytest.raises(BenchlibError, match=r"private.*outside its folder.*allow_outside=True"):
            call()
        call(allow_outside=True)
    assert np.array_equal(stored(tmp_path / "a.tar")[0], PIXELS)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": IDS, "label": NAMES},
        {"patient_id": IDS // 2, "label": LABELS.astype(float)},
        {"serial": IDS, "class_name": NAMES},
        {"class_id": LABELS, "file": IDS.astype("S")},
        {"label": LABELS, "label_name": NAMES},
    ],
)
def test_ids_are_not_taken_for_labels(tmp_path, columns):
    assert_stored(write(tmp_path / "a.h5", images=PIXELS, **columns), "native")


@pytest.mark.parametrize("other", [{"species": NAMES}, {"colours": np.eye(4)[LABELS]}])
def test_ids_are_the_labels_only_when_asked_for(tmp_path, other):
    source = write(tmp_path / "a.h5", images=PIXELS, index=IDS, **other)
    assert_stored(source, "native")
    assert stored(source, y="index", target="class")[1] == IDS.tolist()
    with pytest.raises(BenchlibError, match=r"nothing looks like them.*y= from: /index"):
        benchlib.load(write(tmp_path / "b.h5", images=PIXELS, index=IDS))


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"labels": LABELS * 0}, "all the same"),
        ({"labels": LABELS - 1}, "negative.* 3 images"),
        ({"year": LABELS, "species": NAMES}, "^$"),
        ({"labels": LABELS, "names": NAMES}, "^$"),
    ],
)
def test_doubtful_labels_load_with_a_warning(tmp_path, columns, warning):
    assert re.search(warning, warnings_of(write(tmp_path / "a.h5", images=PIXELS, **columns)))


def written_by_ffcv(path, **columns):
    require_backend("ffcv")
    import_module("benchlib.backends.ffcv.loader")
    from ffcv import DatasetWriter, fields

    kinds = {"i": fields.IntField, "f": fields.FloatField, "u": fields.BytesField}
    columns = {**columns, "image": PIXELS}
    described = {name: kinds[values.dtype.kind]() for name, values in columns.items()}
    writer = DatasetWriter(str(path), described | {"image": fields.RGBImageField()}, num_workers=1)
    writer.from_indexed_dataset(list(zip(*columns.values(), strict=True)))
    return path


def test_a_betons_index_is_not_taken_for_its_labels(tmp_path):
    floats = written_by_ffcv(tmp_path / "a.beton", index=IDS, label=LABELS + 0.5)
    assert stored(floats)[1] == (LABELS + 0.5).tolist()
    assert_stored(written_by_ffcv(tmp_path / "b.beton", index=IDS, label=LABELS), "native")


@pytest.mark.parametrize("backend", ["native", "ffcv"])
def test_a_beton_with_an_empty_field(tmp_path, backend):
    assert_stored(
        written_by_ffcv(tmp_path / "a.beton", label=LABELS, note=np.zeros((12, 0), np.uint8)), backend
    )


def test_beton_labels_outside_the_classes_are_refused(tmp_path):
    path = benchlib.convert(write(tmp_path / "a.h5", images=PIXELS, labels=LABELS), tmp_path / "a.beton")
    path.write_bytes(path.read_bytes().replace(b'"2", "3"]', b'"2"]     '))
    with pytest.raises(BenchlibError, match=r"a\.beton.*label 3, but there are 3 classes"):
        benchlib.load(path)
