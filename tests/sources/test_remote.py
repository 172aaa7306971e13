"""Sources in a real S3 server, behind a proxy that counts requests and injects faults, and on the web."""

import http.server
import json
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import fsspec
import h5py
import numpy as np
import psutil
import pytest
import torch

import benchlib
from benchlib.base.cache import cache_dir, size_of
from benchlib.data.remote import client, s3, transport
from benchlib.data.remote.bucket import Piece, merged
from benchlib.notebook.serving import as_class_folders, behind_urls
from benchmarks.s3 import BUCKET, HOST, Proxy, seaweedfs
from tests.support import (
    CLASSES,
    COUNT,
    SMALL,
    all_images,
    coded_picture,
    encoded,
    epoch_of,
    eventually,
    label_of,
    require,
    require_backend,
    samples_in,
)

pytestmark = pytest.mark.xdist_group("s3")

COPIES = {
    "one.tar": {},
    "one.parquet": {},
    "one.litdata": {},
    "jpeg.beton": {"encoding": "jpeg", "size": None},
    "raw.beton": {"size": 32},
    "jpeg.h5": {"encoding": "jpeg", "size": None},
    "raw.h5": {"size": 32},
    "whole.h5": {"size": 32, "chunk": None},
    "gzip.h5": {"size": 32, "chunk": 8, "compression": "gzip"},
    "blosc.h5": {"size": 32, "chunk": 8, "compression": "blosc2"},
    "shards/train.tar": {"shards": 3},
}
OPTIONS = {"recipe": SMALL, "batch_size": 5, "workers": 2, "seed": 0}


@pytest.fixture(scope="module")
def local(tree, tmp_path_factory):
    home = tmp_path_factory.mktemp("local")
    shutil.copytree(tree, home / "files")
    for name, options in COPIES.items():
        benchlib.convert(tree, home / name, workers=0, **options)
    files = sorted((home / "files").glob("*/*"), key=lambda file: file.name)
    rows = [f"{file.parent.name}/{file.stem},{file.parent.name}" for file in files]
    (home / "table.csv").write_text("\n".join(["image,kind", *rows]))
    with h5py.File(home / "raw.h5") as file:
        np.save(home / "pixels.npy", file["imgs"][:])
        np.save(home / "labels.npy", file["labels"][:])
    return home


@pytest.fixture(scope="module")
def server(local):
    require(shutil.which("weed"), "SeaweedFS is not installed")
    with seaweedfs() as started:
        started.upload(local, "set")
        yield started


class Bucket:
    """Loads through a proxy. `gets` has the head of every request for an object's bytes."""

    def __init__(self, server, proxy):
        self.options, self.gets, self.fault_for = server.options(proxy.port), [], lambda head: None
        proxy.fault_for = self._seen

    def _seen(self, head):
        if "\r\nrange:" not in head.lower():
            return None
        self.gets.append(head)
        return self.fault_for(head)

    def load(self, key, **options):
        return benchlib.load(f"s3://{BUCKET}/{key}", storage_options=self.options, **OPTIONS | options)


@pytest.fixture(scope="module")
def proxy(server):
    """One for all tests, since an S3 client for another address takes long to make."""
    with Proxy(server.port) as started:
        yield started


@pytest.fixture
def bucket(server, proxy):
    return Bucket(server, proxy)


@pytest.mark.parametrize("order", [None, "random"])
@pytest.mark.parametrize(
    "name", ["files", *list(COPIES)[:-1], "shards", "shards/train-*.tar", "shards/train-{000000..000002}.tar"]
)
def test_native_gives_the_batches_of_the_local_source(bucket, local, name, order):
    with bucket.load(f"set/{name}", backend="native", order=order) as loader:
        assert loader.classes == CLASSES
        first, second = (torch.cat([images for images, _ in loader]) for _ in range(2))
        assert sorted(epoch_of(loader)) == list(range(COUNT))
    assert samples_in(first) != samples_in(second)
    with benchlib.load(local / name, backend="native", **OPTIONS) as loader:
        expected = all_images(loader)
    assert torch.equal(first[np.argsort(samples_in(first))], expected[np.argsort(samples_in(expected))])


@pytest.mark.parametrize(
    ("backend", "name", "streams"),
    [
        ("pytorch", "files", True),
        ("pytorch", "shards", True),
        ("spdl", "files", True),
        ("webdataset", "shards", True),
        ("huggingface", "one.parquet", True),
        ("litdata", "one.litdata", True),
        ("hdf5", "raw.h5", True),
        ("hdf5", "gzip.h5", True),
        ("hdf5", "files", False),
        ("dali-cpu", "files", False),
    ],
)
def test_other_backends_read_in_place_or_from_a_local_copy(bucket, backend, name, streams):
    require_backend(backend)
    with bucket.load(f"set/{name}", backend=backend) as loader:
        assert loader.samples.is_remote == streams
        for _ in range(2):
            assert sorted(epoch_of(loader)) == list(range(COUNT))


def test_tables_arrays_and_own_code(bucket, local):
    everything = list(range(COUNT))
    assert epoch_of(bucket.load("set/table.csv", shuffle=False)) == everything
    options = {"root": f"s3://{BUCKET}/set/files", "storage_options": bucket.options, **OPTIONS}
    assert epoch_of(benchlib.load(local / "table.csv", shuffle=False, **options)) == everything
    assert epoch_of(bucket.load("set/pixels.npy", y="labels.npy", shuffle=False)) == everything
    for name in ("files", "one.tar"):
        own = {"transform": lambda picture: picture.resize((8, 8)), "shuffle": False}
        with bucket.load(f"set/{name}", backend="native", **own) as loader:
            assert epoch_of(loader) == everything


def test_resuming_pickling_and_sampling(bucket):
    with bucket.load("set/shards") as loader:
        batches = iter(loader)
        next(batches)
        state, copy = loader.state_dict(), pickle.loads(pickle.dumps(loader))
        rest = torch.cat([images for images, _ in batches])
    copy.load_state_dict(state)
    assert torch.equal(all_images(copy), rest)
    with bucket.load("set/files", sampling="balanced", with_index=True) as loader:
        for images, labels, indices in loader:
            assert (samples_in(images), labels.tolist()) == (
                indices.tolist(),
                [*map(label_of, indices.tolist())],
            )


def members_of(tar):
    with tarfile.open(tar) as archive:
        return [(member.name, archive.extractfile(member).read()) for member in archive][:-1]  # the index


def test_convert_inspect_and_verify(bucket, local, tmp_path):
    url, options = f"s3://{BUCKET}/set/files", {"storage_options": bucket.options}
    copy = benchlib.convert(url, tmp_path / "copy.tar", **options)
    assert members_of(copy) == members_of(local / "one.tar")
    assert benchlib.inspect(f"s3://{BUCKET}/set/gzip.h5", **options) == benchlib.inspect(local / "gzip.h5")
    assert benchlib.verify(url, image_size=16, batch_size=5, **options).problems == ()
    with pytest.raises(benchlib.BenchlibError, match="dest cannot be a URL"):
        benchlib.convert(local / "files", f"{url}.tar")


@pytest.mark.parametrize("name", ["one.tar", "jpeg.beton", "jpeg.h5", "raw.h5", "gzip.h5"])
def test_neighbours_come_in_one_request(bucket, name):
    with bucket.load(f"set/{name}", backend="native") as loader:
        bucket.gets.clear()
        epoch_of(loader)
        assert len(bucket.gets) == 1


@pytest.mark.parametrize("name", ["copy.tar", "copy.h5"])
def test_a_conversion_fetches_each_file_once(bucket, tmp_path, name):
    options = {"size": None, "encoding": "jpeg", "workers": 0, "storage_options": bucket.options}
    benchlib.convert(f"s3://{BUCKET}/set/files", tmp_path / name, **options)
    assert len({head.split()[1] for head in bucket.gets}) == len(bucket.gets) == COUNT


def test_only_near_pieces_of_one_object_are_merged():
    pieces = [Piece("a", 0, 10), Piece("a", 20, 30), Piece("a", 10**6, 10**6 + 1), Piece("b", 30, 40)]
    assert [whole for whole, _ in merged(pieces[::-1])] == [Piece("a", 0, 30), *pieces[2:]]
    large = [Piece("a", n << 20, n + 1 << 20) for n in range(20)]
    assert [len(held) for _, held in merged(large)] == [8, 8, 4]


def test_many_requests_are_in_flight(bucket):
    with bucket.load("set/files", backend="native") as loader:
        together = threading.Barrier(COUNT, timeout=60)
        bucket.fault_for = lambda head: (together.wait() and None) or None
        epoch_of(loader)
    assert not together.broken


def test_a_listing_of_over_a_thousand_keys_is_complete(server):
    picture = encoded(coded_picture(0, 8, 8))
    server.files.pipe({f"{BUCKET}/many/{int(n > 1010)}/{n}.jpg": picture for n in range(1030)}, batch_size=16)
    pages = []

    def fail_a_later_page_once(head):
        if "list-type" in head and "prefix=many" in head and "max-keys=1" not in head:
            pages.append("continuation-token" in head)
            return "throttle" if pages.count(True) == 1 and pages[-1] else None
        return None

    with Proxy(server.port, fault_for=fail_a_later_page_once) as proxy:
        loader = benchlib.load(f"s3://{BUCKET}/many", storage_options=server.options(proxy.port))
    assert Counter(loader.samples.labels.tolist()) == {0: 1011, 1: 19}
    assert pages[pages.index(True) :][:2] == [True, True]  # it does not start again


@pytest.mark.parametrize(("gb", "fetched_again"), [(1, 0), (10.5 * 4096e-9, COUNT - 10)])
def test_the_disk_cache_serves_later_epochs_within_its_limit(bucket, gb, fetched_again):
    url = f"s3://{BUCKET}/set/files"
    benchlib.clear_cache(url)
    with bucket.load("set/files", disk_cache_gb=gb) as loader:
        epoch_of(loader)
        bucket.gets.clear()
        assert sorted(epoch_of(loader)) == list(range(COUNT))
    assert len(bucket.gets) == fetched_again
    assert 0 < sum(map(size_of, cache_dir("remote").glob("*.pieces"))) <= 1e9 * gb
    assert benchlib.clear_cache(url) > 0
    assert not list(cache_dir("remote").glob("*.pieces"))


@pytest.mark.parametrize("fault", ["throttle", "drop", "short", "stall"])
def test_a_passing_fault_is_retried_and_a_lasting_one_names_the_object(bucket, fault, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_S", 0.001)
    if fault == "stall":
        monkeypatch.setattr(transport, "SILENCE_S", 0.5)
    with bucket.load("set/files", backend="native") as loader:
        faults = [fault] * 3
        bucket.fault_for = lambda head: faults.pop() if faults and "/07.jpg" in head else None
        assert (sorted(epoch_of(loader)), faults) == (list(range(COUNT)), [])
        bucket.gets.clear()
        bucket.fault_for = lambda head: fault if "/07.jpg" in head else None
        with pytest.raises(benchlib.BenchlibError, match=r"s3://data/set/files/Zebra/07\.jpg in 5 attempts"):
            epoch_of(loader)
    assert (
        sum("/07.jpg" in head for head in bucket.gets) <= 2 * client.ATTEMPTS
    )  # aiohttp repeats one on a stale connection


@pytest.mark.parametrize("change", ["changed", "cut short", "deleted"])
@pytest.mark.parametrize(
    ("backend", "name", "key"),
    [
        ("native", "files", "/Zebra/03.jpg"),
        ("native", "one.tar", ""),
        ("native", "one.parquet", ""),
        ("native", "raw.h5", ""),
        ("pytorch", "files", "/Zebra/03.jpg"),
    ],
)
def test_an_object_that_changes_under_a_loader_is_an_error(server, bucket, local, backend, name, key, change):
    url = server.upload(local / name, f"changing/{name}")
    with bucket.load(f"changing/{name}", backend=backend, workers=0) as loader:
        epoch_of(loader)
        if change == "deleted":
            server.files.rm(url + key)
        else:
            data = server.files.cat(url + key)
            server.files.pipe(url + key, data[::-1] if change == "changed" else data[:9])
        with pytest.raises(benchlib.BenchlibError, match=rf"{url}{key} was (changed|cut short|deleted)"):
            epoch_of(loader)


def test_a_file_that_refers_to_others_is_refused(server, bucket, local, tmp_path):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["imgs"], file["labels"] = h5py.ExternalLink(local / "raw.h5", "imgs"), np.arange(COUNT) % 2
    server.upload(tmp_path / "link.h5", "link.h5")
    with pytest.raises(benchlib.BenchlibError, match=r"imgs in s3://data/link\.h5 lies in other files"):
        bucket.load("link.h5")


def test_a_run_reports_the_first_epoch_apart_and_shows_no_credential(server, bucket, tmp_path, monkeypatch):
    options = {"storage_options": bucket.options, "results_dir": tmp_path, "image_size": 16, "workers": 1}
    url = f"s3://{BUCKET}/set/files"
    table = benchlib.run(
        url, backend=["native", "pytorch"], variant="fast", encoding=None, disk_cache_gb=[None, 1],
        repeats=1, seconds=0.01, **options,
    )  # fmt: skip
    assert table["reason"].tolist() == [""] * 4
    assert table["first_epoch_requests_per_image"].tolist() == [1] * 4
    assert table["requests_per_image"].tolist() == [1, 0, 1, 0]
    assert table["first_epoch_remote_bytes_per_image"].tolist() == pytest.approx(table["disk_bytes"] / COUNT)

    monkeypatch.setattr(sys.modules[benchlib.recommend.__module__], "_SECONDS", 0.01)
    monkeypatch.setattr(sys.modules[benchlib.recommend.__module__], "_FINAL_ROUNDS", 1)
    advice = benchlib.recommend(url, backend="native", encoding=None, budget_s=200, **options)
    assert sorted(advice.table["extra_disk_gb"] > 0) == [False, True]
    assert re.search(r"first epoch.* with a copy on local disk, and .* without", advice.why)
    assert "storage_options=my_storage_options" in advice.code
    with advice.load() as loader:
        assert sum(len(labels) for _, labels in loader) == COUNT
    written = [path for folder in (tmp_path, cache_dir("")) for path in folder.rglob("*")]
    texts = [
        repr(advice),
        table.to_csv(),
        *map(str, written),
        *(p.read_text() for p in written if p.suffix == ".json"),
    ]
    assert not [text for text in texts if server.secret in text or server.key in text]


def test_errors_name_the_cause_and_no_credential(server, bucket, tree):
    wrong = server.options() | {"secret": "not-" + server.secret}
    with pytest.raises(benchlib.BenchlibError, match="Check the credentials") as caught:
        benchlib.load(f"s3://{BUCKET}/set/files", storage_options=wrong)
    assert server.secret not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(benchlib.BenchlibError, match="Cannot open the source s3://data/absent: No such"):
        bucket.load("absent")
    with pytest.raises(benchlib.BenchlibError, match="Cannot open nothing://"):
        benchlib.load("nothing://bucket/photos")
    for idle in ({"storage_options": {"anon": True}}, {"disk_cache_gb": 1}):
        with pytest.raises(benchlib.BenchlibError, match="is for a URL"):
            benchlib.load(tree, **idle)


def test_a_page_that_lists_a_missing_file_is_an_error(local, tmp_path):
    shutil.copytree(local / "files", tmp_path / "files")
    (tmp_path / "files" / "ant" / "index.html").write_text(
        '<a href="./"><a href="08.jpg"><a href="gone.jpg">'
    )
    with web_server(tmp_path) as url, pytest.raises(benchlib.BenchlibError, match=r"ant/gone\.jpg is listed"):
        benchlib.load(f"{url}/files")


def test_a_signed_url_works_and_its_signature_is_never_shown(server):
    signed = server.files.url(f"{BUCKET}/set/one.tar")
    with benchlib.load(signed, **OPTIONS) as loader:
        assert sorted(epoch_of(loader)) == list(range(COUNT))
        assert loader.samples.name(0).endswith(f"/{BUCKET}/set/one.tar")
    with pytest.raises(benchlib.BenchlibError, match=r"other\.tar") as caught:
        benchlib.load(signed.replace("one.tar", "other.tar"))
    assert server.key not in "".join(traceback.format_exception(caught.value))


@contextmanager
def web_server(folder):
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer((HOST, 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        try:
            yield f"http://{HOST}:{web.server_port}"
        finally:
            web.shutdown()


def test_a_web_server_that_sends_only_whole_files(local):
    with web_server(local) as url:
        with benchlib.load(f"{url}/files/", shuffle=False, **OPTIONS) as loader:
            assert (loader.classes, epoch_of(loader)) == (CLASSES, list(range(COUNT)))
        with pytest.raises(benchlib.BenchlibError, match="cannot send a part of a file"):
            benchlib.load(f"{url}/raw.h5")


def test_another_of_fsspecs_systems(local):
    memory = fsspec.filesystem("memory")
    memory.put(str(local / "files"), "/set/files", recursive=True)
    with benchlib.load("memory://set/files", shuffle=False, **OPTIONS) as loader:
        assert epoch_of(loader) == list(range(COUNT))
        memory.pipe("/set/files/ant/08.jpg", memory.cat("/set/files/ant/09.jpg"))
        with pytest.raises(benchlib.BenchlibError, match=r"08\.jpg was changed"):
            epoch_of(loader)
    memory.rm("/set", recursive=True)


def test_obstore_serves_plain_options_and_s3fs_the_rest(server, bucket):
    for more, agent in (({}, "obstore|object_store"), ({"requester_pays": False}, "botocore")):
        with benchlib.load(
            f"s3://{BUCKET}/set/files", storage_options=bucket.options | more, **OPTIONS
        ) as loader:
            bucket.gets.clear()
            assert sorted(epoch_of(loader)) == list(range(COUNT))
        assert [bool(re.search(agent, head)) for head in bucket.gets] == [True] * COUNT


@pytest.mark.parametrize("in_bucket", [False, True])
def test_the_storage_notebooks_copies_load_and_leave_nothing_behind(server, local, in_bucket):
    stored = {"files": as_class_folders(local / "one.parquet", 100), "tar": local / "one.tar"}
    options = server.options() if in_bucket else None
    with behind_urls(stored, f"s3://{BUCKET}/scratch" * in_bucket, options, 1) as urls:
        for url in urls.values():
            assert epoch_of(benchlib.load(url, shuffle=False, storage_options=options, **OPTIONS)) == list(
                range(COUNT)
            )
    assert server.files.du(f"{BUCKET}/scratch") == 0


def test_a_file_url_is_a_local_path(tree):
    assert not benchlib.load(Path(tree).as_uri(), **OPTIONS).samples.is_remote


def test_loaders_of_one_bucket_share_their_connections(server):
    def ports():
        return {c.laddr.port for c in psutil.Process().net_connections() if c.raddr == (HOST, proxy.port)}

    with Proxy(server.port, latency_s=0.02) as proxy:
        for _ in range(12):
            with Bucket(server, proxy).load("set/files", backend="native") as loader:
                assert len(epoch_of(loader)) == COUNT
        assert 0 < len(ports()) <= 2 * COUNT


def test_s3s_retry_after_is_heeded_and_a_first_failure_does_not_end_obstore(server, monkeypatch):
    monkeypatch.setattr(s3, "_PAUSE_S", 0.5)
    with Proxy(server.port) as proxy:
        bucket, times, proxy.retry_after_s = Bucket(server, proxy), [], 1
        with bucket.load("set/files", backend="native") as loader:
            bucket.fault_for = lambda head: (
                "throttle" if times.append(time.monotonic()) or len(times) < 3 else None
            )
            for _ in range(2):
                loader.samples.encoded(0)
    assert times[2] - times[1] >= 1
    assert ["botocore" in head for head in bucket.gets] == [False, True, True, False]


def test_credentials_that_fail_to_renew_once(server, tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": server.key, "SecretAccessKey": server.secret}
    soon = (datetime.now(UTC) + timedelta(minutes=4)).isoformat()  # so that each request renews them
    (tmp_path / "keys").write_text(json.dumps(keys | {"Expiration": soon}))
    script = f"cd {tmp_path}; if [ -e fail ]; then rm fail; exit 1; fi; cat keys"
    (tmp_path / "config").write_text(f'[profile renewed]\ncredential_process = sh -c "{script}"\n')
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {
        "profile": "renewed",
        "endpoint_url": server.options()["endpoint_url"],
        "requester_pays": False,
    }
    with benchlib.load(f"s3://{BUCKET}/set/one.tar", storage_options=options, **OPTIONS) as loader:
        (tmp_path / "fail").touch()
        assert len(epoch_of(loader)) == COUNT
    assert not (tmp_path / "fail").exists()


def test_one_interrupt_ends_a_program_whose_bucket_stalls(server):
    script = (
        "import benchlib, json, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "loader = benchlib.load(sys.argv[1], storage_options=json.loads(sys.argv[2])); list(loader)"
    )
    with Proxy(server.port) as proxy:
        bucket = Bucket(server, proxy)
        bucket.fault_for = lambda head: "stall"
        command = [sys.executable, "-c", script, f"s3://{BUCKET}/set/files", json.dumps(bucket.options)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as program:
            assert eventually(lambda: len(bucket.gets) == COUNT, 100)
            program.send_signal(signal.SIGINT)
            last_words = program.communicate(timeout=transport.SILENCE_S / 2)[1]
    assert last_words.endswith("KeyboardInterrupt\n")
