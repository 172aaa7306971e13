"""Image files of unusual kinds give the right pixels on every backend, or an error that names them."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

import benchlib
from benchlib import BenchlibError
from benchlib.backends.dali.safe_files import standins
from benchlib.data.formats.source import open_source
from tests.support import CPU_BACKENDS, encoded, put, require_backend, stored

PIXELS = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8)).resize((48, 48))
)
PICTURE = Image.fromarray(PIXELS)


def without_huffman_tables(data):
    while 0 < (at := data.find(b"\xff\xc4")) < data.find(b"\xff\xda"):
        data = data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]
    return data


def with_stray_bytes(data):
    return data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)


def assert_delivered(folder, backend, expected, within=0, **options):
    images, _ = stored(folder, backend, **options)
    errors = [
        np.abs(image.astype(int) - wanted).mean() for image, wanted in zip(images, expected, strict=True)
    ]
    assert max(errors) <= within, errors


GRAY = PIXELS[..., 1]
PLANES = np.moveaxis(PIXELS, 2, 0)


def tiff(levels, **options):
    tifffile.imwrite(file := io.BytesIO(), levels, **options)
    return file.getvalue()


def with_thumbnail():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(PIXELS)
        writer.write(PIXELS[::4, ::4], subfiletype=1)
    return file.getvalue()


SEPARATE = {"photometric": "rgb", "planarconfig": "separate"}
TURNED = [(0x0112, "H", 1, 6, True)]
TIFFS = [
    (tiff(PLANES.astype("u2") * 256 + 99, **SEPARATE), PIXELS),
    (tiff(PLANES.astype("u2") * 257, **SEPARATE, compression="zlib", byteorder=">"), PIXELS),
    (tiff(PLANES, **SEPARATE), PIXELS),
    (tiff(PIXELS.astype("u2") * 257), PIXELS),
    (tiff(GRAY.astype("u2") * 257, extratags=TURNED), np.rot90(GRAY, -1)[..., None]),
    (tiff((255 - GRAY).astype("u2") * 257, photometric="miniswhite"), GRAY[..., None]),
    (tiff((GRAY // 2).astype("i2") * 257, compression="zlib", byteorder=">"), GRAY[..., None] // 2),
    (tiff(GRAY.astype("u4") * 257), GRAY[..., None]),
    (with_thumbnail(), PIXELS),
]


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_jpeg_without_tables_never_gets_those_of_the_one_before(tmp_path, backend):
    files = [encoded(PICTURE, optimize=True), without_huffman_tables(encoded(PICTURE))] * 2
    for number, data in enumerate(files):
        put(tmp_path / f"class{number}" / "a.jpg", data)
    options = {"encoding": "jpeg"} if backend in ("hdf5", "ffcv") else {}  # which keeps the bytes
    expected = [np.asarray(Image.open(io.BytesIO(data))) for data in files]
    assert_delivered(tmp_path, backend, expected, within=3 if backend == "ffcv" else 0, **options)


def test_a_warning_about_one_header_leaves_the_fast_decoder_on(tmp_path):
    for number in range(5):
        data = encoded(PICTURE)
        put(tmp_path / f"class{number}" / "a.jpg", data if number else with_stray_bytes(data))
    with benchlib.load(tmp_path, backend="native", shuffle=False, workers=1) as loader:
        list(loader)
        assert loader.decoded() == {"pillow": 1, "benchlib": 4}


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_tiffs_of_any_depth_plane_order_and_byte_order(tmp_path, backend):
    for number, (data, _) in enumerate(TIFFS):
        put(tmp_path / f"class{number}" / "a.tif", data)
    assert_delivered(tmp_path, backend, [pixels for _, pixels in TIFFS])


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(GRAY.astype("i2") - 100), "below 0"),
        (tiff((GRAY // 2).astype("i1") - 60), "below 0"),
        (tiff(GRAY.astype("i4") * 5000), "above 65,535"),
        (tiff(np.stack([GRAY] * 5), photometric="minisblack"), "5 pages"),
        (tiff(PLANES, photometric="minisblack", planarconfig="separate", compression="zlib"), "3 bands"),
    ],
    ids=["int16", "int8", "int32", "pages", "bands"],
)
def test_tiffs_that_are_no_8_bit_picture_are_refused(tmp_path, backend, data, cause):
    put(tmp_path / "a" / "odd.tif", data)
    put(tmp_path / "b" / "good.png", encoded(PICTURE, "PNG"))
    with pytest.raises(BenchlibError, match=rf"odd\.tif.*{cause}"):
        stored(tmp_path, backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_files_that_only_some_decoders_understand(tmp_path, backend):
    exif = Image.Exif()
    exif[0x0112] = 6
    png, tag = encoded(PICTURE, "PNG"), b"eXIf" + exif.tobytes()[6:]
    late_tag = struct.pack(">I", len(tag) - 4) + tag + struct.pack(">I", zlib.crc32(tag))
    plain = np.asarray(Image.open(io.BytesIO(encoded(PICTURE))))
    files = {
        "xmp.jpg": (encoded(PICTURE, xmp=b'<rdf:Description tiff:Orientation="6"/>'), np.rot90(plain, -1)),
        "exif.jpg": (encoded(PICTURE, exif=exif), np.rot90(plain, -1)),
        "stray.jpg": (with_stray_bytes(encoded(PICTURE)), plain),
        "trailing.jpg": (encoded(PICTURE) + bytes(range(200)), plain),
        "late.png": (png[:-12] + late_tag + png[-12:], np.rot90(PIXELS, -1)),
        "levels.ppm": (b"P6 48 48 85\n" + (PIXELS // 3).tobytes(), PIXELS // 3 * 3),
        **{f"plain.{kind}": (encoded(PICTURE, kind), PIXELS) for kind in ("bmp", "ppm", "tiff")},
    }
    for number, (name, (data, _)) in enumerate(files.items()):
        put(tmp_path / f"class{number}" / name, data)
    assert_delivered(tmp_path, backend, [pixels for _, pixels in files.values()])


def test_files_that_disagree_on_turning_photos_upright_are_not_joined(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a/1.jpg", "a/2.jpg", "b/1.jpg"):
        put(tmp_path / "photos" / name, encoded(PICTURE, exif=exif))
    for turns in (False, True):
        benchlib.convert(
            tmp_path / "photos", tmp_path / f"{turns}.h5", size=None, encoding="jpeg", exif=turns, workers=0
        )
    with pytest.raises(BenchlibError, match=r"False\.h5 and .*True\.h5 was converted with exif=False"):
        benchlib.load(tmp_path / "*.h5")
    images = stored(tmp_path / "*.h5", "native", exif=False)[0]
    assert np.abs(np.asarray(images, int) - PIXELS).mean() < 5


def test_dali_reads_usual_files_itself_and_names_one_that_it_fails_on(tmp_path):
    require_backend("dali")
    kinds = ("jpeg", "png", "bmp", "ppm", "tiff", "webp")
    for kind in kinds:
        put(tmp_path / kind / f"a.{kind}", encoded(PICTURE, kind))
    assert standins(open_source(tmp_path)) == {}

    put(tmp_path / "png" / "stray.jpg", with_stray_bytes(encoded(PICTURE)))
    with benchlib.load(tmp_path, backend="dali-cpu", workers=1) as loader:
        loader.current.engine._standins = {}
        with pytest.raises(BenchlibError, match=r"DALI failed on .*stray\.jpg"):
            list(loader)
