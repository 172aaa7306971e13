"""Masks, boxes and pixels follow one geometry, which is torchvision's own."""

import json
import random
from dataclasses import replace

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import benchlib
from benchlib import BenchlibError
from benchlib.backends.native import NATIVE
from benchlib.backends.native.annotated import AnnotatedLoader
from benchlib.loading.registry import BACKENDS
from tests.annotations.reading import assert_equal, samples_of, save
from tests.compiled.comparing import PARTLY_DECODED, ours, rgb
from tests.support import real_data

FILLS = {tv_tensors.Mask: 255, Image.Image: (9, 99, 199), "others": 50}
STEPS = [
    lambda r: v2.Resize(r.choice([r.randint(40, 200), (r.randint(40, 200), r.randint(40, 200))])),
    lambda r: v2.Resize(None, max_size=r.randint(60, 200), interpolation=v2.InterpolationMode.BICUBIC),
    lambda r: v2.RandomResizedCrop((r.randint(40, 99), r.randint(40, 99))),
    lambda r: v2.CenterCrop((r.randint(40, 199), r.randint(40, 199))),
    lambda r: v2.RandomCrop(
        r.randint(40, 150), r.choice([None, 5]), pad_if_needed=True, fill=r.choice([0, FILLS])
    ),
    lambda r: v2.Pad([r.randint(0, 30) for _ in range(r.choice([1, 2, 4]))], FILLS),
    lambda r: v2.RandomHorizontalFlip(0.8),
    lambda r: v2.RandomVerticalFlip(0.8),
    lambda r: v2.RandomZoomOut(FILLS, (1, 2), p=1),
    lambda r: v2.RandomIoUCrop(),
    lambda r: v2.ScaleJitter((128, 128), (0.5, 1.5)),
    lambda r: v2.RandomShortestSize([64, 96], 120),
    lambda r: v2.RandomResize(50, 150),
    lambda r: v2.RandomRotation(30, v2.InterpolationMode.BILINEAR),
    lambda r: v2.RandomAffine(
        20, (0.1, 0.1), (0.8, 1.2), (-5, 5, -5, 5), v2.InterpolationMode.BILINEAR, FILLS
    ),
    lambda r: v2.RandomPhotometricDistort(),
    lambda r: v2.ColorJitter(0.3, 0.3),
    lambda r: v2.GaussianBlur(5),
    lambda r: v2.RandomApply([v2.RandomGrayscale(1), v2.Pad(3)]),
    lambda r: v2.RandomChoice([v2.RandomHorizontalFlip(1), v2.RandomInvert(1)]),
    lambda r: v2.SanitizeBoundingBoxes(),
    lambda r: v2.ClampBoundingBoxes(),
    lambda r: v2.ToImage(),
]
FINISHES = [
    [],
    [v2.PILToTensor()],
    [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5] * 3, [1] * 3),
        v2.ToPureTensor(),
    ],
]


@pytest.fixture(scope="module")
def scenes(coco):
    dataset = CocoDetection(coco.parents[1] / "train2017", coco)
    wrapped = wrap_dataset_for_transforms_v2(dataset, target_keys=["boxes", "labels", "masks"])
    shrink = v2.Resize(160)
    return [shrink(*wrapped[index]) for index in (1, 2, 5)]


def levels(image):
    values = v2.functional.pil_to_tensor(image) if isinstance(image, Image.Image) else image
    return values.float() * (1 if values.dtype == torch.uint8 else 255)


@pytest.mark.parametrize("seed", range(4))
def test_any_steps_in_any_order_give_what_torchvision_does(scenes, seed, tmp_path):
    draw = random.Random(seed)
    for trial in range(40):
        transform = v2.Compose(
            [*(draw.choice(STEPS)(draw) for _ in range(draw.randint(1, 5))), *draw.choice(FINISHES)]
        )
        picture, target = draw.choice(scenes)
        file = save(tmp_path / "photo.jpg", picture, quality=95)
        results = []
        for one, image in (
            (transform, rgb(file)),
            (benchlib.compile(transform), draw.choice([file, rgb(file)])),
        ):
            torch.manual_seed(trial)
            results.append(one(image, target | {"classes": tv_tensors.Mask(target["masks"].amax(0) * 7)}))
        (expected, wanted), (image, found) = results
        assert (type(image), levels(image).shape) == (type(expected), levels(expected).shape), transform
        assert (levels(image) - levels(expected)).abs().mean() < 2.5, transform
        assert_equal(found, wanted)


@pytest.mark.parametrize("split", ["train", "all"])
@pytest.mark.parametrize("recipe", ["ssd", "lsj", "multiscale", "yolo", "flip", "segmentation"])
def test_each_recipe_is_verified(coco, coco_masks, recipe, split):
    source = coco_masks if recipe == "segmentation" else {"source": coco, "target": "instances"}
    size = None if recipe in ("ssd", "flip") else 192
    verdict = benchlib.verify(**source, recipe=recipe, image_size=size, split=split, samples=6, workers=1)
    assert verdict, verdict.problems
    assert verdict.pixel_error_worst < 1.5
    assert verdict.first_images.shape[1:] == (224, 224, 3)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    """Each object is a red rectangle on black, so the pixels tell where its box, mask and corner must be."""
    folder, draw = tmp_path_factory.mktemp("painted"), np.random.default_rng(0)
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 1, "name": "red", "keypoints": ["centre"]}],
    }
    for number in range(12):
        (width, height), (x, y, w, h) = draw.integers(150, 260, 2).tolist(), draw.integers(40, 75, 4).tolist()
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[y : y + h, x : x + w, 0] = 250
        save(folder / f"{number}.png", pixels)
        content["images"].append(
            {"id": number, "file_name": f"{number}.png", "width": width, "height": height}
        )
        one = {
            "image_id": number,
            "category_id": 1,
            "bbox": [x, y, w, h],
            "keypoints": [x + w / 2, y + h / 2, 2],
        }
        content["annotations"].append(one | {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]})
    (folder / "a.json").write_text(json.dumps(content))
    return folder / "a.json"


PIPELINE = A.Compose(
    [A.RandomResizedCrop((128, 160), scale=(0.5, 1)), A.HorizontalFlip(), A.RandomRotate90(), A.ToTensorV2()],
    A.BboxParams("yolo", ["labels"]),
    A.KeypointParams("xy", remove_invisible=False),
)


@pytest.mark.parametrize(
    "options",
    [{"recipe": "lsj", "image_size": 256}, {"recipe": "yolo", "image_size": 256}, {"transform": PIPELINE}],
    ids=str,
)
def test_annotations_stay_on_their_objects(painted, options):
    with benchlib.load(painted, target="instances", batch_size=4, workers=1, seed=0, **options) as loader:
        found = [pair for images, targets in loader for pair in zip(images, targets, strict=True)]
    assert sum(len(target["boxes"]) for _, target in found) >= 8
    for image, target in found:
        is_red = levels(image)[0] - levels(image)[1:].amin(0) > 25
        for box, outline, points in zip(
            *(target[key] for key in ("boxes", "masks", "keypoints")), strict=True
        ):
            if min(box[2:] - box[:2]) < 12:  # a sliver at the edge
                continue
            rows, columns = outline.nonzero().T
            assert np.allclose(box, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=3)
            assert is_red[outline.bool()].float().mean() > 0.85
            assert all(is_red[int(y) - 1, int(x) - 1] for x, y, is_seen in points if is_seen)


def test_albumentations_gets_its_keywords(coco_masks, coco):
    crop = A.Compose([A.CenterCrop(99, 77), A.HorizontalFlip(p=1)])
    given = {"transform": crop, "recipe": None}
    for (image, target), (whole, classes) in zip(
        samples_of(**coco_masks, **given), samples_of(**coco_masks), strict=True
    ):
        wanted = crop(image=whole.permute(1, 2, 0).numpy(), mask=classes.numpy())
        assert np.array_equal(image.permute(1, 2, 0), wanted["image"])
        assert np.array_equal(target, wanted["mask"])
    with pytest.raises(BenchlibError, match="bbox_params"):
        benchlib.load(coco, transform=crop)
    with pytest.raises(BenchlibError, match="takes only an image"):
        benchlib.load(coco, transform=transforms.Compose([transforms.RandomCrop(9)]))


def test_a_users_own_dataset_with_boxes_and_masks(coco):
    transform = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomIoUCrop(),
            v2.Resize(96),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
            v2.ToDtype(torch.float32, True),
        ]
    )
    dataset = CocoDetection(coco.parents[1] / "train2017", coco, transforms=transform)
    dataset = torch.utils.data.Subset(
        wrap_dataset_for_transforms_v2(dataset, ["boxes", "labels", "masks"]), range(1, 9)
    )
    with (
        ours(dataset, collate_fn=list) as loader,
        ours(dataset, collate_fn=list, backend="pytorch") as untouched,
    ):
        assert PARTLY_DECODED in loader.steps
        for batch, theirs in zip(loader, untouched, strict=True):
            for (image, target), (expected, wanted) in zip(batch, theirs, strict=True):
                assert type(image) is type(expected)
                assert (image - expected).abs().mean() < 1.5 / 255
                assert_equal(target, wanted)
                assert target["boxes"].canvas_size == wanted["boxes"].canvas_size


def test_batches_of_uneven_sizes_are_lists_that_stay_as_they_were(coco):
    options = {"recipe": "multiscale", "image_size": 200, "batch_size": 5, "seed": 0, "with_index": True}
    with (
        benchlib.load(coco, workers=0, **options) as in_process,
        benchlib.load(coco, workers=2, **options) as loader,
    ):
        assert_equal(list(loader), list(in_process))
    with benchlib.load(coco, group_by_aspect=True, workers=0, **options) as loader:
        batches = list(loader)
    assert sorted(torch.cat([indices for *_, indices in batches]).tolist()) == list(range(50))
    spreads = [
        np.ptp([np.log2(image.shape[2] / image.shape[1]) for image in images]) for images, *_ in batches
    ]
    assert max(spreads[:6]) < 0.35


FAULTS = {
    "not flipped": lambda masks: masks.flip(-1),
    "blended": lambda masks: torch.nn.functional.avg_pool2d(masks.float(), 3, 1, 1).long(),
    "missing the crop": lambda targets: [one | {"boxes": one["boxes"] + 3} for one in targets],
    "xywh": lambda targets: [
        one | {"boxes": v2.functional.convert_bounding_box_format(one["boxes"], "xyxy", "xywh")}
        for one in targets
    ],
    "of the next image": lambda targets: targets[1:] + targets[:1],
}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("not flipped", "of its pixels"),
        ("blended", "blending"),
        ("missing the crop", "3.0 px"),
        ("xywh", "px off"),
        ("of the next image", "its own"),
    ],
)
def test_verify_catches_a_broken_backend(coco, camvid, monkeypatch, fault, message):
    class Broken(AnnotatedLoader):
        def _batches(self, batches, epoch):
            for images, targets in super()._batches(batches, epoch):
                yield images, FAULTS[fault](targets)

    monkeypatch.setitem(BACKENDS, "broken", replace(NATIVE, name="broken", loader=Broken))
    source = camvid | {"image_size": 96} if fault in ("not flipped", "blended") else {"source": coco}
    verdict = benchlib.verify(**source, backend="broken", samples=6, workers=0)
    assert message in verdict.problems[0]


def test_verify_catches_captions_that_are_shifted_by_one(coco, broken):
    captions = coco.with_name("captions_train2017.json")
    assert benchlib.verify(captions, **broken, samples=32)
    assert not benchlib.verify(captions, **broken, fault="labels-rolled")


def test_run_and_diagnose_time_annotated_data(coco, tmp_path):
    quick = {
        "repeats": 1,
        "seconds": 0.05,
        "workers": 1,
        "batch_size": 4,
        "sample": 8,
        "progress": False,
        "results_dir": tmp_path,
    }
    table = benchlib.run(
        coco, backend=["native", "pytorch", "hdf5"], variant="textbook", encoding=None, **quick
    )
    assert table["status"].tolist() == ["ok", "ok", "skipped"], table["reason"].tolist()
    assert len(benchlib.plot_samples(table).images) == 2
    assert "native" in str(benchlib.diagnose(coco, step=0.01, **quick))
    assert len(benchlib.plot_batches(coco, recipe="yolo", count=2).images) == 4


@pytest.mark.parametrize("recipe", ["clip", "diffusion"])
def test_the_recipes_for_captions(recipe):
    verdict = benchlib.verify(
        real_data("coco-50") / "annotations" / "captions_train2017.json",
        recipe=recipe,
        image_size=64,
        workers=1,
    )
    assert verdict, verdict.problems
    assert verdict.pixel_error < 1
