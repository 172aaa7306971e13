"""`benchlib.compile`, in other libraries' loaders."""

import pickle
import tarfile
from pathlib import Path

import albumentations as A
import datasets
import numpy as np
import pytest
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.io import decode_image

import benchlib
from benchlib import BenchlibError
from tests.compiled.comparing import EVALUATE, TRAIN, Each, assert_alike, rgb
from tests.compiled.test_arrays_and_tensors import CROP, ON_TENSORS, VIA_PILLOW, read_rgb
from tests.compiled.test_pillow import TRANSFORMS


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_returns_what_the_original_does(photos, name):
    original = TRANSFORMS[name]
    fast = benchlib.compile(original)
    for path in photos:
        for given in (path, Path(path).read_bytes(), rgb(path)):
            assert_alike(fast(given), original(rgb(path)))
    unloaded = Image.open(photos[0])
    assert_alike(fast(unloaded), original(rgb(photos[0])))
    assert unloaded.tobytes() == rgb(photos[0]).tobytes()


def test_it_takes_tensors_and_arrays(photos):
    tensor, array = decode_image(photos[0]), read_rgb(photos[0])
    for image in (tensor, tensor.contiguous(), tensor[:, ::2, 5:], tensor / 255, tensor[None]):
        assert_alike(benchlib.compile(ON_TENSORS)(image), ON_TENSORS(image))
    assert_alike(benchlib.compile(ON_TENSORS)(photos[0]), ON_TENSORS(tensor))
    assert_alike(benchlib.compile(VIA_PILLOW)(array), VIA_PILLOW(array))


def test_albumentations_with_a_path_and_a_mask(photos):
    pipeline = A.Compose([A.CenterCrop(60, 70), A.HorizontalFlip(p=1), A.Normalize(), A.ToTensorV2()])
    fast = pickle.loads(pickle.dumps(benchlib.compile(pipeline)))
    for path in photos:
        image = read_rgb(path)
        for given in (path, image):
            assert_alike(fast(image=given, mask=image[..., 0]), pipeline(image=image, mask=image[..., 0]), 0)
    with pytest.raises(BenchlibError, match="cannot decode"):
        fast(image=b"no image")


@pytest.mark.parametrize("library", ["torchvision", "albumentations"])
def test_a_dataloader_seeds_it(photos, library):
    fast = benchlib.compile(TRAIN if library == "torchvision" else CROP)
    dataset = Each(
        photos[:1] * 4, fast if library == "torchvision" else lambda path: fast(image=path)["image"]
    )

    def images(seed):
        loader = DataLoader(dataset, num_workers=2, generator=torch.Generator().manual_seed(seed))
        return torch.cat([batch for batch, _ in loader])

    assert torch.equal(images(0), images(0))
    assert len(torch.cat([images(0), images(1)]).unique(dim=0)) == 8


def test_an_image_and_its_mask_are_never_cropped_apart_in_silence(photos):
    crop = benchlib.compile(transforms.Compose([transforms.RandomCrop(50)]))
    picture, views = rgb(photos[0]), []
    for image in (picture, picture.getchannel("R")):
        torch.manual_seed(1)
        views.append(crop(image))
    assert views[0].getchannel("R") == views[1]
    torch.manual_seed(1)
    with pytest.raises(BenchlibError, match="same seed"):
        crop(picture.convert("P"))


def test_in_webdataset_and_hugging_face(photos, tmp_path):
    fast, expected = benchlib.compile(EVALUATE), [EVALUATE(rgb(path)) for path in photos]
    with tarfile.open(tmp_path / "photos.tar", "w") as tar:
        for number, path in enumerate(photos):
            tar.add(path, f"{number}.jpg")
    stream = webdataset.WebDataset(str(tmp_path / "photos.tar"), shardshuffle=False).to_tuple("jpg")
    assert_alike([image for (image,) in stream.map_tuple(fast)], expected)
    table = datasets.Dataset.from_dict(
        {"image": [{"bytes": Path(p).read_bytes(), "path": None} for p in photos]}
    )
    table = table.cast_column("image", datasets.Image(decode=False))
    table.set_transform(lambda rows: {"image": [fast(image["bytes"]) for image in rows["image"]]})
    assert_alike([row["image"] for row in table], expected)


@pytest.mark.slow
def test_in_ray_data(photos, tmp_path_factory, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        fast = benchlib.compile(EVALUATE)
        files = ray.data.read_binary_files(photos, include_paths=True)
        rows = files.map(lambda row: {"image": fast(row["bytes"]).numpy(), "path": row["path"]}).take_all()
    finally:
        ray.shutdown()
    assert sorted(row["path"] for row in rows) == sorted(photos)
    for row in rows:
        assert_alike(np.asarray(row["image"]), EVALUATE(rgb(row["path"])).numpy())


def test_what_is_no_transform_is_refused():
    with pytest.raises(BenchlibError, match="is no transform"):
        benchlib.compile("imagenet")
