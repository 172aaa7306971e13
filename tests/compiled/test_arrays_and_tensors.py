"""Datasets that open their images with OpenCV or `torchvision.io`."""

import hashlib
import pickle
from functools import cache, partial

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from cv2 import imread as imread_imported_by_name
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.io import decode_image, decode_jpeg, read_file, read_image
from torchvision.transforms import v2

from tests.compiled.comparing import (
    EVALUATE,
    MEAN,
    PARTLY_DECODED,
    STD,
    Each,
    check_like_a_dataloader,
    check_same_draws,
    rgb,
)
from tests.compiled.test_pillow import broken_files

CROP = A.Compose([A.RandomResizedCrop((112, 112)), A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()])


def read_rgb(path):
    return cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)


OPENINGS = {
    "cvtColor": read_rgb,
    "left as BGR": lambda path: imread_imported_by_name(path),
    "reversed": lambda path: cv2.imread(path, cv2.IMREAD_COLOR)[..., ::-1].copy(),
    "not turned": lambda path: cv2.imread(path, flags=cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION),
    "imdecode": lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1)[:, :, ::-1],
    "a box first": lambda path: read_rgb(path)[5:-9, 11:][:400],
}


@pytest.mark.parametrize("opening", OPENINGS)
def test_opencv_and_albumentations_give_their_very_pixels(photos, opening):
    steps = check_same_draws(Each(photos, lambda path: CROP(image=OPENINGS[opening](path))))
    assert PARTLY_DECODED in steps
    assert "in full" not in steps
    assert "Normalize: compiled" in steps


MANY_STEPS = [
    A.PadIfNeeded(130, 130),
    A.RandomRotate90(),
    A.VerticalFlip(),
    A.Affine(rotate=(-20, 20)),
    A.ShiftScaleRotate(),
    A.OneOf([A.RandomBrightnessContrast(), A.HueSaturationValue(), A.ColorJitter()], p=0.8),
    A.GaussianBlur(),
    A.CoarseDropout(),
]
PIPELINES = {
    "many steps": [A.RandomResizedCrop((99, 77)), *MANY_STEPS, A.Normalize(), A.ToTensorV2()],
    "a resize": [A.Resize(64, 80), A.Normalize(0.5, 0.25, 200)],
    "the short side": [A.SmallestMaxSize(90), A.CenterCrop(80, 80), A.ToTensorV2()],
    "a plain crop": [A.RandomCrop(70, 90)],
    "a padded crop": [A.RandomCrop(400, 400, pad_if_needed=True), A.Normalize(normalization="image")],
    "sometimes a crop": [A.CenterCrop(50, 50, p=0.5), A.ToGray(p=1), A.Normalize(p=0.5)],
    "own code": [A.RandomCrop(50, 50), A.Lambda(image=lambda image, **_: image[..., :1]), A.Normalize(0, 1)],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_masks_and_boxes_follow_as_they_do_by_themselves(photos, name):
    pipeline = A.Compose(PIPELINES[name], A.BboxParams("pascal_voc", ["labels"]), p=0.9)

    def make(path):
        image = read_rgb(path)
        height, width = image.shape[:2]
        mask = (np.arange(height)[:, None] // 7 + np.arange(width) // 5).astype(np.uint8)
        return pipeline(image=image, mask=mask, bboxes=[(5, 9, width - 20, height // 2)], labels=["cat"])

    check_same_draws(Each(photos, make), collate_fn=list)


def painted(image):
    cv2.rectangle(image, (0, 0), (90, 90), (255, 0, 0), -1)
    return image


def through_a_view(image):
    view = image[10:, :80]
    view[...] = 7
    view += 1
    return image


def only_the_original(image):
    view, copied = image[::-1], image.copy()
    image[:50] = 0
    return np.concatenate([view, copied])


def by_its_type(image):
    return image if type(image) is np.ndarray else np.zeros((9, 9, 3), np.uint8)


def by_type_in_sample(sample):
    return sample["image"][: 999 if type(sample["image"]) is np.ndarray else 9]


def forgiving(work):
    def touch(image):
        try:
            return work(image)
        except Exception:
            return np.zeros((9, 9, 3), np.uint8)

    return touch


TOUCHES = {
    "painted": painted,
    "a view": through_a_view,
    "a copy": only_the_original,
    "arithmetic": lambda image: np.where(image > image.mean(), 255 - image, image // 2).astype(image.dtype),
    "pickled": lambda image: pickle.loads(pickle.dumps(image)),
    "through Pillow": lambda image: np.array(Image.fromarray(image).rotate(9)),
    "its type": by_its_type,
    "its type, in a dict": lambda image: by_type_in_sample({"image": image}),
    "from_numpy": forgiving(lambda image: torch.from_numpy(image).flip(0).numpy()),
    "its buffer": forgiving(lambda image: image // hashlib.md5(image).digest()[0].__or__(1)),
    "a function held from before": partial(cv2.flip, flipCode=0),
    "a method of OpenCV's": forgiving(lambda image: cv2.ORB_create().detect(image) and image),
}


@pytest.mark.parametrize("touch", TOUCHES)
def test_code_that_touches_a_few_arrays_gets_the_real_ones(photos, touch):
    def make(path):
        image = read_rgb(path)
        return CROP(image=TOUCHES[touch](image) if path in photos[3:7] else image)["image"]

    check_same_draws(Each(photos[:8], make))


def test_steps_say_what_needed_a_real_array(photos):
    def make(path):
        image = read_rgb(path)
        return CROP(image=image)["image"], hashlib.md5(image).hexdigest()

    assert "hashlib.md5(image).hexdigest()`) needs a real array" in check_same_draws(Each(photos, make))


@pytest.mark.parametrize("which", [slice(None), slice(4, 6)], ids=["all", "a few"])
def test_arrays_that_are_kept_or_returned(photos, which):
    cached = cache(read_rgb)

    def make(path):
        image = cached(path) if path in photos[which] else read_rgb(path)
        return CROP(image=image)["image"], {"original": image} if path in photos[which] else None

    check_same_draws(Each(photos * 2, make), collate_fn=list)


def test_opencv_gives_what_it_did_for_a_broken_file(photos, tmp_path):
    def make(path):
        image = cv2.imread(path)
        return None if image is None else CROP(image=image)["image"]

    check_same_draws(Each([*photos[:2], *broken_files(photos[0], tmp_path)], make), collate_fn=list)


ON_TENSORS = v2.Compose(
    [v2.Resize(128), v2.CenterCrop(112), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
)
VIA_PILLOW = transforms.Compose([transforms.ToPILImage(), EVALUATE])
TO_TORCHVISION = {
    "decode_image": lambda path: ON_TENSORS(decode_image(path, "RGB")),
    "turned": lambda path: ON_TENSORS(read_image(path, "RGB", apply_exif_orientation=True)),
    "decode_jpeg": lambda path: ON_TENSORS(decode_jpeg(read_file(path), "RGB")),
    "as stored": lambda path: torch.nn.Sequential(transforms.Resize((60, 50)))(read_image(path)),
    "a tensor via Pillow": lambda path: VIA_PILLOW(decode_image(path, "RGB")),
    "an array via Pillow": lambda path: VIA_PILLOW(read_rgb(path)),
    "fromarray": lambda path: EVALUATE(Image.fromarray(read_rgb(path))),
}


@pytest.mark.parametrize("name", TO_TORCHVISION)
def test_tensors_and_arrays_through_torchvision(photos, name):
    steps = check_like_a_dataloader(Each(photos[:-1], TO_TORCHVISION[name]), collate_fn=list)
    assert PARTLY_DECODED in steps


def zeroed(image):
    image[:, :40] = 0
    return image


def test_code_that_touches_a_few_tensors_gets_the_real_ones(photos):
    touches = [
        zeroed,
        tv_tensors.Image,
        lambda image: image.float() / 255,
        lambda image: torch.from_numpy(image.numpy().copy()),
        lambda image: torch.cat([image, image.as_subclass(torch.Tensor)], 1),
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: image.unsqueeze_(0)[0],
    ]
    touch_of = dict(zip(photos[1:], touches, strict=False))

    def make(path):
        image = decode_image(path, "RGB")
        facts = image.shape, image.dtype, len(image), isinstance(image, torch.Tensor)
        return ON_TENSORS(touch_of.get(path, lambda image: image)(image)), facts, path == photos[8] and image

    check_like_a_dataloader(Each(photos, make), collate_fn=list)


def test_an_array_from_pillow_goes_through_albumentations(photos):
    assert "Normalize: compiled" in check_same_draws(
        Each(photos, lambda path: CROP(image=np.array(rgb(path))))
    )
