"""A state goes on with other ranks and another batch size, and each sample that was left comes once."""

import json
import os
import subprocess
import sys
from itertools import islice

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import benchlib
from benchlib import BenchlibError
from tests.support import ROOT, SMALL, require_backend, samples_in, write_coded_tree

COUNT = 22


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_coded_tree(tmp_path_factory.mktemp("photos") / "tree", count=COUNT)


def job(source, ranks, batch_size, state=None, **options):
    options = {"recipe": SMALL, "batch_size": batch_size, "workers": 0, "seed": 1} | options
    loaders = [benchlib.load(source, shard=(rank, ranks), **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def taken(loaders, batches=None):
    return [
        sample for loader in loaders for images, _ in islice(loader, batches) for sample in samples_in(images)
    ]


@pytest.mark.parametrize("backend", ["native", "pytorch", "hdf5", "ffcv", "dali", "huggingface", "spdl"])
def test_two_ranks_become_three_and_then_one(photos, backend):
    require_backend(backend)
    first = job(photos, 2, 3, backend=backend)
    seen = taken(first, 1)
    second = job(photos, 3, 2, first[1].state_dict(), backend=backend)
    seen += taken(second, 1)
    assert second[0].state_dict() == second[2].state_dict()
    third = job(photos, 1, 5, second[0].state_dict(), backend=backend)
    assert sorted(seen + taken(third)) == list(range(COUNT))
    assert sorted(taken(third)) == list(range(COUNT))  # the next epoch is whole
    assert third[0].state_dict()["epoch"] == 1


@pytest.mark.parametrize("options", [{}, {"split": "all"}, {"drop_last": True}, {"sampling": "balanced"}])
@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 1), (1, 30), (2, 4), (3, 6), (5, 2)])
@pytest.mark.parametrize("done", [0, 1, 3])
def test_the_rest_of_the_order_is_shared_out(photos, options, ranks, batch_size, done):
    options = {"with_index": True, **options}
    order = torch.cat([indices for *_, indices in job(photos, 1, 1, **options)[0]]).tolist()
    (before, _) = job(photos, 2, 4, **options)
    list(islice(before, done))
    after = job(photos, ranks, batch_size, before.state_dict(), **options)
    got = []
    for loader in after:
        loader.set_epoch(0)  # as training loops do
        got.append([index for *_, indices in loader for index in indices.tolist()])
    left = order[8 * done :]
    if "split" not in options:  # ranks that train get equally many
        left = (left * ranks)[: -(-len(left) // ranks) * ranks]
    wanted = [left[rank::ranks] for rank in range(ranks)]
    if "drop_last" in options:
        wanted = [own[: len(own) // batch_size * batch_size] for own in wanted]
    assert got == wanted


def test_samples_are_augmented_as_they_would_have_been(photos):
    def images(loader):
        return {
            int(index): image for batch in loader for image, index in zip(batch[0], batch[2], strict=True)
        }

    options = {"recipe": "imagenet", "image_size": 16, "with_index": True}
    (whole,), (stopped,) = job(photos, 1, 4, **options), job(photos, 1, 4, **options)
    next(iter(stopped))
    wanted, rest = images(whole), images(job(photos, 1, 7, stopped.state_dict(), **options)[0])
    assert [torch.equal(image, wanted[index]) for index, image in rest.items()] == [True] * (COUNT - 4)


@pytest.mark.parametrize(
    "options",
    [{"backend": "webdataset", "workers": 1}, {"backend": "litdata", "workers": 0}],
)
def test_an_order_that_a_library_decides_is_refused(photos, options):
    before, after = (benchlib.load(photos, batch_size=size, seed=1, **options) for size in (4, 5))
    next(iter(before))
    with pytest.raises(BenchlibError, match="This state is from a loader with"):
        after.load_state_dict(before.state_dict())


def test_the_pinned_state_of_version_2(photos):
    state = json.loads((ROOT / "tests" / "stored" / "v3" / "state.json").read_text())
    assert (state["format_version"], state["delivered"]) == (2, 12)
    assert taken(job(photos, 1, 5, state)) == taken(job(photos, 1, 5))[12:]


def test_the_pinned_state_of_version_3(photos):
    state = json.loads((ROOT / "tests" / "stored" / "v3" / "state-with-legs.json").read_text())
    assert (state["format_version"], state["order_version"], state["legs"]) == (3, 1, [[2, 3, 1]])
    assert taken(job(photos, 1, 5, state)) == taken(job(photos, 1, 5))[12:]


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    """301 images that hold their own number, in compressed chunks of 7."""
    with h5py.File(path := tmp_path_factory.mktemp("chunked") / "a.h5", "w") as file:
        pixels = np.zeros((301, 40, 40, 3), np.uint8)
        pixels[..., 0], pixels[..., 1] = (part[:, None, None] for part in np.divmod(np.arange(301), 100))
        file.create_dataset("imgs", data=pixels, chunks=(7, 40, 40, 3), compression="gzip")
        file["labels"] = np.arange(301) % 3
    return path


@pytest.mark.parametrize("backend", ["native", "hdf5"])
@pytest.mark.parametrize("split", ["train", "all"])
@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(0, 30)), min_size=2, max_size=3))
def test_chunks_are_shared_out_anew(chunked, backend, split, legs):
    options = {"backend": backend, "split": split, "recipe": "none", "dtype": "uint8", "order": "chunk-aware"}
    state, seen = None, []
    for number, (ranks, batch_size, batches) in enumerate(legs, 1):
        loaders = job(chunked, ranks, batch_size, state, buffer_mb=0.3, **options)
        most = None if number == len(legs) else min(batches, (301 - len(seen) - 1) // (ranks * batch_size))
        for images, _ in (batch for loader in loaders for batch in islice(loader, most)):
            seen += (100 * images[:, 0, 0, 0].int() + images[:, 1, 0, 0]).tolist()
        state = loaders[0].state_dict()
    assert set(seen) == set(range(301))
    assert len(seen) - 301 <= (sum(ranks - 1 for ranks, _, _ in legs) if split == "train" else 0)


def test_a_sampler_of_the_users_goes_on_in_other_batches(photos):
    options = {"recipe": SMALL, "workers": 0, "sampler": list(range(COUNT))[::-1]}
    before, after = (benchlib.load(photos, batch_size=size, **options) for size in (4, 5))
    next(iter(before))
    after.load_state_dict(before.state_dict())
    assert taken([after]) == options["sampler"][4:]


def test_under_torchrun_after_a_rank_is_killed(photos, tmp_path):
    for ranks, batch_size, fails in ((2, 2, True), (3, 4, False)):
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *options,
                "-m",
                "tests.loading.killed_rank",
                photos,
                tmp_path,
                str(batch_size),
            ],
            cwd=ROOT,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        assert bool(done.returncode) == fails, done.stderr
    assert len(list(tmp_path.glob("2-*.seen"))) == 2
    seen = [sample for file in tmp_path.glob("*.seen") for sample in json.loads(file.read_text())]
    assert sorted(seen) == list(range(COUNT))
