import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import benchlib
from benchlib import BenchlibError
from benchlib.formats.beton import Beton
from benchlib.sources.options import SourceOptions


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
        Beton(cut, SourceOptions())


@settings(max_examples=300)
@given(st.data(), st.integers(1, 255))
def test_a_changed_byte_is_an_error_or_leaves_every_image_inside_the_file(beton, data, change):
    content, damaged = bytearray(beton.read_bytes()), beton.with_name("damaged.beton")
    structure = (
        st.integers(0, 60) | st.integers(2100, 2700) | st.integers(len(content) - 800, len(content) - 1)
    )
    content[data.draw(structure)] ^= change
    damaged.write_bytes(content)
    try:
        images = Beton(damaged, SourceOptions()).images
    except BenchlibError:
        return
    raw = images[images["mode"] == 1]
    assert (raw["offset"] + raw["width"].astype(int) * raw["height"] * 3 <= len(content)).all()


def test_a_newer_format_asks_for_an_upgrade(beton):
    newer = beton.with_name("newer.beton")
    newer.write_bytes(beton.read_bytes().replace(b'"format_version": 1', b'"format_version": 9'))
    with pytest.raises(BenchlibError, match="Upgrade benchlib"):
        Beton(newer, SourceOptions())
