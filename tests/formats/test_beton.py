import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import benchlib
from benchlib import BenchlibError
from benchlib.data.formats.source import open_source


@pytest.fixture(scope="module")
def beton(tree, tmp_path_factory):
    return benchlib.convert(tree, tmp_path_factory.mktemp("beton") / "a.beton", size=4)


@settings(max_examples=150)
@given(st.data())
def test_any_truncation_is_an_error(beton, data):
    whole, cut = beton.read_bytes(), beton.with_name("cut.beton")
    cut.write_bytes(
        whole[: data.draw(st.integers(0, len(whole) - 1) | st.integers(len(whole) - 600, len(whole) - 1))]
    )
    with pytest.raises(BenchlibError, match=r"cut\.beton"):
        open_source(cut)


def test_a_changed_byte_is_an_error_or_leaves_every_image_inside_the_file(beton):
    whole, damaged = beton.read_bytes(), beton.with_name("damaged.beton")
    rng, opened = np.random.default_rng(0), 0
    structure = [*range(60), *range(2100, 2700), *range(len(whole) - 800, len(whole))]
    for place in rng.choice(structure, 300):
        content = bytearray(whole)
        content[place] ^= int(rng.integers(1, 256))
        damaged.write_bytes(content)
        try:
            images = open_source(damaged).images
        except BenchlibError:
            continue
        opened += 1
        raw = images[images["mode"] == 1]
        assert (raw["offset"] + raw["width"].astype(int) * raw["height"] * 3 <= len(content)).all()
    assert 20 < opened < 280  # padding and labels may change, and offsets may not


def test_a_newer_format_asks_for_an_upgrade(beton):
    newer = beton.with_name("newer.beton")
    newer.write_bytes(beton.read_bytes().replace(b'"format_version": 3', b'"format_version": 9'))
    with pytest.raises(BenchlibError, match="Upgrade benchlib"):
        open_source(newer)
