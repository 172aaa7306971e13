"""WebDataset, LitData, Hugging Face datasets, SPDL and stock FFCV, beyond the loader contract."""

import os
import subprocess
import sys
import tarfile
from functools import partial
from itertools import islice

import pytest
import torch
from torchvision import transforms

import benchlib
from benchlib.bench.cases import expand
from benchlib.results.summary import conclusion
from tests.loading.test_distributed import epochs_of
from tests.support import COUNT, PEERS, ROOT, SMALL, all_images, epoch_of, on_ranks, require_backend


@pytest.fixture(params=PEERS)
def peer(request):
    require_backend(request.param)
    return request.param


def test_it_passes_verification_with_the_original_pixels(varied_tree, peer):
    verdict = benchlib.verify(varied_tree, backend=peer, image_size=32, batch_size=16, workers=2, samples=70)
    assert (verdict.problems, verdict.training_checked, verdict.loses) == ((), True, ())
    assert verdict.shuffle_quality > 0.8


def test_it_runs_any_recipe_and_own_code_as_pytorch_does(tree, peer):
    mine = transforms.Compose([transforms.RandomResizedCrop(16), lambda picture: picture.rotate(90)])
    for options in ({"transform": mine}, {"recipe": "dino", "image_size": 32}):
        batches = []
        for backend in (peer, "pytorch"):
            with benchlib.load(tree, backend=backend, shuffle=False, workers=1, seed=0, **options) as loader:
                ((images, _),) = loader
                batches.append(images[-1] if isinstance(images, list) else images)
        assert torch.equal(*batches)


def test_it_resumes_in_mid_epoch(tree, peer):
    with benchlib.load(tree, backend=peer, recipe=SMALL, batch_size=4, workers=2) as loader:
        loader.set_epoch(3)
        batches = iter(loader)
        list(islice(batches, 3))
        state, rest = loader.state_dict(), all_images(batches)
        loader.load_state_dict(state)
        assert torch.equal(all_images(loader), rest)


def test_two_ranks_share_the_samples(tree, tmp_path):
    cases = [{"backend": name, "split": split} for name in PEERS for split in ("train", "all")]
    ranks = on_ranks(2, partial(epochs_of, tree, cases), tmp_path)
    for case, first, second in zip(cases, *ranks, strict=True):
        samples = sorted(first["samples"] + second["samples"])
        if case["split"] == "all":
            assert samples == list(range(COUNT)), case
        else:
            assert first["batches"] == second["batches"] == -(-len(first["samples"]) // 7), case
            assert len(set(samples)) == (14 if case["backend"] == "litdata" else COUNT), case


def test_none_uses_the_network_or_writes_outside_the_cache(tree, tmp_path):
    script = f"""
import sys
def watch(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and not isinstance(arguments[1], str)):
        print("network", arguments)
sys.addaudithook(watch)
import benchlib
for backend in {PEERS}:
    with benchlib.load(sys.argv[1], backend=backend, image_size=8, workers=1) as loader:
        print(len(list(loader)))
"""
    for name in ("home", "tmp"):
        (tmp_path / name / "data").mkdir(parents=True)
    places = {"HOME": "home", "TMPDIR": "tmp", "BENCHLIB_CACHE": "cache"}
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_", "LITDATA"))}
    environment |= {name: str(tmp_path / folder) for name, folder in places.items()}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, tree], cwd=ROOT, env=environment, text=True
    )
    assert printed.split() == ["1"] * 4
    left = [
        path
        for name in ("home", "tmp")
        for path in (tmp_path / name).rglob("*")
        if "torchinductor" not in path.name
    ]
    assert left == [tmp_path / "home" / "data", tmp_path / "tmp" / "data"]


def test_stock_ffcv_gives_a_whole_epoch_after_a_break(tree):
    require_backend("ffcv")
    options = {"backend": "ffcv", "variant": "stock", "encoding": "jpeg", "workers": 1, "batch_size": 8}
    with benchlib.load(tree, recipe=SMALL, quality=98, **options) as loader:
        next(iter(loader))
        assert sorted(epoch_of(loader)) == list(range(COUNT))
        assert "do not follow from the seed" in loader.caveats[0]


def test_stock_ffcv_leaves_the_users_numba_code_alone(tree):
    require_backend("ffcv")
    import numba

    users_type = numba.uint8[::1]
    benchlib.load(tree, backend="ffcv", variant="stock", recipe=SMALL).close()
    assert users_type.mutable


def test_a_result_says_what_a_library_cannot_keep(tree, tmp_path):
    options = {"workers": 2, "batch_size": 4, "image_size": 16, "results_dir": tmp_path}
    table = benchlib.run(tree, backend="litdata", repeats=1, seconds=0.05, **options)
    assert any(
        table["caveats"].item() in sentence and "short batch" in sentence for sentence in conclusion(table)
    )


def test_the_default_lineup_is_short_and_a_variant_is_for_its_own_backend(tree):
    def names(backend, **options):
        cases = expand(tree, backend, options, baseline=False)
        assert all(case.plan for case in cases)
        return {f"{case.backend} {case.options.get('variant', '')}".strip() for case in cases}

    assert names("all") - names("usual") == {*PEERS, "ffcv stock"}
    assert names(["pytorch", "ffcv"], variant="fast") == {"pytorch fast", "ffcv"}
    with pytest.raises(benchlib.BenchlibError, match="variant='stock' is not valid"):
        names("pytorch", variant="stock")


@pytest.mark.parametrize("backend", ["webdataset", "litdata"])
def test_several_workers_keep_the_order_without_a_shuffle(tree, backend):
    require_backend(backend)
    with benchlib.load(tree, backend=backend, recipe=SMALL, batch_size=4, workers=2, shuffle=False) as loader:
        assert epoch_of(loader) == epoch_of(loader) == list(range(COUNT))


def test_webdataset_delivers_names_that_are_not_utf_8(tree, tmp_path):
    require_backend("webdataset")
    with tarfile.open(tmp_path / "a.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        for file in sorted(tree.glob("*/*"), key=lambda file: file.name):
            archive.add(file, f"{file.parent.name}/{file.stem}\udce9.jpg")
    with benchlib.load(tmp_path / "a.tar", backend="webdataset", recipe=SMALL, workers=0) as loader:
        assert sorted(epoch_of(loader)) == list(range(COUNT))
        loader.samples.keys = loader.samples.keys.copy()
        loader.samples.keys[3] = b"renamed"
        with pytest.raises(benchlib.BenchlibError, match="delivered 22 of 23"):
            epoch_of(loader)


def test_a_litdata_folder_whose_index_asks_for_pickles_is_refused(tree, tmp_path):
    require_backend("litdata")
    index = benchlib.convert(tree, tmp_path / "a.litdata", workers=0) / "chunks" / "index.json"
    index.write_text(index.read_text().replace('"bytes"', '"pickle"'))
    with pytest.raises(benchlib.BenchlibError, match="no whole folder"):
        benchlib.load(tmp_path / "a.litdata")
