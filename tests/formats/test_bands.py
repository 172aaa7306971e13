"""Scientific arrays, and files that hold their images or labels in other ways than benchlib writes them."""

import h5py
import numpy as np
import pytest
import tifffile
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import v2

import benchlib
from benchlib import BenchlibError, Recipe
from benchlib.backends.native.bands import BandLoader
from benchlib.notebook import compression
from benchlib.notebook.storage_sweep import PlainCopy
from tests.regression.test_split import write
from tests.support import (
    COUNT,
    SMALL,
    all_images,
    coded_picture,
    encoded,
    epoch_of,
    label_of,
    require_backend,
)

LABELS = np.arange(60) % 3
VALUES = np.random.default_rng(0).normal(10 * np.arange(60)[:, None, None, None], 3, (60, 12, 12, 5))
BACKENDS = ["native", "hdf5"]
pytestmark = pytest.mark.filterwarnings("ignore:.*no split folders", "ignore:Batches from")


def bands_file(path, values=None, labels=LABELS, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("sen2", data=VALUES.astype("f4") if values is None else values, **storage)
        file["label"] = labels
    return path


def check(source, values, labels=LABELS, **options):
    with benchlib.load(source, with_index=True, batch_size=16, **{"workers": 1, **options}) as loader:
        images, got, indices = map(torch.cat, zip(*loader, strict=True))
    assert (sorted(indices.tolist()), images.dtype) == (list(range(len(values))), torch.float32)
    np.testing.assert_array_equal(images.permute(0, 2, 3, 1), values.astype("f4")[indices])
    np.testing.assert_array_equal(got, labels[indices])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["f4", ">f4", "f8", "f2", "u2", ">i2", "u1"])
@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"chunks": (16, 12, 12, 5), "compression": "gzip"},
        {"chunks": (16, 12, 12, 5), "compression": "lzf", "shuffle": True},
        {"chunks": (2, 12, 12, 5), "compression": "gzip", "shuffle": True},
        {"chunks": (9, 6, 6, 2), "compression": "gzip"},
    ],
)
def test_the_stored_values_come_as_they_are(tmp_path, backend, dtype, storage):
    values = (np.abs(VALUES) % 250).astype(dtype)
    check(bands_file(tmp_path / "a.h5", values, **storage), values, backend=backend, workers=0, recipe="none")


@pytest.mark.parametrize("codec", [None, "gzip", "shuffle+zstd:5", "shuffle+lz4", "blosc2", "shuffle+blosc2"])
def test_converting_keeps_every_bit(tmp_path, codec):
    bits = np.random.default_rng(0).integers(0, 2**32, VALUES.shape, np.uint32)  # with every kind of NaN
    source = bands_file(tmp_path / "a.h5", bits.view("f4"), chunks=(16, 12, 12, 5), compression="gzip")
    copy = benchlib.convert(
        source, tmp_path / "b.h5", chunk=7, compression=codec, layout="nchw", shuffle=True
    )
    with h5py.File(copy) as file:
        order = np.random.default_rng([0, 0]).permutation(60)
        assert np.array_equal(file["data"][:].view("u4"), bits[order].transpose(0, 3, 1, 2))
    check(copy, bits.view("f4")[order], LABELS[order])
    assert benchlib.inspect(copy).chunk_bytes == 7 * 12 * 12 * 5 * 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_crops_flips_and_normalisation_per_band(tmp_path, backend):
    ramps = np.broadcast_to(np.dstack([*np.indices((12, 16))] * 2), (300, 12, 16, 4)).astype("u2")
    path = bands_file(tmp_path / "a.h5", ramps, np.arange(300) % 3)
    recipe = Recipe(size=8, scale=(0.3, 1), mean=(1, 2, 3, 4), std=(1, 1, 2, 2))
    steps = [
        v2.RandomResizedCrop(8, (0.3, 1)),
        v2.RandomHorizontalFlip(),
        v2.Normalize(recipe.mean, recipe.std),
    ]
    torch.manual_seed(0)
    wanted = torch.stack([v2.Compose(steps)(torch.tensor(ramps[0]).float().permute(2, 0, 1)) for _ in ramps])
    for options in ({"recipe": recipe}, {"transform": v2.Compose(steps)}):
        with benchlib.load(path, backend=backend, workers=1, **options) as loader:
            got = all_images(loader)
        assert (
            ks_2samp(*(images[:, :, ::7, ::7].flatten(1) for images in (got, wanted))).statistic.max() < 0.18
        )
    verdict = benchlib.verify(path, backend=backend, recipe=recipe, workers=1)
    assert (verdict.problems, verdict.pixel_error < 0.01) == ((), True)


def test_verify_finds_rows_that_are_swapped(tmp_path, monkeypatch):
    monkeypatch.setattr(
        BandLoader, "_stored", lambda self, order, slot: self.samples.item(order.indices[slot] ^ 1)
    )
    assert "do not have their sample's values" in benchlib.verify(bands_file(tmp_path / "a.h5")).problems[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "imagenet"}, "5 bands. Give a Recipe whose mean"),
        ({"dtype": "uint8"}, "delivered as floats"),
        ({"size": 8}, "bit for bit"),
        ({"encoding": "jpeg"}, "only 8-bit pictures"),
        ({"backend": "pytorch"}, "only 8-bit pictures"),
        (
            {"recipe": Recipe.named("torchvision-v2", mean=(0,), std=(1,))},
            "TrivialAugmentWide.* is for pictures",
        ),
    ],
)
def test_what_is_for_pictures_is_refused(tmp_path, options, message):
    with pytest.raises(BenchlibError, match=message):
        benchlib.load(bands_file(tmp_path / "a.h5"), **options)


def test_a_run_skips_the_backends_that_cannot_take_them_and_a_sweep_shuffles_bytes(tmp_path):
    require_backend("dali")
    quick = {"repeats": 1, "seconds": 0.02, "workers": 1, "results_dir": tmp_path}
    table = benchlib.run(bands_file(tmp_path / "a.h5"), backend=["dali", "native"], **quick)
    assert (table["status"].tolist(), "float32 values in 5 bands" in table["reason"][0]) == (
        ["skipped", "ok"],
        True,
    )
    plain = PlainCopy(tmp_path / "a.h5", 50, 64, **quick)
    codecs = plain.codecs([None, "lzf"])
    table = benchlib.run(plain.path, backend="hdf5", compression=codecs, chunk=8, **plain.options)
    assert compression.readable(table)["codec"].tolist() == ["none", "lzf", "shuffle+lzf"]


def test_axes_that_could_be_either_way_are_asked_for(tmp_path):
    path = bands_file(tmp_path / "a.h5", VALUES[:, :5, :5])
    with pytest.raises(BenchlibError, match="axes='nchw' or"):
        benchlib.load(path)
    check(path, VALUES[:, :5, :5].transpose(0, 2, 3, 1), axes="nchw")


@pytest.mark.parametrize("backend", BACKENDS)
def test_netcdf_is_unpacked_also_from_a_copy(tmp_path, monkeypatch, backend):
    # If this is unset, importing netCDF4 points it at plugins that h5py cannot use.
    monkeypatch.setenv("HDF5_PLUGIN_PATH", str(tmp_path))
    import netCDF4

    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, length in zip("nyxb", VALUES.shape, strict=True):
            file.createDimension(name, length)
        heat = file.createVariable("heat", "i2", tuple("nyxb"), zlib=True, fill_value=-1)
        heat.scale_factor, heat.add_offset = 0.25, 280.0
        heat[:] = np.ma.masked_less(VALUES, 0)
        file.createVariable("rain", "f4", ("n",))[:] = LABELS / 4
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        meant = file["heat"][:].filled(np.nan)
    for path in (tmp_path / "a.nc", benchlib.convert(tmp_path / "a.nc", tmp_path / "b.h5")):
        check(path, meant, LABELS / 4, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_npy_with_its_labels_beside_it(tmp_path, backend):
    np.save(tmp_path / "x.npy", VALUES)
    np.save(tmp_path / "y.npy", np.eye(3)[LABELS])
    check(tmp_path / "x.npy", VALUES, y="y.npy", backend=backend)
    np.save(tmp_path / "pictures.npy", [coded_picture(sample) for sample in range(COUNT)])
    (tmp_path / "y.csv").write_text("label\n" + "".join(f"{label_of(sample)}\n" for sample in range(COUNT)))
    with benchlib.load(
        tmp_path / "pictures.npy", y=tmp_path / "y.csv", backend=backend, recipe=SMALL
    ) as loader:
        assert sorted(epoch_of(loader)) == list(range(COUNT))


def test_nothing_in_an_npy_is_unpickled_and_a_cut_one_is_named(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    np.save(tmp_path / "objects.npy", np.full((60, 1, 1), None))
    for source, y in (("objects.npy", "x.npy"), ("x.npy", "objects.npy")):
        with pytest.raises(BenchlibError, match=r"Cannot read .*objects\.npy"):
            benchlib.load(tmp_path / source, y=y)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    with pytest.raises(BenchlibError, match=r"cut\.npy: it was cut short"):
        benchlib.load(tmp_path / "cut.npy", unlabelled=True)


@pytest.mark.parametrize("backend", [*BACKENDS, "pytorch"])
@pytest.mark.parametrize("planes", ["contig", "separate", None])
def test_a_folder_of_tiffs_with_many_bands(tmp_path, backend, planes):
    values = np.abs(VALUES[:6]).astype("u2")
    for sample, bands in enumerate(values):
        (folder := tmp_path / str(sample // 3)).mkdir(exist_ok=True)
        stored = bands if planes == "contig" else bands.transpose(2, 0, 1)
        tifffile.imwrite(folder / f"{sample}.tif", stored, photometric="minisblack", planarconfig=planes)
    check(tmp_path, values, np.arange(6) // 3, backend=backend)


@pytest.mark.parametrize(
    ("stored", "options", "meant"),
    [
        (np.eye(3)[LABELS], {}, LABELS),
        (np.eye(3, dtype="u1")[LABELS], {"target": "multilabel"}, np.eye(3)[LABELS]),
        (np.tri(3, dtype="u1")[LABELS], {}, np.tri(3)[LABELS]),
        (LABELS.reshape(-1, 1, 1, 1).astype("u1"), {}, LABELS),
        (LABELS / 2, {}, LABELS / 2),
    ],
)
def test_labels_of_any_shape_here_or_in_a_second_file(tmp_path, stored, options, meant):
    check(bands_file(tmp_path / "a.h5", labels=stored), VALUES, meant, **options)
    write(tmp_path / "y.h5", y=stored, other=np.zeros((60, 2, 2)))
    check(write(tmp_path / "x.h5", x=VALUES), VALUES, meant, y="y.h5", **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_missing_target_is_named_or_skipped(tmp_path, backend):
    path = bands_file(tmp_path / "a.h5", labels=np.where(np.arange(60) == 5, np.nan, np.arange(60) / 2))
    with pytest.raises(BenchlibError, match=r"sample 5 of .* has no target"):
        benchlib.load(path)
    for options in ({}, {"chunk": 4}):
        with pytest.warns(UserWarning, match="sample 5"):
            ((_, labels, rows),) = benchlib.load(
                path, on_error="skip", backend=backend, with_index=True, **options
            )
        assert (len(rows), (rows / 2).tolist()) == (59, labels.tolist())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("storage", [{}, {"chunks": (8, 12, 12, 5), "compression": "gzip"}])
def test_a_dataset_over_several_files(tmp_path, backend, storage):
    names = np.array([b"a", b"b", b"c"]).repeat(20)
    for part, rows in zip((1, 2, 10), np.split(np.arange(60), [11, 40]), strict=True):
        bands_file(tmp_path / f"part-{part}.h5", VALUES[rows], names[rows], **storage)
    check(tmp_path / "part-*.h5", VALUES, np.arange(60) // 20, backend=backend, buffer_mb=0.25)
    assert benchlib.verify(sorted(tmp_path.glob("*.h5")), backend=backend, workers=1)
    bands_file(tmp_path / "part-11.h5", VALUES[..., :4])
    with pytest.raises(BenchlibError, match=r"part-11\.h5 has the channels 4"):
        benchlib.load(tmp_path / "part-*.h5")


@pytest.mark.parametrize("backend", [*BACKENDS, "pytorch"])
@pytest.mark.parametrize("files", [1, 2])
def test_image_files_in_rows_of_any_length(tmp_path, backend, files):
    for part, samples in enumerate(np.array_split(np.arange(COUNT), files)):
        with h5py.File(tmp_path / f"{part}.h5", "w") as file:
            rows = file.create_dataset("jpegs", (len(samples),), h5py.vlen_dtype(np.uint8))
            for row, sample in enumerate(samples):
                data = encoded(coded_picture(sample), "PNG" if sample % 2 else "JPEG", quality=98)
                rows[row] = np.frombuffer(data, np.uint8)
            file["labels"] = label_of(samples)
    with benchlib.load(tmp_path / "*.h5", backend=backend, recipe=SMALL, workers=1) as loader:
        assert sorted(epoch_of(loader)) == list(range(COUNT))
