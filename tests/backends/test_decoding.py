"""`native`'s own JPEG decoder with its index, and its ways for PNG and WebP, against Pillow.

$BENCHLIB_TEST_MUTATIONS sets how many damaged files and indexes are tried.
"""

import io
import os
import shutil
import zlib
from functools import cache

import imagecodecs
import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

import benchlib
from benchlib import Recipe
from benchlib.base.cache import cache_dir
from benchlib.data.decoding.decode import from_array, to_array
from benchlib.native.kernels import layout
from benchlib.native.kernels.jpeg.slots import checksum as checksum_at
from benchlib.results.summary import conclusion
from tests.backends.kernel_calls import made
from tests.support import all_images, encoded, put, real_data

pytestmark = pytest.mark.xdist_group("kernels")
MUTATIONS = int(os.environ.get("BENCHLIB_TEST_MUTATIONS", 2000))
CROP = Recipe(size=56)


def scene(height, width, channels=3, seed=0):
    """Smooth, with some noise."""
    rng = np.random.default_rng([height, width, seed])
    coarse = from_array(rng.integers(40, 216, (5, 5, channels), np.uint8))
    pixels = to_array(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return from_array((pixels + rng.integers(-40, 40, pixels.shape)).clip(0, 255).astype(np.uint8))


def turned_by(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def pillows(data):
    return to_array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """A thread's state with files for an index, and their paths."""
    paths = [put(tmp_path_factory.mktemp("index") / name, b"") for name in ("slots", "records")]
    with paths[0].open("r+b") as slots, paths[1].open("a+b") as records:
        yield np.array([slots.fileno(), records.fileno(), 1, 0]), *paths


@settings(max_examples=400)
@given(
    st.tuples(st.integers(1, 300), st.integers(5, 300), st.sampled_from([1, 3, 3, 3])),
    st.fixed_dictionaries(
        {
            "subsampling": st.integers(0, 2),
            "quality": st.sampled_from([5, 75, 95]),
            "optimize": st.booleans(),
            "restart_marker_blocks": st.sampled_from([0, 0, 1, 7, 40]),
            "exif": st.integers(0, 9).map(turned_by),
        }
    ),
    st.sampled_from([b"", b"\xff\xd8 and \xff\xd9 more"]),
    st.integers(0, 10**6),
)
def test_any_crop_has_pillows_pixels_with_and_without_the_index(index, shape, options, trailing, sample):
    data = encoded(scene(*shape), **options) + trailing
    expected = made(pillows(data), CROP, True, sample)
    for thread in (None, index[0], index[0]):  # without, as it is built, and as it is read
        assert torch.equal(made(data, CROP, True, sample, thread=thread), expected)
    assert index[0][layout.BY_TURBO] == 0


@pytest.mark.parametrize("sample", range(20))
def test_colours_that_are_halved_only_downwards(sample):
    data = imagecodecs.jpeg8_encode(to_array(scene(101 + sample, 90)), 90, subsampling="440")
    assert Image.open(io.BytesIO(data)).layer[0][1:3] == (1, 2)
    assert torch.equal(made(bytes(data), CROP, True, sample), made(pillows(data), CROP, True, sample))


def test_real_photos_have_pillows_pixels(index):
    for sample, file in enumerate(sorted(real_data("imagenet-300").glob("*/*"))[::2]):
        data, recipe = file.read_bytes(), Recipe(size=224)
        got = made(data, recipe, True, sample, thread=index[0])
        assert torch.equal(got, made(pillows(data), recipe, True, sample)), file


@cache
def waves():
    y, x = np.mgrid[:801, :1001]
    return from_array((128 + 100 * np.sin(np.dstack([x / 40, y / 40, (x + y) / 60]))).astype(np.uint8))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("size", "subsampling"), [(100, 2), (48, 1), (24, 2), (24, 0)])
def test_a_large_turned_photo_is_scaled_down_in_place(index, size, subsampling, orientation, progressive):
    """Its sides are no multiples of the factor, so a picture that is out by a part of a pixel would show."""
    options = {"subsampling": subsampling, "exif": turned_by(orientation), "progressive": progressive}
    data = encoded(waves(), quality=95, **options) + b"trailer"
    got = made(data, Recipe(size=size), False)
    assert torch.equal(got, made(data, Recipe(size=size), False, thread=index[0]))
    assert (got.float() - made(pillows(data), Recipe(size=size), False)).abs().mean() < 1


def mutated(data, rng, within):
    content = bytearray(data)
    for _ in range(rng.integers(1, 5)):
        at, kind = rng.integers(min(within, len(content))), rng.integers(8)
        if kind < 6:
            content[at] = rng.choice(
                [0, 1, 0xFF, 0x11, 0x22, content[at] ^ 1 << rng.integers(8), rng.integers(256)]
            )
        else:
            content[at : at + rng.integers(1, 9) * (kind == 6)] = rng.bytes(rng.integers(4))
    return bytes(content)


def test_a_mutated_file_never_crashes_and_the_index_changes_no_pixel(index):
    rng, delivered = np.random.default_rng(0), 0
    kinds = [
        {"subsampling": 2},
        {"subsampling": 1, "restart_marker_blocks": 3},
        {"optimize": True, "subsampling": 0},
    ]
    files = [encoded(scene(90, 120), quality=95, exif=turned_by(6), **kind) for kind in kinds]
    files += [encoded(scene(90, 120, 1), quality=99), encoded(scene(150, 200), quality=100)]
    for number in range(MUTATIONS):
        data = mutated(files[number % len(files)], rng, rng.choice([250, 700, 10**6]))
        recipe = Recipe(size=int(rng.choice([2, 7, 40])))
        plain, indexed = (made(data, recipe, True, number, thread=thread) for thread in (None, index[0]))
        # Only the index's walk sees damage below the crop.
        assert torch.equal(plain, indexed) if torch.is_tensor(indexed) else indexed == layout.UNUSUAL
        delivered += torch.is_tensor(indexed)
    assert MUTATIONS / 10 < delivered < MUTATIONS * 0.9


@numba.njit
def checksum(file, body):
    of_file = checksum_at(np.uint64(0), np.int64(file.ctypes.data), len(file))
    return checksum_at(of_file, np.int64(body.ctypes.data), len(body))


def test_a_mutated_index_changes_no_pixel_and_a_forged_one_never_crashes(index):
    (thread, slots, records), rng, forged = index, np.random.default_rng(0), 0
    data = encoded(scene(200, 260), quality=95, restart_marker_blocks=50)
    records.write_bytes(b"")
    slots.write_bytes(b"")
    expected = made(data, CROP, True, thread=thread)
    slot, record = slots.read_bytes(), records.read_bytes()
    for number in range(MUTATIONS // 2):
        slots.write_bytes(slot[:-16] + mutated(slot[-16:], rng, 16) if number % 5 == 0 else slot)
        records.write_bytes(mutated(record, rng, len(record)))
        assert torch.equal(made(data, CROP, True, thread=thread), expected)

        body = np.frombuffer(record, np.uint8)[8:].copy()
        body[rng.integers(len(body), size=200)] = rng.choice([0, 1, 0x7F, 0x80, 0xFF], 200)
        slots.write_bytes(slot)
        records.write_bytes(
            np.uint64(checksum(np.frombuffer(data[:-2], np.uint8), body)).tobytes() + body.tobytes()
        )
        got = made(data, CROP, True, thread=thread)
        forged += not (torch.is_tensor(got) and torch.equal(got, expected))
    assert forged > MUTATIONS / 8  # so the forgeries were taken, and walked


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHLIB_CACHE", str(tmp_path / "cache"))
    for sample in range(12):
        put(
            tmp_path / "photos" / str(sample % 2) / f"{sample}.jpg",
            encoded(scene(200, 300, seed=sample), quality=95),
        )
    return tmp_path / "photos"


def index_bytes():
    return sum(file.stat().st_size for file in cache_dir("indexes").glob("*/records"))


def epoch(source, **options):
    with benchlib.load(source, backend="native", seed=0, recipe=CROP, batch_size=5, **options) as loader:
        return all_images(loader)


def test_the_first_epoch_builds_an_index_that_others_share_and_that_can_be_cleared(photos):
    before = {file: file.read_bytes() for file in photos.rglob("*.*")}
    expected = epoch(photos, jpeg_index=False)
    assert index_bytes() == 0
    assert torch.equal(epoch(photos), expected)
    assert 0 < (size := index_bytes()) < 0.05 * sum(map(len, before.values()))
    assert torch.equal(epoch(photos, workers=0), expected)
    assert index_bytes() == size
    assert {file: file.read_bytes() for file in photos.rglob("*.*")} == before
    assert benchlib.clear_cache(photos) >= size
    assert index_bytes() == 0


def test_a_new_file_adds_only_its_own_record(photos):
    epoch(photos)
    size, count = index_bytes(), len(list(photos.rglob("*.jpg")))
    shutil.copy(photos / "0" / "0.jpg", photos / "0" / "!first.jpg")
    assert torch.equal(epoch(photos), epoch(photos, jpeg_index=False))
    assert size < index_bytes() < size + 2 * size / count


def test_the_index_never_serves_a_file_that_has_changed(photos):
    epoch(photos)
    one, other = photos / "0" / "0.jpg", photos / "0" / "2.jpg"
    stat, data = one.stat(), other.read_bytes()
    size = max(stat.st_size, len(data))
    for content in (one.read_bytes(), data):  # of the same size and time
        one.write_bytes(content.ljust(size))
        os.utime(one, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        assert torch.equal(epoch(photos), epoch(photos, jpeg_index=False))


@pytest.mark.parametrize("name", ["photos", "a.tar", "a.parquet"])
def test_the_index_is_built_on_request(photos, name):
    shutil.copy(photos / "0" / "0.jpg", photos / "0" / "bad.jpg")
    source = photos if name == "photos" else benchlib.convert(photos, photos.parent / name)
    (photos / "0" / "bad.jpg").write_bytes(b"passed over")
    with benchlib.load(source, backend="native", batch_size=5) as loader:
        built = loader.build_index()
        assert built["index_s"] > 0
        assert built["index_bytes"] > index_bytes() > 0
        assert loader.build_index() == built


def test_a_run_reports_the_index(photos, tmp_path):
    options = {"encoding": None, "repeats": 1, "seconds": 0.01, "image_size": 16, "workers": 1}
    table = benchlib.run(photos, backend="native", results_dir=tmp_path, **options)
    assert table.loc[0, ["status", "convert_s", "original_pixels"]].tolist() == ["ok", 0, True]
    assert 0.02 < table["index_bytes"][0] / table["disk_bytes"][0] < 0.05
    assert "Indexing took" in " ".join(conclusion(table))


def png_with_every_filter(picture):
    """Any bytes are valid rows, so each row is just called filtered."""
    data, pixels = encoded(picture, "PNG"), to_array(picture)
    rows = np.column_stack([np.arange(len(pixels)) % 5, pixels.reshape(len(pixels), -1)]).astype(np.uint8)
    stream = zlib.compress(rows.tobytes())
    chunks = [b"IDAT" + part for part in (stream[:50], stream[50:])]
    middle = b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return data[:33] + middle + data[-12:]


def test_png_and_webp_have_pillows_pixels(tmp_path):
    xmp = PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="3"/>')
    colour = scene(70, 90)
    files = {
        "libdeflate": [
            f(scene(70, 90, n))
            for n in (1, 2, 3, 4)
            for f in (png_with_every_filter, lambda p: encoded(p, "PNG"))
        ],
        "libwebp": [
            encoded(scene(70, 90, n), "WEBP", lossless=lossless) for n in (3, 4) for lossless in (False, True)
        ],
        "pillow": [
            encoded(colour.convert("P"), "PNG"),
            encoded(colour, "PNG", exif=turned_by(6)),
            encoded(colour, "PNG", pnginfo=xmp),
            encoded(colour, "WEBP", exif=turned_by(6)),
        ],
    }
    for number, data in enumerate(data for some in files.values() for data in some):
        put(tmp_path / "given" / str(number % 2) / f"{number:02}.png", data)
        put(
            tmp_path / "plain" / str(number % 2) / f"{number:02}.bmp",
            encoded(from_array(pillows(data)), "BMP"),
        )
    with benchlib.load(tmp_path / "given", backend="native", seed=0, recipe=CROP) as loader:
        assert torch.equal(all_images(loader), epoch(tmp_path / "plain"))
        assert loader.decoded() == {name: len(some) for name, some in files.items()}


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_a_cut_png_or_webp_is_an_error_that_names_it(photos, kind):
    put(photos / "0" / "cut.png", encoded(scene(70, 90), kind)[:-400])
    with pytest.raises(benchlib.BenchlibError, match=r"cut\.png"):
        epoch(photos)
