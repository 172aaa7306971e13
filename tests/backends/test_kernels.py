"""The kernels against Pillow and torchvision, on arbitrary shapes. The draws are the kernels' own."""

import io
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional

from benchlib import Recipe
from benchlib.data.decoding import turbojpeg
from benchlib.data.decoding.decode import from_array, to_array
from benchlib.loading.settings import DTYPES
from benchlib.native.kernels import draws, layout
from benchlib.native.kernels.shift_rotate import shift_and_angle
from benchlib.transforms.as_torchvision import in_torchvision
from tests.backends.kernel_calls import job_for, made
from tests.support import ROOT, real_data, require

pytestmark = pytest.mark.xdist_group("kernels")


@numba.njit
def drawn(jobs, sample, height, width):
    job = jobs[0]
    mirrored = draws.uniform(job, sample, draws.FLIP) < job.flip
    scale, ratio = (job.scale_low, job.scale_high), (job.ratio_low, job.ratio_high)
    return (
        draws.random_box(job, sample, 0, height, width, scale, ratio),
        mirrored,
        shift_and_angle(job, sample),
    )


def torchvisions(picture, recipe, augment, sample=0):
    """For the same draws."""
    if not augment:
        return functional.pil_to_tensor(in_torchvision(recipe, training=False)(picture))
    box, mirrored, (right, down, angle) = drawn(job_for(recipe, True), sample, picture.height, picture.width)
    picture = picture.convert("RGB")
    if recipe.scale:
        picture = functional.resized_crop(picture, *box, [recipe.size] * 2)
    else:
        picture = in_torchvision(recipe, training=False)(picture)
    picture = functional.crop(picture, down, right, recipe.size, recipe.size)
    return functional.pil_to_tensor(
        functional.rotate(functional.hflip(picture) if mirrored else picture, angle)
    )


def distance(got, wanted):
    return (got.float() - wanted.float()).abs()


def noise(height, width, channels=3):
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, channels), np.uint8)


sides = st.integers(1, 40) | st.integers(1, 300)


@settings(max_examples=400)
@given(
    sides,
    sides,
    st.integers(1, 50),
    st.booleans(),
    st.integers(0, 2**40),
    st.sampled_from(["rgb", "planar", "gray"]),
)
def test_any_crop_of_noise_is_within_a_level_of_pillows(height, width, size, augment, sample, coding):
    pixels, recipe = noise(height, width, 1 if coding == "gray" else 3), Recipe(size=size)
    got = made(pixels, recipe, augment, sample, coding=coding)
    assert distance(got, torchvisions(from_array(pixels), recipe, augment, sample)).max() <= 1


@settings(max_examples=150)
@given(
    sides,
    sides,
    st.sampled_from([5, 16, 23, 32, 48]),
    st.sampled_from(["float32", "float16", "bfloat16"]),
    st.data(),
)
def test_every_dtype_and_layout_shows_the_same_levels(height, width, size, dtype, data):
    planar, streams, gray, padded = (data.draw(st.booleans()) for _ in range(4))
    std = data.draw(st.sampled_from([0.2, 1e-6, 1e5]))  # the last two overflow and underflow float16
    colours = {"mean": (0.4,), "std": (std,)} if gray else {"std": (0.3, std, 0.25)}
    recipe, pixels = Recipe(size=size, pad=2 * padded, **colours), noise(height, width)
    mean, std = (
        torch.tensor(values, dtype=torch.float64).view(-1, 1, 1) for values in (recipe.mean, recipe.std)
    )
    floats = made(pixels, recipe, True, dtype="float32", planar=not planar)
    assert distance((floats * std + mean) * 255, made(pixels, recipe, True)).max() < 1e-3
    assert torch.equal(
        made(pixels, recipe, True, dtype=dtype, planar=planar, streams=streams), floats.to(DTYPES[dtype])
    )


@settings(max_examples=150)
@given(st.integers(8, 70), st.integers(0, 9), st.sampled_from([0, 15, 180]), st.integers(0, 10**6))
def test_shift_flip_and_rotation_are_torchvisions(size, pad, rotate, sample):
    pixels, recipe = noise(size, size), Recipe(size=size, scale=None, crop_fraction=1, pad=pad, rotate=rotate)
    differs = distance(
        made(pixels, recipe, True, sample), torchvisions(from_array(pixels), recipe, True, sample)
    )
    assert (differs.amax(0) > 0).sum() <= (2 + size**2 // 100 if rotate else 0)  # a centre on a pixel's edge


@pytest.mark.parametrize("shape", [(375, 500), (40, 600), (600, 40)])
def test_boxes_have_torchvisions_distribution(shape):
    job, recipe = job_for(Recipe(), True), Recipe()
    ours = np.array([drawn(job, sample, *shape)[0] for sample in range(2000)])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        picture = Image.new("L", shape[::-1])
        theirs = [transforms.RandomResizedCrop.get_params(picture, recipe.scale, recipe.ratio) for _ in ours]
    assert max(ks_2samp(a, b).statistic for a, b in zip(ours.T, np.array(theirs).T, strict=True)) < 0.06


def encoded(picture, **options):
    require(turbojpeg.library(), "libjpeg-turbo 3 is not installed")
    picture.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize("size", [224, 16])  # which has photos scaled down as they are decoded
def test_real_photos_meet_the_pixel_bounds(augment, size):
    errors, recipe = [], Recipe(size=size)
    for sample, file in enumerate(sorted(real_data("imagenet-300").glob("*/*"))[::3]):
        if torch.is_tensor(got := made(file.read_bytes(), recipe, augment, sample)):
            errors.append(distance(got, torchvisions(Image.open(file), recipe, augment, sample)).mean())
    assert len(errors) >= 97
    assert np.mean(errors) < (0.3 if size == 224 else 1)
    assert max(errors) < (0.5 if size == 224 else 3)


@settings(max_examples=150)
@given(sides, sides, st.integers(0, 2), st.booleans(), st.integers(0, 10**6))
def test_decoding_only_the_crop_changes_no_pixel(height, width, subsampling, progressive, sample):
    data, recipe = (
        encoded(from_array(noise(height, width)), subsampling=subsampling, progressive=progressive),
        Recipe(size=56),
    )
    whole = made(to_array(Image.open(io.BytesIO(data))), recipe, True, sample)
    assert torch.equal(made(data, recipe, True, sample), whole)


@settings(max_examples=500)
@given(st.data())
def test_a_damaged_jpeg_never_crashes_and_a_cut_one_is_never_delivered(data):
    exif = Image.Exif()
    exif[274] = 1
    content = bytearray(encoded(from_array(noise(24, 40)), exif=exif))
    assert (
        made(bytes(content[: data.draw(st.integers(1, len(content) - 1))]), Recipe(size=8), True)
        == layout.UNUSUAL
    )
    assert torch.is_tensor(made(bytes(content), Recipe(size=8), True))
    for _ in range(3):
        content[data.draw(st.integers(0, 700))] = data.draw(st.integers(0, 255))
    got = made(bytes(content), Recipe(size=8), True)
    assert torch.is_tensor(got) or got == layout.UNUSUAL


@pytest.mark.slow
def test_the_kernels_for_processors_without_avx2_and_an_interpreter_that_prints_at_its_start(tmp_path):
    """One test for both, since compiling takes a minute."""
    (tmp_path / "sitecustomize.py").write_text("print('Welcome to the cluster')")
    tests = [
        f"{__file__}::test_every_dtype_and_layout_shows_the_same_levels",
        f"{__file__}::test_any_crop_of_noise_is_within_a_level_of_pillows",
        f"{__file__}::test_decoding_only_the_crop_changes_no_pixel",
    ]
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
