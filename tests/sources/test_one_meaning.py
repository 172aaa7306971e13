"""A dataset has the same samples, splits and labels in every format."""

import random
import unicodedata

import pytest

from benchlib.data.class_names import plain_spelling
from tests.sources.layouts import LAYOUTS, Sample, by_split, read

SPELLINGS = {
    "train": ["train", "Training", "TRAIN"],
    "val": ["val", "valid", "Validation", "dev", "eval"],
    "test": ["test", "testing"],
}
NAMES = ["Zebra", "ant", "sea lion", "caf\u00e9", "th\u00e9 vert", "festival", "test_tube", "v2.0", "\u8702"]


def as_typed(name, rng):
    return rng.choice([name, unicodedata.normalize("NFD", name), name.replace(" ", "\u00a0")])


def drawn(seed):
    """The samples, and the split of each spelling. Splits lack some classes, and share at least two."""
    rng = random.Random(seed)
    classes = rng.sample(NAMES, rng.randint(3, 6))
    splits = {rng.choice(SPELLINGS[split]): split for split in ["train", "val", "test"][: rng.randint(2, 3)]}
    samples = []
    for spelling, split in splits.items():
        for label in [*classes[:2], *rng.sample(classes[2:], rng.randint(0, len(classes) - 2))]:
            label = label if split == "train" else as_typed(label, rng)
            for _ in range(rng.randint(1, 3)):
                below = rng.choice(["", "", "day/", "night/1/"])
                name = rng.choice(["{}.png", "img.{}.png", "a b_{}.rf.3f.PNG", "__{}.png"])
                samples.append(Sample(len(samples) + 1, spelling, label, below, name))
    return samples, splits


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seed", range(8))
def test_every_format_gives_the_same_samples_splits_and_labels(seed, tmp_path):
    samples, splits = drawn(seed)
    names = {plain_spelling(sample.label) for sample in samples}
    outcomes = {}
    for number, (layout, write) in enumerate(LAYOUTS.items()):
        source = write(tmp_path / str(number) / "pets", samples)
        for spelling, some in by_split(samples).items():
            asked = (source[spelling], None) if isinstance(source, dict) else (source, splits[spelling])
            labels, classes = read(*asked)
            classes = [*map(plain_spelling, classes)]
            assert (set(classes), len(classes)) == (names, len(names)), layout
            assert {n: classes[label] for n, label in labels.items()} == {
                sample.number: plain_spelling(sample.label) for sample in some
            }, layout
            outcomes[layout, spelling] = classes
        if not isinstance(source, dict):
            assert sorted(read(source, "all")[0]) == [sample.number for sample in samples], layout
    assert len(set(map(tuple, outcomes.values()))) == 1, outcomes
