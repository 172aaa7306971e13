"""Datasets that open their images with Pillow."""

import copy
import io
import pickle
import random
from functools import cache
from pathlib import Path

import datasets
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageOps
from scipy.stats import ks_2samp
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torchvision import models, transforms
from torchvision.datasets import DatasetFolder, ImageFolder
from torchvision.transforms import functional as F
from torchvision.transforms import v2

import benchlib
from tests.compiled.comparing import (
    EVALUATE,
    FINISH,
    MEAN,
    PARTLY_DECODED,
    STD,
    TRAIN,
    Each,
    assert_alike,
    check_like_a_dataloader,
    check_same_draws,
    ours,
    rgb,
)
from tests.support import real_data


def from_open_file(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


def loaded_first(path):
    with Image.open(path) as picture:
        picture.load()
    return picture.convert(mode="RGB")


OPENINGS = {
    "a path": rgb,
    "an open file": from_open_file,
    "bytes": lambda path: rgb(io.BytesIO(Path(path).read_bytes())),
    "loaded first": loaded_first,
    "exif_transpose": lambda path: ImageOps.exif_transpose(Image.open(path)).convert("RGB"),
    "a copy, mirrored": lambda path: ImageOps.mirror(rgb(path).copy()),
}


@pytest.mark.parametrize("opening", OPENINGS)
def test_every_way_to_open_is_compiled(photos, opening):
    steps = check_like_a_dataloader(Each(photos, lambda path: EVALUATE(OPENINGS[opening](path))))
    assert PARTLY_DECODED in steps
    assert "in full" not in steps
    assert "Normalize: compiled" in steps


RESIZE = [v2.Resize(128), v2.CenterCrop(112)]
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
TRANSFORMS = {
    "v2": v2.Compose([*RESIZE, *TO_FLOATS]),
    "v2, on tensors": v2.Compose([v2.ToImage(), *RESIZE, *TO_FLOATS[1:], v2.ToPureTensor()]),
    "weights": models.ResNet50_Weights.IMAGENET1K_V2.transforms(),
    "timm": timm.data.create_transform(112),
    "bytes": transforms.Compose([transforms.Resize((90, 70)), transforms.PILToTensor()]),
    "a picture": transforms.Compose([transforms.Resize(64)]),
    "gray": transforms.Compose([transforms.Grayscale(), transforms.Resize((64, 64)), transforms.ToTensor()]),
    "only a crop": transforms.Compose([transforms.CenterCrop((61, 150)), *FINISH]),
    "own code first": transforms.Compose([lambda picture: picture.convert("RGB"), EVALUATE]),
    "own code between": transforms.Compose([*RESIZE, ImageOps.invert, *FINISH, lambda image: image + 1]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_its_own_types_and_pixels(photos, name):
    dataset = Each(photos, lambda path: TRANSFORMS[name](rgb(path)))
    assert PARTLY_DECODED in check_like_a_dataloader(dataset, collate_fn=list)


def test_every_reference_photo_is_within_the_promised_error(photos):
    weights = models.ResNet50_Weights.IMAGENET1K_V1.transforms()
    paths = sorted(real_data("imagenet-300").glob("*/*.JPEG"))
    check_like_a_dataloader(Each(paths, lambda path: weights(rgb(path))), batch_size=20)


def pasted(picture):
    if picture.width % 2 == 0:
        picture.paste((255, 0, 0), (0, 0, picture.width // 2, picture.height // 2))
    return picture


def drawn_on(picture):
    ImageDraw.Draw(picture).ellipse((0, 0, *picture.size), fill="blue")
    return picture


def through_pixel_access(picture):
    pixels = picture.load()
    for x in range(picture.width):
        for y in range(0, picture.height, 9):
            pixels[x, y] = pixels[0, 0]
    return picture


def in_place(change):
    return lambda picture: (change(picture), picture)[1]


def only_the_copy_painted(picture):
    drawn_on(picture.copy())
    return picture


TOUCHES = {
    "paste": pasted,
    "draw": drawn_on,
    "pixel access": through_pixel_access,
    "a painted copy": only_the_copy_painted,
    "crop by a box": lambda picture: picture.crop((10.4, 20.5, picture.width - 7, picture.height - 31)),
    "crop past the edge": lambda picture: picture.crop((-20, -20, 150, 150)),
    "many crops": lambda picture: [picture.crop((n, n, 90, 90)) for n in range(8)][-1],
    "an array": lambda picture: Image.fromarray(np.array(picture)[::-1, :, ::-1]),
    "filter": lambda picture: picture.filter(ImageFilter.FIND_EDGES),
    "turned twice": lambda picture: picture.transpose(Image.ROTATE_90).transpose(Image.FLIP_TOP_BOTTOM),
    "turned and cropped": lambda picture: picture.transpose(Image.TRANSVERSE).crop((3, 9, 77, 95)),
    "thumbnail": in_place(lambda picture: picture.thumbnail((150, 150))),
    "exif_transpose in place": in_place(lambda picture: ImageOps.exif_transpose(picture, in_place=True)),
    "pickled": lambda picture: pickle.loads(pickle.dumps(copy.deepcopy(picture))),
    "gray and back": lambda picture: picture.convert("L").convert("RGB"),
}


def test_code_that_touches_the_pixels_gets_the_real_ones(photos):
    def make(path):
        touched = {name: touch(rgb(path)) for name, touch in TOUCHES.items()}
        return {
            name: (picture.size, picture.tobytes(), EVALUATE(picture)) for name, picture in touched.items()
        }

    check_like_a_dataloader(Each(photos[7:], make), collate_fn=list)


def test_an_image_that_is_returned_as_it_is_arrives_whole(photos):
    def make(path):
        picture, drafted = Image.open(path), Image.open(path)
        drafted.draft("RGB", (40, 40))
        return picture.size, picture.format, picture, picture.convert("RGB"), drafted.convert("RGB")

    check_like_a_dataloader(Each(photos, make), levels=0, collate_fn=list)


def test_steps_name_the_line_that_needs_the_pixels(photos):
    steps = check_like_a_dataloader(Each(photos, lambda path: EVALUATE(drawn_on(rgb(path)))))
    assert "of test_pillow.py (`ImageDraw.Draw(picture).ellipse(" in steps
    steps = check_like_a_dataloader(Each(photos, lambda path: F.to_tensor(rgb(path).resize((8, 8)))))
    assert "No step is compiled" in steps


@pytest.mark.parametrize("kept", ["the image", "the result"])
def test_a_cache_is_not_overwritten_by_later_batches(photos, kept):
    make = cache(lambda path: EVALUATE(rgb(path)))
    if kept == "the image":
        opened = cache(rgb)
        make = lambda path: EVALUATE(opened(path))  # noqa: E731
    expected = [(EVALUATE(rgb(path)), index) for index, path in enumerate(photos)]
    with ours(Each(photos, make), persistent_workers=True) as loader:
        for _ in range(3):
            for images, indices in loader:
                assert_alike(images, torch.stack([expected[index][0] for index in indices]))
                images.zero_()


def broken_files(photo, folder):
    data = Path(photo).read_bytes()
    middle = len(data) // 2
    kinds = {
        "cut short": data[:middle],
        "a stray marker": data[:middle] + b"\xff\x10" + data[middle:],
        "zeroed": data[:middle] + bytes(900) + data[middle + 900 :],
        "a hole": data[:middle] + data[-2:],
        "no image": b"<html>" * 999,
        "trailing bytes": data + b"more",
    }
    for name, content in kinds.items():
        (folder / name).write_bytes(content)
    return [str(folder / name) for name in (*kinds, "missing")]


def test_a_broken_file_raises_where_it_did(photos, tmp_path):
    def make(path):
        try:
            picture = rgb(path)
        except OSError as error:
            return repr(error)
        return EVALUATE(picture)

    dataset = Each([*photos[:2], *broken_files(photos[0], tmp_path)], make)
    check_like_a_dataloader(dataset, collate_fn=list)


def test_an_error_has_the_users_traceback(photos, tmp_path):
    def users_function(path):
        return transforms.Compose([transforms.RandomCrop(5000), *FINISH])(rgb(path))

    with ours(Each(photos, users_function)) as loader, pytest.raises(ValueError, match="crop size") as caught:
        list(loader)
    assert "in users_function" in str(caught.value)


def seeded_alike(path):
    seed = random.randrange(1 << 30)
    views = []
    for _ in range(2):
        torch.manual_seed(seed)
        views.append(TRAIN(rgb(path)))
    return views


def rewound(path):
    state = torch.get_rng_state()
    image = TRAIN(rgb(path))
    torch.set_rng_state(state)
    return image, transforms.RandomResizedCrop.get_params(rgb(path), (0.08, 1), (0.75, 4 / 3))


def by_the_generator(path):
    torch.default_generator.manual_seed(len(path))
    return TRAIN(rgb(path))


@pytest.mark.parametrize("make", [seeded_alike, rewound, by_the_generator])
def test_code_that_sets_the_seed_gets_the_librarys_own_draws(photos, make):
    steps = check_same_draws(Each(photos, make))
    assert "RandomResizedCrop: your code, since" in steps
    assert "sets or saves the seed" in steps


def test_training_draws_follow_from_the_seed_and_differ_between_views(photos):
    dataset = Each(photos, lambda path: [TRAIN(picture := rgb(path)), TRAIN(picture)])

    def views(**options):
        with ours(dataset, **options) as loader:
            return [torch.cat([torch.stack(pair, 1) for pair, _ in loader]) for _ in range(2)]

    first, second = views()
    assert torch.equal(first, views(workers=2, batch_size=5)[0])
    for other in (second, views(seed=1)[0], first.flip(1)):
        assert not (first == other).flatten(1).all(1).any()


@pytest.mark.parametrize("crop", [transforms.RandomCrop(8), transforms.RandomResizedCrop(8)], ids=repr)
def test_crops_are_spread_as_torchvisions(tmp_path, crop):
    x, y = np.meshgrid(np.arange(250), np.arange(200))
    noise = np.random.default_rng(0).integers(0, 60, x.shape)
    Image.fromarray(np.dstack([x, y, noise]).astype(np.uint8)).save(tmp_path / "map.jpg", quality=95)
    transform = transforms.Compose([crop, transforms.RandomHorizontalFlip(0.3), transforms.PILToTensor()])
    dataset = Each([tmp_path / "map.jpg"] * 600, lambda path: transform(rgb(path)))

    def corners(backend):
        with ours(dataset, backend=backend, batch_size=600) as loader:
            return next(iter(loader))[0][:, :2, ::7, ::7].flatten(1).numpy()

    assert ks_2samp(corners("native"), corners("pytorch")).pvalue.min() > 1e-3


def test_a_transform_that_changes_between_samples_is_followed(photos):
    transform = transforms.Compose([transforms.Resize([20, 20]), *FINISH])

    def make(path):
        transform.transforms[0].size[0] = 20 + random.Random(path).randrange(99)
        anew = transforms.Compose(
            [transforms.Resize(transform.transforms[0].size[::-1]), lambda image: image]
        )
        return transform(rgb(path)), anew(rgb(path))

    check_like_a_dataloader(Each(photos * 2, make), collate_fn=list)


class Stream(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        held_back = [{"image": EVALUATE(rgb(path)), "name": path} for path in self.paths]
        return reversed(held_back)


def _evaluated(examples):
    return {"image": [EVALUATE(image.convert("RGB")) for image in examples["image"]], "n": examples["n"]}


def test_wrappers_streams_and_libraries_datasets(photos, tmp_path):
    (tmp_path / "all").symlink_to(Path(photos[0]).parent)
    own = Each(photos, lambda path: EVALUATE(rgb(path)))
    table = datasets.Dataset.from_dict({"image": photos, "n": range(len(photos))})
    for dataset in (
        ConcatDataset([Subset(own, [5, 1, 2]), ImageFolder(tmp_path, EVALUATE)]),
        DatasetFolder(tmp_path, from_open_file, ("jpeg", "jpg"), EVALUATE),
        timm.data.ImageDataset(str(tmp_path), transform=EVALUATE),
        table.cast_column("image", datasets.Image()).with_transform(_evaluated),
        Stream(photos),
    ):
        assert PARTLY_DECODED in check_like_a_dataloader(dataset), dataset


def mixed_by_hand(samples):
    images = torch.stack([image for image, _ in samples])
    again = torch.utils.data.default_collate(samples)[0]
    images.mul_(2)
    return {"doubled": images, "again": again, "first": samples[0][0], "half": images[:2, 1:].transpose(2, 3)}


def test_a_collate_function_gets_tensors_of_its_own(photos):
    dataset = Each(photos, lambda path: EVALUATE(rgb(path)))
    check_like_a_dataloader(dataset, levels=3, collate_fn=mixed_by_hand)
    check_like_a_dataloader(dataset, batch_size=None)
    with ours(Each(photos, lambda path: [EVALUATE(rgb(path))] * 2)) as loader:
        (one, other), _ = next(iter(loader))
    assert other.zero_().sum() == 0 != one.sum()


def test_batches_that_are_kept_stay_as_they_were(photos):
    dataset = Each(photos * 6, lambda path: EVALUATE(rgb(path)))
    with ours(dataset, persistent_workers=True) as loader:
        copies = [images[1:].clone() for images, _ in loader]
        kept = [images[1:].numpy() if number % 3 else None for number, (images, _) in enumerate(loader)]
        list(loader)
    assert all(view is None or np.array_equal(view, whole) for view, whole in zip(kept, copies, strict=True))


def test_shared_memory_is_used_again(photos):
    def with_address(samples):
        batch = torch.utils.data.default_collate(samples)
        return batch[0], batch[0].data_ptr()

    with ours(Each(photos * 6, lambda path: EVALUATE(rgb(path))), collate_fn=with_address) as loader:
        assert len({address for _, address in loader}) <= 8 < len(loader)


def test_the_users_process_is_not_changed(photos):
    before = Image.Image.im, transforms.Compose.__call__, torch.stack, torch.manual_seed
    dataset = Each(photos, lambda path: EVALUATE(rgb(path)))
    check_like_a_dataloader(dataset)
    with ours(dataset, workers=0) as loader:
        assert_alike(list(loader), list(DataLoader(dataset, 4)), levels=0)
        assert "workers=1" in repr(loader.steps)
    assert before == (Image.Image.im, transforms.Compose.__call__, torch.stack, torch.manual_seed)


def test_workers_that_start_afresh(photos):
    dataset = Each(photos, lambda path: transforms.Compose([transforms.Resize((9, 9)), *FINISH])(rgb(path)))
    with ours(dataset, start_method="spawn") as loader:
        assert_alike(list(loader), list(DataLoader(dataset, 4)))


def test_the_index_stops_growing_and_can_be_left_out(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHLIB_CACHE", str(tmp_path))
    dataset, sizes = Each(photos, lambda path: TRAIN(rgb(path))), []
    for options in ({"jpeg_index": False}, {}, {"shuffle": True}):
        with ours(dataset, **options) as loader:
            list(loader)
        sizes.append(sum(file.stat().st_size for file in tmp_path.glob("indexes/*/records")))
    assert 0 == sizes[0] < sizes[1] == sizes[2]
    benchlib.clear_cache()
    assert not list(tmp_path.glob("indexes/*/records"))
