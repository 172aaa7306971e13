import io
import json
import tarfile
from collections import defaultdict

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import benchlib
from benchlib import BenchlibError
from tests.annotations.reading import assert_equal, mask, samples_of, save, targets_of
from tests.support import CPU_BACKENDS, PEERS, ROOT, SMALL, coded_picture, require_backend, samples_in


def in_palette(values):
    picture = Image.frombytes("P", values.shape[::-1], values.tobytes())
    picture.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return picture


KINDS = {
    "gray": (mask(255), 255),
    "palette": (in_palette(mask(255)), 255),
    "16 bits": (mask(40_000, dtype=np.uint16), 40_000),
    "1 bit": (Image.fromarray(mask(255)).convert("1"), 1),
    "gray as RGB": (Image.fromarray(mask(7)).convert("RGB"), 7),
}


@pytest.mark.parametrize("backend", ["native", "pytorch"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_keeps_its_indices(tmp_path, kind, backend):
    save(tmp_path / "images" / "a.jpg", coded_picture(1))
    save(tmp_path / "masks" / "a.png", KINDS[kind][0])
    given = {"masks": tmp_path / "masks", "backend": backend}
    (found,) = targets_of(tmp_path / "images", **given)
    assert found.dtype == torch.int64
    assert np.array_equal(found, mask(KINDS[kind][1], dtype=np.int64))
    ((_, augmented),) = benchlib.load(tmp_path / "images", image_size=96, workers=0, **given)
    assert augmented.shape == (1, 96, 96)
    assert set(augmented.unique().tolist()) <= {0, 255, KINDS[kind][1]}


LAYOUTS = {
    "one name": ("images/{}.jpg", "masks/{}.png", "images", "masks"),
    "an ending": ("images/{}.jpg", "masks/{}_mask.png", "images", "masks"),
    "two endings": ("left/train/x/{}_leftImg8bit.png", "fine/train/x/{}_gtFine_labelIds.png", "left", "fine"),
    "one folder": ("all/{}.jpg", "all/{}_mask.png", "all", "all/*_mask.png"),
    "inside": ("set/images/{}.jpg", "set/masks/{}.png", "set", "set/masks"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_are_paired_by_name(tmp_path, layout):
    image, of_image, source, masks = LAYOUTS[layout]
    for number, name in enumerate(["img_1", "img_10", "img_1_2"], 1):
        save(tmp_path / image.format(name), coded_picture(number), quality=98)
        save(tmp_path / of_image.format(name), mask(number))
    found = samples_of(tmp_path / source, masks=tmp_path / masks)
    assert sorted((samples_in(image[None])[0], int(target.max())) for image, target in found) == [
        (1, 1),
        (2, 2),
        (3, 3),
    ]


def test_splits_take_their_own_masks(tmp_path):
    for number, split in enumerate(("train", "val"), 1):
        save(tmp_path / "images" / split / "0.jpg", coded_picture(number))
        save(tmp_path / "masks" / split / "0.png", mask(number))
    assert targets_of(tmp_path / "images", split="val", masks=tmp_path / "masks")[0].max() == 2
    assert [one.max() for one in targets_of(tmp_path / "images", split="all", masks=tmp_path / "masks")] == [
        1,
        2,
    ]


def test_masks_that_do_not_fit_are_named(tmp_path):
    source, given = tmp_path / "images", {"masks": tmp_path / "masks"}
    for name in "ab":
        save(source / f"{name}.jpg", coded_picture(1))
    colours = np.dstack([mask(128), mask(0), mask(9)])
    save(tmp_path / "masks" / "a.png", colours)
    with pytest.raises(BenchlibError, match=r"b\.jpg has no mask"):
        samples_of(source, **given)
    (source / "b.jpg").unlink()
    with pytest.raises(BenchlibError, match=r"a\.png is a mask in colours.*palette="):
        samples_of(source, **given)
    with pytest.raises(BenchlibError, match=r"a\.png has the colour \(128, 0, 9\)"):
        samples_of(source, palette=[(0, 0, 0)], **given)
    assert np.array_equal(
        targets_of(source, palette=[(0, 0, 0), (1, 1, 1), (128, 0, 9)], **given)[0], mask(2)
    )
    save(tmp_path / "masks" / "a.png", mask(1, 24, 20))
    with pytest.raises(BenchlibError, match=r"a\.jpg is 48 x 40, but .*a\.png is for 24 x 20"):
        samples_of(source, **given)
    save(tmp_path / "masks" / "a.jpg", mask(1))
    with pytest.raises(BenchlibError, match="Several masks fit"):
        samples_of(source, **given)
    with pytest.raises(BenchlibError, match="it is a JPEG"):
        samples_of(source, masks=tmp_path / "masks" / "*.jpg")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "imagenet"}, "changes only the image"),
        ({"backend": "hdf5"}, "cannot load images with masks"),
        ({"encoding": "jpeg"}, "cannot read a copy"),
        ({"target": "boxes"}, "they are the target"),
        ({"sampling": "balanced"}, "not for annotations"),
        ({"masks": None, "unlabelled": True, "recipe": "ssd"}, "is for masks or objects"),
    ],
)
def test_what_would_part_a_mask_from_its_image_is_refused(camvid, options, message):
    with pytest.raises(BenchlibError, match=message):
        benchlib.load(**camvid | options)


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_masks_in_columns_shards_and_copies(coco_masks, tmp_path):
    table, root = coco_masks["source"], coco_masks["root"]
    expected = samples_of(**coco_masks)
    assert np.array_equal(expected[3][1], np.array(Image.open(root / table["mask"][3])))
    cells = {name: [{"bytes": (root / file).read_bytes()} for file in table[name]] for name in table}
    dataset = datasets.Dataset.from_dict(
        cells, datasets.Features(image=datasets.Image(), mask=datasets.Image())
    )
    dataset.to_parquet(tmp_path / "theirs.parquet")
    members = {
        f"{n}.{ending}": cells[name][n]["bytes"]
        for n in range(len(table))
        for name, ending in (("image", "jpg"), ("mask", "seg.png"))
    }
    for source, masks in (
        (dataset, "mask"),
        (tmp_path / "theirs.parquet", "mask"),
        (write_tar(tmp_path / "theirs.tar", members), "seg.png"),
        (benchlib.convert(dest=tmp_path / "ours.tar", **coco_masks), None),
        (benchlib.convert(dest=tmp_path / "ours.parquet", **coco_masks), None),
    ):
        assert_equal(samples_of(source, masks=masks), expected)


CAPTIONS = [f'photo {n}: =1+1, "naïve" 猫' for n in range(6)]


def captions_by_sample(source, **options):
    given = {"target": "text", "recipe": SMALL, "batch_size": 4, "workers": 1} | options
    with benchlib.load(source, **given) as loader:
        pairs = [pair for images, texts in loader for pair in zip(samples_in(images), texts, strict=True)]
    return [text for _, text in sorted(pairs)]


@pytest.fixture
def captioned(tmp_path):
    for number, caption in enumerate(CAPTIONS):
        save(tmp_path / "photos" / f"{number}.jpg", coded_picture(number), quality=98)
        (tmp_path / "photos" / f"{number}.txt").write_text(f"\ufeff{caption}\r\n")
    return tmp_path / "photos"


@pytest.mark.filterwarnings("error:Taking the images")
def test_captions_beside_images_in_tables_and_in_shards(captioned, tmp_path):
    table = pd.DataFrame(
        {"filepath": sorted(map(str, captioned.glob("*.jpg"))), "title": CAPTIONS, "score": 1}
    )
    table.to_csv(tmp_path / "clip.tsv", sep="\t", index=False)
    members = {path.name: path.read_bytes() for path in sorted(captioned.iterdir())}
    copies = [
        benchlib.convert(captioned, tmp_path / f"a.{suffix}", target="text") for suffix in ("tar", "parquet")
    ]
    for source in (
        captioned,
        table,
        tmp_path / "clip.tsv",
        write_tar(tmp_path / "theirs.tar", members),
        *copies,
    ):
        assert captions_by_sample(source) == CAPTIONS
    assert captions_by_sample(copies[1], target=None) == CAPTIONS
    (captioned / "3.txt").unlink()
    with pytest.raises(BenchlibError, match=r"3\.jpg has no caption"):
        captions_by_sample(captioned)


@pytest.mark.parametrize("backend", CPU_BACKENDS + PEERS)
def test_every_backend_delivers_captions(captioned, backend):
    require_backend(backend)
    assert captions_by_sample(captioned, backend=backend) == CAPTIONS


def test_a_copy_with_captions_has_no_classes_and_is_verified(coco):
    path = coco.with_name("captions_train2017.json")
    with benchlib.load(path, encoding="jpeg") as loader:
        assert loader.classes == []
    assert benchlib.verify(path, backend="native", encoding="jpeg").problems == ()


def test_training_draws_a_caption_and_evaluation_takes_the_first(coco):
    path = coco.with_name("captions_train2017.json")
    own = defaultdict(list)
    for one in json.loads(path.read_text())["annotations"]:
        own[one["image_id"]].append(one["caption"].strip())
    with benchlib.load(path, split="all", with_index=True) as loader:
        ((images, texts, indices),) = loader
        ids = [int(loader.names[index][-16:-4]) for index in indices]
    assert (images.shape[1:], texts) == ((3, 224, 224), [own[n][0] for n in ids])
    with benchlib.load(path, shuffle=False, image_size=16) as loader:
        epochs = [next(iter(loader))[1] for _ in range(40)]
    assert [set(texts) for texts in zip(*epochs, strict=True)][:5] == [set(own[n]) for n in ids[:5]]


def test_rows_of_one_image_are_one_sample_and_a_tokenizer_gets_each_caption(captioned):
    table = pd.DataFrame({"image": ["0.jpg", "1.jpg", "0.jpg"], "caption": ["a", "bb", "ccc"]})

    def tokenize(text):
        return {"ids": torch.full((5,), len(text))}

    with benchlib.load(
        table, root=captioned, target="text", target_transform=tokenize, shuffle=False
    ) as loader:
        lengths = torch.stack([next(iter(loader))[1]["ids"][:, 0] for _ in range(20)])
    assert [set(column.tolist()) for column in lengths.T] == [{1, 3}, {2}]


@pytest.mark.parametrize("suffix", ["tar", "parquet"])
def test_pinned_copies(suffix):
    folder = ROOT / "tests" / "stored" / "v3"
    assert np.array_equal(targets_of(folder / f"masks.{suffix}")[1], mask(2))
    assert targets_of(folder / f"objects.{suffix}")[0]["boxes"].tolist() == [[1, 2, 31, 22]]
    assert captions_by_sample(folder / f"captions.{suffix}", split="all") == ["a cat", "a dog"]
