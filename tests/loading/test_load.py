import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import benchlib
from benchlib import BenchlibError, Recipe
from benchlib.loading.registry import BACKENDS
from tests.support import COUNT, SMALL, all_images, coded_picture, epoch_of, real_data, require_backend


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "dalli"}, "Did you mean 'dali'.*pytorch, hdf5, ffcv"),
        ({"bacth_size": 4}, "Did you mean 'batch_size'"),
        ({"split": "dev"}, "Choices: train, val, test"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"workers": 1.5}, "workers=1.5"),
        ({"shuffle": "false"}, "shuffle='false'"),
        ({"dtype": "float64"}, "float32, float16"),
        ({"recipe": "imagnet"}, "Did you mean 'imagenet'"),
        ({"device": "gpu"}, "cpu, cuda"),
        ({"on_error": "ignore"}, "raise, skip"),
        ({"backend": "pytorch", "variant": "quick"}, "textbook, fast"),
        ({"backend": "pytorch", "size": 160}, "image_size"),
        ({"backend": "pytorch", "transform": "flip"}, "Give a function"),
        ({"backend": "dali", "transform": print}, "cannot run the step print"),
        ({"backend": "dali", "prefetch_factor": 2}, "It is for: pytorch, hdf5"),
        ({"backend": "hdf5", "encoding": "png"}, "raw, jpeg"),
    ],
)
def test_a_bad_argument_is_named_with_its_choices(tree, options, message):
    with pytest.raises(BenchlibError, match=message):
        benchlib.load(tree, **options)


def test_a_bad_source_is_named(tmp_path):
    (tmp_path / "notes.doc").write_text("hello")
    for source, message in (
        (tmp_path / "gone", "gone: No such file"),
        (tmp_path / "notes.doc", "none of the formats"),
        (3, "path"),
    ):
        with pytest.raises(BenchlibError, match=message):
            benchlib.load(source)


def test_auto_says_what_it_chose_and_passes_over_what_cannot_serve(tree, tmp_path, capsys, monkeypatch):
    for name in ("dali-cpu", "ffcv"):
        monkeypatch.setitem(BACKENDS, name, replace(BACKENDS[name], requires="not_installed"))
    assert benchlib.load(tree).backend == "native"
    assert "chose native" in capsys.readouterr().err
    assert benchlib.load(tree, variant="fast").backend == "pytorch"
    file = benchlib.convert(tree, tmp_path / "a.h5", size=8)
    assert [benchlib.load(file, **own).backend for own in ({}, {"mode": "memory"})] == ["native", "hdf5"]
    with pytest.raises(BenchlibError, match="pip install nvidia-dali-cuda120"):
        benchlib.load(tree, backend="dali-cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize(
    "options", [{"backend": "dali-gpu"}, {"backend": "pytorch", "device": "cuda"}, {"device": "cuda"}]
)
def test_asking_for_a_missing_gpu_is_an_error(tree, options):
    require_backend("dali")
    with pytest.raises(BenchlibError, match="needs a CUDA GPU"):
        benchlib.load(tree, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("backend", ["pytorch", "hdf5", "ffcv", "dali-cpu", "native"])
def test_cpu_backends_deliver_to_the_gpu(tree, backend):
    require_backend(backend)
    options = {"backend": backend, "recipe": SMALL, "batch_size": 4}
    with benchlib.load(tree, device="cuda", **options) as gpu, benchlib.load(tree, **options) as cpu:
        images = all_images(gpu)
        assert images.is_cuda
        torch.testing.assert_close(images.cpu(), all_images(cpu), atol=1e-4, rtol=0)


def test_image_size_and_a_batch_size_beyond_the_dataset(tree):
    with benchlib.load(tree, backend="pytorch", image_size=20, batch_size=100, workers=0) as loader:
        assert [images.shape for images, _ in loader] == [(COUNT, 3, 20, 20)]
    with benchlib.load(tree, backend="pytorch", batch_size=100, drop_last=True) as loader:
        assert (len(loader), epoch_of(loader)) == (0, [])


@pytest.mark.parametrize("backend", ["pytorch", "hdf5", "ffcv", "dali-cpu", "native"])
def test_images_of_several_shapes_need_a_recipe(tree, backend):
    require_backend(backend)
    with pytest.raises(BenchlibError, match="one shape"):
        list(benchlib.load(tree, backend=backend, recipe="none", workers=0))


@pytest.mark.parametrize("backend", ["hdf5", "ffcv", "dali-cpu", "native"])
def test_unusual_images_give_the_same_pictures_as_with_pytorch(tmp_path, backend):
    require_backend(backend)
    source = shutil.copytree(
        real_data("image-kinds"), tmp_path / "kinds", ignore=shutil.ignore_patterns("monkey12*")
    )
    source.chmod(0o755)
    (source / "made").mkdir()
    coded_picture(3).save(source / "made" / "gif.jpg", "GIF")
    turned = Image.Exif()
    turned[274] = 6
    coded_picture(4).save(source / "made" / "turned.png", exif=turned)
    options = {"split": "all", "recipe": Recipe(size=64, crop_fraction=1), "dtype": "uint8", "workers": 1}
    stored = {} if backend in ("dali-cpu", "native") else {"size": None, "encoding": "jpeg", "quality": 100}
    with (
        benchlib.load(source, backend="pytorch", **options) as reference,
        benchlib.load(source, backend=backend, **options, **stored) as loader,
    ):
        expected, got = (
            torch.nn.functional.avg_pool2d(all_images(one).float(), 16) for one in (reference, loader)
        )
    errors = {
        reference.samples.relative_name(i): e.item()
        for i, e in enumerate((got - expected).abs().mean((1, 2, 3)))
    }
    assert len(errors) == 32
    assert not {name: error for name, error in errors.items() if error > 4}


@pytest.mark.parametrize("backend", ["pytorch", "hdf5", "dali-cpu", "native"])
def test_exif_turns_photos_upright_unless_switched_off(tmp_path, backend):
    require_backend(backend)
    (tmp_path / "class").mkdir()
    turned = Image.Exif()
    turned[274] = 6
    coded_picture(1).save(tmp_path / "class" / "1.jpg", exif=turned)
    stored = np.asarray(Image.open(tmp_path / "class" / "1.jpg"))
    for exif, expected in ((True, np.rot90(stored, -1)), (False, stored)):
        with benchlib.load(
            tmp_path, backend=backend, recipe="none", dtype="uint8", exif=exif, workers=0
        ) as loader:
            assert np.array_equal(all_images(loader)[0].permute(1, 2, 0), expected)


def test_16_bit_gray_is_scaled_and_not_clipped(tmp_path):
    (tmp_path / "class").mkdir()
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / "class" / "1.png")
    with benchlib.load(tmp_path, backend="pytorch", recipe="none", dtype="uint8", workers=0) as loader:
        assert all_images(loader)[0, 0].tolist() == [[0, 100, 255]]
