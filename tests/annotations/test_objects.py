"""COCO, YOLO and VOC, against pycocotools and torchvision."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.datasets import VOCDetection
from torchvision.transforms import v2

import benchlib
from benchlib import BenchlibError
from tests.annotations.reading import assert_equal, mask, samples_of, save, targets_of, write_coco
from tests.support import coded_picture, real_data


def objects_of(reference, image_id):
    return [one for one in reference.imgToAnns[image_id] if not one["iscrowd"]]


def test_coco_is_read_as_pycocotools_reads_it(coco):
    reference, found = COCO(coco), samples_of(coco, target="instances")
    assert [target["image_id"] for _, target in found] == list(reference.imgs)
    for image, target in found:
        objects, file = (
            objects_of(reference, target["image_id"]),
            reference.imgs[target["image_id"]]["file_name"],
        )
        stored = np.array(Image.open(coco.parents[1] / "train2017" / file).convert("RGB"))
        assert np.array_equal(image.permute(1, 2, 0), stored)
        boxes = np.array([one["bbox"] for one in objects]).reshape(-1, 4)
        assert np.allclose(target["boxes"], np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), atol=0.02)
        assert target["labels"].tolist() == [one["category_id"] for one in objects]
        assert all(map(np.array_equal, target["masks"], map(reference.annToMask, objects)))
        assert (target["boxes"].dtype, target["masks"].dtype) == (torch.float32, torch.uint8)
    with benchlib.load(coco) as loader:
        assert {n: name for n, name in enumerate(loader.classes) if name} == {
            n: c["name"] for n, c in reference.cats.items()
        }
        assert next(iter(loader))[1][0].keys() == {"boxes", "labels", "image_id"}


def test_a_mask_of_classes_ignores_crowds_and_overlaps(coco):
    reference = COCO(coco)
    assert any(one["iscrowd"] for one in reference.anns.values())
    for image_id, classes in zip(reference.imgs, targets_of(coco, target="mask"), strict=True):
        objects = reference.imgToAnns[image_id]
        layers = [
            reference.annToMask(one) * (255 if one["iscrowd"] else one["category_id"]) for one in objects
        ]
        layers = np.array([np.zeros(classes.shape), *layers])
        assert np.array_equal(classes, np.where((layers > 0).sum(0) > 1, 255, layers.max(0)))


def test_run_lengths_as_text(tmp_path):
    content = json.loads((path := write_coco(tmp_path, [[8, 5, 22, 15]])).read_text())
    runs = coco_mask.encode(np.asfortranarray(mask(1)))
    content["annotations"][0]["segmentation"] = {"size": runs["size"], "counts": runs["counts"].decode()}
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(content, indent=1).encode())
    with_object, empty = targets_of(path, target="instances")
    assert np.array_equal(with_object["masks"], mask(1)[None])
    assert (empty["boxes"].shape, empty["labels"].shape, empty["masks"].shape) == ((0, 4), (0,), (0, 40, 48))


def test_keypoints_swap_sides_in_a_mirror(coco):
    path = coco.with_name("person_keypoints_train2017.json")
    reference, names = COCO(path), COCO(path).cats[1]["keypoints"]
    mirror = v2.Compose([v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes(min_size=60), v2.ToImage()])
    mirrored = samples_of(path, target="instances", transform=mirror, recipe=None)
    for target, (image, other) in zip(targets_of(path, target="instances"), mirrored, strict=True):
        points = np.array([one["keypoints"] for one in objects_of(reference, target["image_id"])]).reshape(
            -1, 17, 3
        )
        assert np.array_equal(target["keypoints"], points)
        large = points[(target["boxes"][:, 2:] - target["boxes"][:, :2] >= 60).all(1).numpy()]
        left, right = (
            large[:, names.index("left_eye")],
            other["keypoints"][:, names.index("right_eye")].numpy(),
        )
        assert np.array_equal(left[:, 1:], right[:, 1:])
        assert np.allclose(np.where(left[:, 2], image.shape[2] - left[:, 0], 0), right[:, 0], atol=1)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "ssd"},
        {"recipe": "yolo"},
        {"transform": v2.Compose([v2.Resize((333, 777)), v2.Pad(9), v2.ToImage()])},
    ],
    ids=["as stored", "letterbox", "stretched"],
)
def test_the_true_objects_score_an_ap_of_1(coco, options):
    results, reference = [], COCO(coco)
    with benchlib.load(coco, split="all", target="instances", batch_size=8, workers=1, **options) as loader:
        for _, targets in loader:
            results += loader.coco_results(targets, targets)
    for kind, least in (("bbox", 0.9999), ("segm", 0.9999 if options.get("recipe") == "ssd" else 0.8)):
        evaluation = COCOeval(reference, reference.loadRes(json.loads(json.dumps(results))), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert evaluation.stats[0] > least


def test_an_augmenting_loader_maps_nothing_back(coco):
    with (
        benchlib.load(coco, batch_size=2, workers=0) as loader,
        pytest.raises(BenchlibError, match="augments"),
    ):
        loader.coco_results(*[next(iter(loader))[1]] * 2)


@pytest.mark.parametrize(
    ("boxes", "size", "message"),
    [
        ([[0.1, 0.1, 0.5, 0.5]], (48, 40), "run from 0 to 1"),
        ([[30, 25, 46, 38]], (48, 40), "left, top, width and height"),
        ([[1, 2, 3]], (48, 40), "no bbox of four"),
        ([[1, 2, 30, 20]], (96, 80), r"1.jpg is 48 x 40, but .* 96 x 80"),
    ],
)
def test_boxes_that_do_not_fit_are_refused(tmp_path, boxes, size, message):
    with pytest.raises(BenchlibError, match=message):
        samples_of(write_coco(tmp_path, boxes, size))


def test_a_missing_image_and_a_box_without_area_are_named(tmp_path):
    path = write_coco(tmp_path, [[1, 2, 30, 20], [4, 4, 0, 9]])
    (tmp_path / "2.jpg").unlink()
    with (
        pytest.raises(BenchlibError, match=r"names 2\.jpg"),
        pytest.warns(UserWarning, match="1 box without area"),
    ):
        samples_of(path)
    with pytest.warns(UserWarning, match="Leaving out"):
        (target,) = targets_of(path, on_error="skip")
    assert target["boxes"].tolist() == [[1, 2, 31, 22]]


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif, "quality": 100, "icc_profile": bytes(5000)}  # large enough to be left undecoded


@pytest.mark.parametrize("backend", ["native", "pytorch"])
def test_exif_turns_a_photo_only_if_its_annotations_are_turned(tmp_path, backend):
    for size, expected in (
        ((48, 40), Image.open),
        ((40, 48), lambda file: ImageOps.exif_transpose(Image.open(file))),
    ):
        image, _ = samples_of(write_coco(tmp_path, [[1, 2, 30, 20]], size, **tagged(6)), backend=backend)[0]
        assert np.array_equal(image.permute(1, 2, 0), np.array(expected(tmp_path / "1.jpg")))
    path = write_coco(tmp_path, [[1, 2, 30, 20]], **tagged(3))
    with pytest.raises(BenchlibError, match=r"1\.jpg has an EXIF tag.*exif=False"):
        samples_of(path, backend=backend)
    upright, stored = (samples_of(path, backend=backend, exif=exif)[0][0] for exif in (True, False))
    assert torch.equal(upright, stored.flip(1, 2))


def test_yolo_boxes_and_polygons(tmp_path):
    folder = real_data("coco-128")
    found = samples_of(folder / "data.yaml")
    assert len(found) == 128
    for image, target in found:
        file = folder / "labels" / "train2017" / f"{target['image_id']:012}.txt"
        rows = np.array(file.read_text().split() if file.exists() else [], float).reshape(-1, 5)
        corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]).clip(0, 1)
        assert np.allclose(target["boxes"], corners * (image.shape[:0:-1] * 2), atol=0.01)
        assert target["labels"].tolist() == rows[:, 0].tolist()
    with pytest.raises(BenchlibError, match="images/val2017, which is not in"):
        samples_of(folder, split="val")
    (tmp_path / "data.yaml").write_text(
        f"train: images/train2017\nnames: {list(range(91))}"
    )  # COCO's own ids
    (tmp_path / "images").symlink_to(folder / "images")
    (tmp_path / "labels").symlink_to(folder / "polygons")
    outlined = [target for target in targets_of(tmp_path, target="instances") if len(target["boxes"])]
    assert len(outlined) > 90
    for target in outlined[:20]:
        columns = target["masks"][0].any(0).nonzero()
        assert np.allclose((columns.min(), columns.max() + 1), target["boxes"][0, ::2], atol=4)


def write_yolo(folder, line, settings="names: [no, 7]"):
    for split in ("train", "valid"):
        save(folder / split / "images" / "a.b.jpg", coded_picture(1))
        save(folder / split / "images" / "empty.png", coded_picture(2))
        (folder / split / "labels").mkdir(exist_ok=True)
        (folder / split / "labels" / "a.b.txt").write_bytes(line.encode())
    (folder / "data.yaml").write_text(f"train: ../train/images\nval: ../valid/images\n{settings}")
    return folder


def test_yolo_as_people_save_it(tmp_path):
    source = write_yolo(tmp_path, "\ufeff1.0\t0.5 0.5  0.5 1.004 \r\n\r\n")
    with_object, empty = targets_of(source, split="val")
    assert (with_object["boxes"].tolist(), len(empty["boxes"])) == ([[12, 0, 36, 40]], 0)
    assert benchlib.load(source).classes == ["no", "7"]
    write_yolo(tmp_path, "0 .5 .5 .5 .5 .25 .5 2 0 0 0", "names: [a]\nkpt_shape: [2, 3]\nflip_idx: [1, 0]")
    assert targets_of(source, target="instances")[0]["keypoints"].tolist() == [[[12, 20, 2], [0, 0, 0]]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 24 20 10 10", "outside 0 to 1"),
        ("2 .5 .5 .1 .1", "the class 2"),
        ("0 .5 .5 .1", "neither"),
        ("cat 0,5", "no number"),
    ],
)
def test_a_bad_line_of_yolos_is_named(tmp_path, line, message):
    with pytest.raises(BenchlibError, match=rf"Line 1 of .*a\.b\.txt .*{message}"):
        samples_of(write_yolo(tmp_path, line))


def test_voc_is_read_as_torchvision_reads_it(tmp_path):
    (home := tmp_path / "VOCdevkit").mkdir()
    (home / "VOC2007").symlink_to(real_data("bccd"))
    for split in ("val", "test"):
        with pytest.warns(UserWarning, match="without area") if split == "val" else np.errstate():
            found, classes = (
                targets_of(home / "VOC2007", split=split),
                benchlib.load(home / "VOC2007", split=split).classes,
            )
        assert classes == ["background", "Platelets", "RBC", "WBC"]
        for target, (_, theirs) in zip(found, VOCDetection(tmp_path, "2007", split), strict=True):
            objects = [
                (one["name"], [*map(float, one["bndbox"].values())]) for one in theirs["annotation"]["object"]
            ]
            objects = [
                (name, [x - 1, y - 1, right, below]) for name, (x, y, right, below) in objects if right > x
            ]
            assert [
                *zip([classes[n] for n in target["labels"]], target["boxes"].tolist(), strict=True)
            ] == objects
    with pytest.raises(BenchlibError, match="has no split='train'"):
        benchlib.load(real_data("bccd"))


def test_voc_parts_and_masks(tmp_path):
    box = "<bndbox><xmin>0</xmin><ymin>4</ymin><xmax>9.5</xmax><ymax>20</ymax></bndbox>"
    save(tmp_path / "JPEGImages" / "a.jpg", coded_picture(1))
    save(tmp_path / "SegmentationClass" / "a.png", Image.fromarray(mask(255)).convert("P"))
    (tmp_path / "Annotations").mkdir()
    part = f"<part><name>head</name>{box.replace('4', '7')}</part>"
    xml = f"<annotation><object><name>person</name>{part}{box}</object></annotation>"
    (tmp_path / "Annotations" / "a.xml").write_text(xml)
    (target,) = targets_of(tmp_path)
    assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[0, 4, 9.5, 20]], [15])
    assert np.array_equal(targets_of(tmp_path, target="mask")[0], mask(255))
    (tmp_path / "Annotations" / "a.xml").write_text(xml[:-9])
    with pytest.raises(BenchlibError, match=r"a\.xml"):
        targets_of(tmp_path)


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_copies_keep_the_objects_whole(coco, tmp_path, suffix):
    source = coco.with_name("person_keypoints_train2017.json")
    copy = benchlib.convert(source, tmp_path / f"a.{suffix}", shards=3)
    assert_equal(samples_of(copy, target="instances"), samples_of(source, target="instances"))
    assert_equal(targets_of(copy, backend="pytorch"), targets_of(source))
    assert benchlib.load(copy).classes == ["", "person"]
    with pytest.raises(BenchlibError, match="no longer fit"):
        benchlib.convert(source, tmp_path / f"small.{suffix}", size=64)
    with pytest.raises(BenchlibError, match="cannot hold objects"):
        benchlib.convert(source, tmp_path / "a.h5")
