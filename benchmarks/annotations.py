"""Masks, boxes and captions on COCO's photos: `native` against a DataLoader with the same transform.

Give it a folder with `train2017` and `annotations`, as COCO has them. Its photos are repeated.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import webdataset
from PIL import Image
from pycocotools.coco import COCO
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms, tv_tensors
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import benchlib
from benchlib.data.formats.source import open_source
from benchlib.transforms.paired import PairedTransform
from benchlib.transforms.paired_recipes import in_torchvision
from benchmarks.epochs import epoch_rate
from benchmarks.rounds import arguments, compare, in_rounds

BATCH_SIZE, WORKERS = 16, 2
LOADING: dict[str, Any] = {
    "batch_size": BATCH_SIZE,
    "shuffle": True,
    "num_workers": WORKERS,
    "persistent_workers": True,
}
Loaders = dict[str, Iterable[Any]]


def repeated(content: dict[str, Any], copies: int) -> dict[str, Any]:
    """Returns COCO's JSON with each image and annotation that many times."""
    step = 1 + max(one["id"] for one in content["images"])
    images = [
        one | {"id": one["id"] + n * step, "file_name": f"{n}_{one['file_name']}"}
        for n in range(copies)
        for one in content["images"]
    ]
    annotations = [
        one | {"id": n * len(content["annotations"]) + place, "image_id": one["image_id"] + n * step}
        for n in range(copies)
        for place, one in enumerate(content["annotations"])
    ]
    return content | {"images": images, "annotations": annotations}


def write_set(source: Path, folder: Path, copies: int) -> None:
    """Writes the photos, their masks of classes, their objects, and a tar of them with captions."""
    instances = source / "annotations" / "instances_train2017.json"
    for name in ("images", "masks"):
        (folder / name).mkdir()
    plain: dict[str, Any] = {"recipe": "none", "dtype": "uint8", "shuffle": False, "with_index": True}
    with benchlib.load(instances, target="mask", batch_size=1, **plain) as loader:
        for _, (mask,), (index,) in loader:
            photo = Path(loader.names[index])
            for n in range(copies):
                shutil.copy(photo, folder / "images" / f"{n}_{photo.name}")
                Image.fromarray(mask.byte().numpy()).save(folder / "masks" / f"{n}_{photo.stem}.png")
    for kind in ("instances", "captions"):
        content = json.loads(instances.with_name(f"{kind}_train2017.json").read_text())
        (folder / f"{kind}.json").write_text(json.dumps(repeated(content, copies)))
    benchlib.convert(folder / "captions.json", folder / "shards" / "a.tar", shards=4)


class Masks(Dataset):
    def __init__(self, folder: Path, transform: Any) -> None:
        self.folder, self.transform = folder, transform
        self.names = sorted(path.stem for path in (folder / "masks").iterdir())

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.folder / "images" / f"{self.names[index]}.jpg").convert("RGB")
        mask = tv_tensors.Mask(Image.open(self.folder / "masks" / f"{self.names[index]}.png"))
        image, mask = self.transform(image, mask)
        return image, mask.long()


def _transform(recipe: str, *last: Any) -> Any:
    steps = in_torchvision(PairedTransform.named(recipe, None), is_training=True, as_floats=True).transforms
    return v2.Compose([*steps, *last])


def _as_lists(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


def _segmentation(folder: Path) -> Loaders:
    dataset = Masks(folder, _transform("segmentation", v2.ToPureTensor()))
    return {
        "native": benchlib.load(folder / "images", masks=folder / "masks", **LOADING),
        "native on the Dataset": benchlib.load(dataset, **LOADING),
        "DataLoader": DataLoader(dataset, **LOADING),
    }


def _detection(recipe: str, folder: Path) -> Loaders:
    transform = _transform(recipe, v2.SanitizeBoundingBoxes(), v2.ToPureTensor())
    coco = CocoDetection(folder / "images", folder / "instances.json", transforms=transform)
    with_objects = [index for index, image_id in enumerate(coco.ids) if coco.coco.imgToAnns[image_id]]
    dataset = torch.utils.data.Subset(wrap_dataset_for_transforms_v2(coco, ["boxes", "labels"]), with_objects)
    return {
        "native": benchlib.load(folder / "instances.json", recipe=recipe, **LOADING),
        "native on the Dataset": benchlib.load(dataset, collate_fn=_as_lists, **LOADING),
        "DataLoader": DataLoader(dataset, collate_fn=_as_lists, **LOADING),
    }


def _clip(folder: Path) -> Loaders:
    recipe, shards = benchlib.Recipe.named("clip"), sorted(map(str, (folder / "shards").glob("*.tar")))
    crop = transforms.RandomResizedCrop(224, (0.9, 1), interpolation=transforms.InterpolationMode.BICUBIC)
    transform = transforms.Compose(
        [crop, transforms.ToTensor(), transforms.Normalize(recipe.mean, recipe.std)]
    )
    stream = (
        webdataset.WebDataset(shards, shardshuffle=4).shuffle(100).decode("pilrgb").to_tuple("jpg", "txt")
    )
    return {
        "native": benchlib.load(shards, recipe="clip", batch_size=64, workers=WORKERS),
        "WebDataset": DataLoader(
            stream.map_tuple(transform, str), 64, num_workers=WORKERS, persistent_workers=True
        ),
    }


class _Dali:
    """DALI's own pipeline for SSD: a crop by overlap, a resize to 300 px, a flip and a normalisation."""

    def __init__(self, folder: Path) -> None:
        dali: Any = import_module("nvidia.dali")
        fn, types = dali.fn, dali.types

        @dali.pipeline_def(batch_size=BATCH_SIZE, num_threads=WORKERS, device_id=None)
        def pipeline() -> Any:
            files = {"file_root": str(folder / "images"), "annotations_file": str(folder / "instances.json")}
            data, boxes, labels = fn.readers.coco(
                **files, ratio=True, ltrb=True, random_shuffle=True, name="reader"
            )
            crop = {"aspect_ratio": [0.5, 2], "scaling": [0.3, 1], "thresholds": [0, 0.1, 0.3, 0.5, 0.7, 0.9]}
            start, size, boxes, labels = fn.random_bbox_crop(
                boxes, labels, bbox_layout="xyXY", num_attempts=40, **crop
            )
            flip, image = (
                fn.random.coin_flip(),
                fn.resize(fn.decoders.image_slice(data, start, size), size=[300, 300]),
            )
            image = fn.crop_mirror_normalize(image, mirror=flip, std=[255.0], dtype=types.FLOAT)
            return image, fn.bb_flip(boxes, ltrb=True, horizontal=flip), labels

        self._pipeline = pipeline()
        self._pipeline.build()

    def __iter__(self) -> Any:
        for _ in range(self._pipeline.epoch_size("reader") // BATCH_SIZE):
            yield self._pipeline.run()


def _against_dali(folder: Path) -> Loaders:
    steps = [v2.RandomIoUCrop(), v2.Resize((300, 300)), v2.RandomHorizontalFlip(), v2.ToImage()]
    transform = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)])
    return {
        "native": benchlib.load(folder / "instances.json", transform=transform, **LOADING),
        "DALI": _Dali(folder),
    }


WORKLOADS: dict[str, Callable[[Path], Loaders]] = {
    "segmentation": _segmentation,
    **{recipe: partial(_detection, recipe) for recipe in ("ssd", "lsj", "multiscale")},
    "clip": _clip,
    "dali": _against_dali,
}


def _time_opening(source: Path, folder: Path, images: int) -> None:
    content = json.loads((source / "annotations" / "instances_train2017.json").read_text())
    content = repeated(content, images // len(content["images"]))
    content["annotations"] = content["annotations"][: images * 860 // 118]
    (folder / "large").mkdir()
    for image in content["images"]:
        (folder / "large" / image["file_name"]).touch()
    (path := folder / "large.json").write_text(json.dumps(content))
    print(f"opening {len(content['images']):,} images and {len(content['annotations']):,} annotations")
    del content
    ours = partial(open_source, path, root=folder / "large")
    for name, work in {"the first time": ours, "again": ours, "pycocotools": partial(COCO, path)}.items():
        began = time.perf_counter()
        work()
        print(f"  {name}: {time.perf_counter() - began:.2f} s", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=3)
    parser.add_argument("--copies", type=int, default=16, help="of each photo")
    parser.add_argument(
        "--opened", type=int, default=118_000, help="images in the file whose opening is timed"
    )
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, "opening"], default=[*WORKLOADS, "opening"])
    args = parser.parse_args(argv)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # idle threads would spin, and slow the workers
    with tempfile.TemporaryDirectory() as temporary:
        write_set(Path(args.source), folder := Path(temporary), args.copies)
        for name in [name for name in args.only if name in WORKLOADS]:
            timers = {
                kind: partial(epoch_rate, loader, 0) for kind, loader in WORKLOADS[name](folder).items()
            }
            for timer in timers.values():
                timer(0)  # the first epoch starts the workers, and fills the JPEG index
            *ours, other = rates = in_rounds(timers, args.rounds)
            print(name, *(f"  {compare(rates, one, other)}" for one in ours), sep="\n", flush=True)
            del timers, timer
        if "opening" in args.only:
            _time_opening(Path(args.source), folder, args.opened)
        benchlib.clear_cache(folder)
    torch.set_num_threads(threads)


if __name__ == "__main__":
    main()
