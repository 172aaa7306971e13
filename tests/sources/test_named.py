"""The named datasets, with no network: downloads are from a server on loopback."""

import gzip
import hashlib
import io
import os
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from torchvision import datasets

import benchlib
from benchlib import BenchlibError, Recipe
from tests.named_files import COUNT, labels_for, pixels_for, write_small_datasets, write_tar
from tests.support import all_images, coded_picture, pixels_of, real_data, require_backend

SMALL_SETS = ("mnist", "fashionmnist", "svhn", "cifar10", "cifar100")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_small_datasets(tmp_path_factory.mktemp("named"))


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *message):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(autouse=True)
def mirror(monkeypatch, site):
    """A folder, served on loopback, takes the place of every download site."""
    folder, url = site
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for kind in (datasets.MNIST, datasets.FashionMNIST):
        monkeypatch.setattr(kind, "mirrors", [url])
    for kind in (datasets.CIFAR10, datasets.CIFAR100):
        monkeypatch.setattr(kind, "url", url + kind.filename)
    splits = {key: [url + file, file, md5] for key, (_, file, md5) in datasets.SVHN.split_list.items()}
    monkeypatch.setattr(datasets.SVHN, "split_list", splits)
    return folder


def md5_of(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_counts_and_recipes_by_name():
    found = {name: benchlib.dataset_info(name.upper()) for name in (*SMALL_SETS, "imagenet")}
    assert [(info.classes, info.channels) for info in found.values()] == [
        (10, 1), (10, 1), (10, 3), (10, 3), (100, 3), (1000, 3),
    ]  # fmt: skip
    recipes = [info.recipe for info in found.values()]
    assert [(r.size, r.pad, r.flip, r.rotate, r.mean[-1], r.std[-1]) for r in recipes] == [
        (32, 0, 0, 0, 0.1307, 0.3081),
        (32, 0, 0, 0, 0.5, 0.5),
        (32, 4, 0, 15, 0.4728, 0.1970),
        (32, 4, 0.5, 15, 0.4465, 0.2616),
        (32, 4, 0.5, 15, 0.4409, 0.2762),
        (224, 0, 0.5, 0, 0.406, 0.225),
    ]
    assert Recipe.named("SVHN", flip=0.5).flip == 0.5
    with pytest.raises(BenchlibError, match="Did you mean 'cifar10'"):
        benchlib.load("cifar-10", root=".")


# FFCV compiles for seconds per loader, so it gets one gray set and one in colour.
@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend in ("pytorch", "hdf5", "dali-cpu", "native") for name in SMALL_SETS]
    + [("ffcv", "mnist"), ("ffcv", "cifar100")],
)
def test_evaluation_gives_the_stored_pictures_on_every_backend(root, backend, name):
    require_backend(backend)
    info = benchlib.dataset_info(name)
    with benchlib.load(name.upper(), root=root, split="val", backend=backend, workers=0) as loader:
        ((images, labels),) = loader
    assert (images.shape, len(loader.classes)) == ((COUNT, info.channels, 32, 32), info.classes)
    assert labels.tolist() == labels_for(name).tolist()
    stored = torch.from_numpy(pixels_for(name, False)).permute(0, 3, 1, 2).float()
    expected = torch.nn.functional.interpolate(stored, 32)  # the gray ones are flat
    torch.testing.assert_close(pixels_of(images, info.recipe), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", SMALL_SETS)
def test_convert_stores_the_training_split_as_it_is(root, tmp_path, name):
    path = benchlib.convert(name, tmp_path / "a.beton", root=root)
    with benchlib.load(path, recipe="none", dtype="uint8", shuffle=False) as loader:
        assert np.array_equal(all_images(loader).permute(0, 2, 3, 1), pixels_for(name, True))
    assert benchlib.verify(name, root=root, backend="native").problems == ()


@pytest.mark.parametrize(("backend", "limit"), [("pytorch", 1e-3), ("native", 0.2), ("dali-cpu", 0.2)])
def test_real_mnist_from_its_archives(tmp_path, backend, limit):
    require_backend(backend)
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for file in real_data("mnist").glob("t10k*"):
        shutil.copyfile(file, raw / file.name)
    stored = np.frombuffer(
        gzip.decompress((raw / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    expected = np.array(
        [Image.fromarray(one).resize((32, 32), Image.BILINEAR) for one in stored.reshape(-1, 28, 28)[:64]]
    )
    with benchlib.load("mnist", root=tmp_path, split="test", backend=backend, workers=0) as loader:
        images, labels = next(iter(loader))
        assert (len(loader), labels[:5].tolist(), loader.classes[7]) == (157, [7, 2, 1, 0, 4], "7 - seven")
    assert np.abs(pixels_of(images, Recipe.named("mnist"))[:, 0].numpy() - expected).mean() < limit


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "MNIST/raw/train-labels-idx1-ubyte.gz"),
        ("svhn", "train_32x32.mat"),
        ("cifar100", "cifar-100-python.tar.gz"),
        ("imagenet", "ILSVRC2012_img_train.tar"),
    ],
)
def test_offline_the_error_says_which_files_go_where(tmp_path, name, file):
    with pytest.raises(BenchlibError) as error:
        benchlib.load(name, root=tmp_path / "data")
    assert str(tmp_path / "data" / file) in str(error.value)


def test_an_absent_dataset_is_downloaded_and_checked(root, mirror, tmp_path, monkeypatch):
    archive = shutil.copy(root / "cifar-10-python.tar.gz", mirror / "cifar-10-python.tar.gz")
    with pytest.raises(BenchlibError, match="downloading it failed"):
        benchlib.load("cifar10", root=tmp_path / "data")
    assert not list((tmp_path / "data").glob("*cifar*"))
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5_of(archive))
    assert benchlib.load("cifar10", root=tmp_path / "data").classes[3] == "c3"


def test_a_damaged_file_is_named(root, tmp_path):
    (tmp_path / "train_32x32.mat").write_bytes((root / "train_32x32.mat").read_bytes()[:5000])
    with pytest.raises(BenchlibError, match=r"Cannot read SVHN from .*train_32x32\.mat"):
        benchlib.load("svhn", root=tmp_path)


def test_a_folder_with_a_datasets_name_is_still_a_folder(tree, tmp_path, monkeypatch):
    (tmp_path / "cifar10").symlink_to(tree)
    monkeypatch.chdir(tmp_path)
    assert next(iter(benchlib.load("cifar10")))[0].shape[1:] == (3, 224, 224)


def test_a_ready_made_beton_opens_as_it_is(root, tmp_path):
    require_backend("ffcv")
    beton = benchlib.convert("mnist", tmp_path / "MNIST_test_ffcv.beton", root=root, split="test", channels=3)
    for backend in ("ffcv", "native"):
        with benchlib.load("mnist", root=tmp_path, split="test", backend=backend) as loader:
            assert (loader.samples.path, loader.channels, len(loader.classes)) == (beton, 1, 10)
    assert next(iter(benchlib.load("mnist", root=tmp_path, split="test")))[0].shape == (COUNT, 1, 32, 32)


def test_imagenet_from_its_archives_and_then_from_its_folders(tmp_path, monkeypatch):
    def jpeg(sample):
        coded_picture(sample).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    inner = {
        f"{wnid}.tar": write_tar(tmp_path / "a.tar", {f"{wnid}_1.JPEG": jpeg(n)}).read_bytes()
        for n, wnid in enumerate(["n01", "n02"])
    }
    fields = [(name, "O") for name in ("id", "wnid", "words", "gloss", "children")]
    scipy.io.savemat(
        meta := io.BytesIO(), {"synsets": np.array([(1, "n02", "b", "", 0), (2, "n01", "a", "", 0)], fields)}
    )
    devkit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n2\n"}
    archives = {
        "train": inner,
        "val": {f"val_{n}.JPEG": jpeg(n) for n in range(3)},
        "devkit": {f"ILSVRC2012_devkit_t12/data/{name}": data for name, data in devkit.items()},
    }
    for part, members in archives.items():
        file = write_tar(tmp_path / datasets.imagenet.ARCHIVE_META[part][0], members)
        monkeypatch.setitem(datasets.imagenet.ARCHIVE_META, part, (file.name, md5_of(file)))

    assert len(benchlib.load("ImageNet", root=tmp_path, batch_size=1)) == 2
    for _ in range(2):
        with benchlib.load("imagenet", root=tmp_path, split="val", dtype="uint8") as loader:
            ((images, labels),) = loader
        assert (images.shape, labels.tolist(), loader.classes) == (
            (3, 3, 224, 224),
            [0, 0, 1],
            ["n01", "n02"],
        )
        assert ((images[:, 0].float().mean((1, 2)) - 15) / 10).round().tolist() == [1, 2, 0]
        (tmp_path / "ILSVRC2012_img_val.tar").unlink(missing_ok=True)


def test_a_cifar_file_runs_no_code(root, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name in ("test_batch", "batches.meta"):
        folder = shutil.copytree(root / "cifar-10-batches-py", tmp_path / name / "cifar-10-batches-py")
        (folder / name).write_bytes(pickle.dumps(Trap()))
        with pytest.raises(BenchlibError, match=r"would run posix\.mkdir"):
            benchlib.load("cifar10", root=folder.parent, split="test")
    assert not (tmp_path / "ran").exists()
