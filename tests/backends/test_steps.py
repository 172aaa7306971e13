"""Each step against torchvision's or timm's own: its pixels at fixed parameters, and its distribution."""

from collections import Counter
from functools import cache, lru_cache

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import chi2_contingency, ks_2samp
from timm.data import auto_augment, create_transform, random_erasing
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

import benchlib
from benchlib.base.randomness import seeded
from benchlib.transforms.timm_policies import OPERATIONS
from tests.support import real_data, require_backend

pytestmark = pytest.mark.xdist_group("steps")
NEAREST, BILINEAR, BICUBIC = (InterpolationMode(name) for name in ("nearest", "bilinear", "bicubic"))
MODES = {mode.value: mode for mode in (NEAREST, BILINEAR, BICUBIC)}
SHAPE = (48, 64)
LEVELS = {"native": 1, "pytorch": 1, "dali-cpu": 5}  # with equalising, for which DALI has another formula


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    file = tmp_path_factory.mktemp("photo") / "a" / "photo.png"
    file.parent.mkdir()
    original = Image.open(sorted(real_data("imagenet-300").glob("*/*"))[40]).convert("RGB")
    original.resize(SHAPE[::-1]).point(lambda level: 20 + level * 0.8).save(file)
    return file


@cache
def whole(*parts):
    """The resize changes nothing, and tells the shape to backends that must know it."""
    return v1.Compose([v1.Resize(SHAPE), *parts, v1.ToTensor()])


def ours(photo, backend, transform, count):
    """With the transform as a recipe, so that `pytorch` shows what the steps mean."""
    require_backend(backend)
    options = {"recipe": benchlib.Recipe.from_transform(transform), "sampler": [0] * count, "workers": 0}
    with benchlib.load(photo.parents[1], backend=backend, unlabelled=True, **options) as loader:
        return 255 * torch.cat([images for images, _ in loader])


@lru_cache(maxsize=4)
def theirs(photo, transform, count):
    picture = Image.open(photo).convert("RGB")
    with seeded(0):
        return 255 * torch.stack([transform(picture) for _ in range(count)])


def fixed_steps(t):
    return {
        **{f"resize-{name}": t.Resize(37, mode) for name, mode in MODES.items()},
        **{f"stretch-{name}": t.Resize((70, 31), mode) for name, mode in MODES.items()},
        **{
            f"box-{name}": t.RandomResizedCrop((20, 33), (1, 1), (4 / 3, 4 / 3), mode)
            for name, mode in MODES.items()
        },
        **{f"rotate-{name}": t.RandomRotation((17, 17), mode, fill=90) for name, mode in MODES.items()},
        **{
            f"affine-{name}": t.RandomAffine((-25, -25), None, (1.2, 1.2), (9, 9, -5, -5), mode, (9, 99, 199))
            for name, mode in MODES.items()
        },
        **{f"pad-{mode}": t.Pad((1, 2, 3, 4), 0, mode) for mode in ("edge", "reflect", "symmetric")},
        "pad": t.Pad((3, 5), (1, 2, 200)),
        "centre": t.CenterCrop((21, 34)),
        "centre-larger": t.CenterCrop((53, 67)),
        "crop": t.RandomCrop((54, 68), (1, 2, 3, 4), fill=7),
        "mirror": t.RandomHorizontalFlip(1),
        "upend": t.RandomVerticalFlip(1),
        **{
            f"{name}-{factor}": t.ColorJitter(**{name: (factor, factor)})
            for name in ("brightness", "contrast", "saturation")
            for factor in (0.3, 1.7)
        },
        **{f"hue{turn}": t.ColorJitter(hue=(turn, turn)) for turn in (-0.2, 0.07, 0.5)},
        "gray": t.Grayscale(3),
        "one-channel": t.Grayscale(),
        "random-gray": t.RandomGrayscale(1),
        "invert": t.RandomInvert(1),
        "equalize": t.RandomEqualize(1),
        "autocontrast": t.RandomAutocontrast(1),
        "solarize": t.RandomSolarize(128, 1),
        "posterize": t.RandomPosterize(3, 1),
        "sharpen": t.RandomAdjustSharpness(1.8, 1),
        "smooth": t.RandomAdjustSharpness(0.1, 1),
        "blur": t.GaussianBlur(23, 2.0),
        "blur-narrow": t.GaussianBlur((3, 9), 1.5),
        "apply": t.RandomApply([t.RandomInvert(1), t.RandomVerticalFlip(1)], 1),
        "never": t.RandomApply([t.RandomInvert(1)], 0),
    }


FIXED = {f"{v}-{name}": s for v, t in (("v1", v1), ("v2", v2)) for name, s in fixed_steps(t).items()}
IN_DALI = [
    f"v1-{name}"
    for name in fixed_steps(v1)
    if not name.startswith(("resize", "stretch", "box", "affine", "pad", "centre", "hue", "rotate-bicubic"))
]


def check_pixels(photo, backend, transform, levels=1):
    got, wanted = ours(photo, backend, transform, 1), theirs(photo, transform, 1)
    assert got.shape == wanted.shape
    assert (got - wanted).abs().mean() < levels


@pytest.mark.parametrize("backend", ["native", "pytorch"])
@pytest.mark.parametrize("name", FIXED)
def test_a_step_at_fixed_parameters_is_within_a_level(photo, backend, name):
    check_pixels(photo, backend, whole(FIXED[name]))
    if name != "v1-one-channel":
        check_pixels(photo, backend, v1.Compose([FIXED[name], v1.ToTensor()]))


@pytest.mark.parametrize("name", IN_DALI)
def test_dalis_steps_are_close(photo, name):
    check_pixels(photo, "dali-cpu", whole(FIXED[name]), LEVELS["dali-cpu"] if "equalize" in name else 1)


def nearest(images, candidates):
    distances = torch.cdist(images.flatten(1), candidates.flatten(1), p=1) / images[0].numel()
    return distances.min(1)


def distinct(images):
    """Each image that occurs, and how often."""
    found = {image.numpy().tobytes(): image for image in images}
    return torch.stack([*found.values()]), torch.tensor(
        [*Counter(i.numpy().tobytes() for i in images).values()]
    )


@lru_cache(maxsize=4)
def their_outcomes(photo, transform, count):
    return distinct(theirs(photo, transform, count))


def check_outcomes(photo, backend, transform, count):
    """For a transform that has few outcomes: each of ours is one of theirs, and about as often."""
    outcomes, _ = wanted = their_outcomes(photo, transform, 4 * count)
    kinds = outcomes[:1]
    for image in outcomes:
        if nearest(image[None], kinds).values > 2 * LEVELS[backend]:
            kinds = torch.cat([kinds, image[None]])
    got = distinct(ours(photo, backend, transform, count))
    assert nearest(got[0], outcomes).values.max() < LEVELS[backend]
    counts = [nearest(images, kinds).indices.bincount(times, len(kinds)) for images, times in (got, wanted)]
    assert chi2_contingency(torch.stack(counts)).pvalue > 1e-4


def timm_operation(name, magnitude):
    settings = {"interpolation": Image.Resampling.BICUBIC, "img_mean": (124, 116, 104), "translate_const": 20}
    return auto_augment.AugmentOp(name, 0.7, magnitude, settings)


@pytest.mark.parametrize("backend", ["native", "pytorch"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_of_timms_operations(photo, backend, name):
    check_outcomes(photo, backend, whole(auto_augment.RandAugment([timm_operation(name, 7)], 1)), 40)


def with_policies(transform, *numbers):
    transform.policies = [transform.policies[number] for number in numbers]
    return transform


FEW_OUTCOMES = {
    "rand-augment": v1.RandAugment(1, 14),
    "rand-augment-v2": v2.RandAugment(1, 20, interpolation=BILINEAR, fill=128),
    "trivial": v1.TrivialAugmentWide(2, BILINEAR),
    "trivial-v2": v2.TrivialAugmentWide(2),
    "auto-augment": with_policies(v1.AutoAugment(), 0, 1, 3),
    "choice": v1.RandomChoice([v1.RandomInvert(1), v1.Grayscale(3), v1.RandomVerticalFlip(0.3)], [1, 2, 5]),
    "flips": v2.Compose([v2.RandomHorizontalFlip(0.2), v2.RandomVerticalFlip(0.7)]),
    "padded-crop": v1.RandomCrop(SHAPE, 1),
    "jitter-order": v1.ColorJitter((1.9, 1.9), (0.2, 0.2)),
}


@pytest.mark.parametrize("backend", ["native", "pytorch", "dali-cpu"])
@pytest.mark.parametrize("name", FEW_OUTCOMES)
def test_choices_have_their_outcomes_and_chances(photo, backend, name):
    check_outcomes(photo, backend, whole(FEW_OUTCOMES[name]), 300)


def after_floats(step):
    return v1.Compose([whole(), step])


def from_timm(**options):
    return create_transform(32, True, mean=(0, 0, 0), std=(1, 1, 1), **options)


CONTINUOUS = {
    "box": whole(v1.RandomVerticalFlip(0), v1.RandomResizedCrop((20, 30), (0.2, 0.9), (0.5, 3))),
    "small-crop": whole(v2.RandomCrop((50, 20), pad_if_needed=True)),
    "rotation": whole(v1.RandomRotation((-10, 50))),
    "affine": whole(v1.RandomAffine((0, 20), (0.1, 0.3), (0.7, 1.1), (0, 20, -10, 0), BILINEAR)),
    "jitter": whole(v2.ColorJitter(0.4, 0.6, 0.8)),
    "hue": whole(v1.ColorJitter(hue=(-0.1, 0.3))),
    "blur": whole(v1.GaussianBlur(9, (0.5, 2))),
    "rand-augment": whole(v2.RandAugment()),
    "trivial": whole(v1.TrivialAugmentWide()),
    "auto-augment": whole(v2.AutoAugment(v2.AutoAugmentPolicy.SVHN)),
    "erasing": after_floats(v1.RandomErasing(0.7, value=(1, 0, 0.5))),
    "erasing-noise": after_floats(v2.RandomErasing(0.7, value="random")),
    "timm-erasing": after_floats(random_erasing.RandomErasing(0.8, mode="rand", max_count=2, device="cpu")),
    "timm-default": from_timm(),
    "timm-deit": from_timm(auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, re_mode="pixel"),
    "timm-auto": from_timm(auto_augment="original", interpolation="random"),
}
CONTINUOUS_IN_DALI = ["rotation", "affine", "jitter", "blur", "rand-augment", "trivial", "erasing"]


def features(images):
    """Each channel's mean, the slopes across and down, the spread, and the sharpness."""
    down, across = (torch.linspace(-1, 1, side) for side in images.shape[2:])

    def of(some):  # a few at a time stay in the processor's cache
        wholes = (some * across, some * down[:, None], (some - 110).abs(), some.diff().abs())
        return torch.column_stack([some.mean((2, 3)), *(whole.mean((1, 2, 3)) for whole in wholes)])

    return torch.cat([of(some) for some in images.split(25)]).numpy()


@cache
def their_features(photo, transform):
    return features(theirs(photo, transform, 800))


def largest_difference(got, wanted):
    """A little noise, so that a fraction of a level does not part outcomes that are common."""
    noise = np.random.default_rng(0).normal(0, 0.7, (2, *got.shape))
    return ks_2samp(got + noise[0], wanted + noise[1]).statistic.max()


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (backend, name)
        for name in CONTINUOUS
        for backend in ("native", "pytorch", "dali-cpu")
        if backend != "dali-cpu" or name in CONTINUOUS_IN_DALI
    ],
)
def test_random_parameters_have_their_distribution(photo, backend, name):
    transform = CONTINUOUS[name]
    assert (
        largest_difference(features(ours(photo, backend, transform, 800)), their_features(photo, transform))
        < 0.11
    )


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("rotation", whole(v1.RandomRotation((-50, 10)))),
        ("jitter", whole(v2.ColorJitter(0.2, 0.6, 0.8))),
        ("rand-augment", whole(v2.RandAugment(1))),
    ],
)
def test_that_check_tells_near_misses_apart(photo, name, other):
    assert (
        largest_difference(
            features(ours(photo, "native", CONTINUOUS[name], 800)), their_features(photo, other)
        )
        > 0.11
    )
