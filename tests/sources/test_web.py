"""A web server that answers wrongly gives an error, and never other samples."""

import gzip
import http.server
import os
import re
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from urllib.parse import quote, unquote

import pandas as pd
import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import ThreadedFTPServer

import benchlib
from benchlib import BenchlibError
from benchlib.base.cache import cache_dir
from benchlib.data.remote import client, transport
from tests.support import COUNT, SMALL, epoch_of

OPTIONS = {"recipe": SMALL, "batch_size": 5, "workers": 1, "shuffle": False}
EVERYTHING = list(range(COUNT))


@contextmanager
def serving(root, link=quote, has_versions=True, shift=0, absent=(), pages=(), before=None, sends="parts"):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if before and before(self):
                return None
            path = root / unquote(self.path, errors="surrogateescape").strip("/")
            if not path.exists() or path.name in absent:
                return self.send_error(404)
            status, headers = 200, {"Content-Type": "text/html"}
            if path.is_dir():
                names = [os.fsencode(entry.name + "/" * entry.is_dir()) for entry in path.iterdir()]
                body = "".join(
                    f'<a href="{href}">x</a>' for href in ["../", "?C=N", *map(link, names)]
                ).encode()
            elif path.name in pages:
                body = b"<p>Please log in"
            else:
                body, headers = (
                    path.read_bytes(),
                    {"ETag": str(path.stat().st_mtime_ns)} if has_versions else {},
                )
                if (
                    asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
                    if sends.startswith("parts")
                    else None
                ):
                    start, stop = int(asked[1]), int(asked[2]) + 1
                    start, stop = (
                        (start + shift, stop + shift) if start and stop < len(body) else (start, stop)
                    )
                    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
                    status, body = 206, body[start:stop]
            self.send_response(status)
            if sends == "gzip" and path.is_file():
                body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
            if "chunks" in sends:
                body, headers["Transfer-Encoding"] = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body), "chunked"
            else:
                headers["Content-Length"] = len(body)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *message):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as web:
        web.request_queue_size = 128
        web.server_bind()
        web.server_activate()
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{web.server_port}"
        finally:
            web.shutdown()


@pytest.fixture
def site(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setenv("BENCHLIB_CACHE", str(tmp_path / "cache"))
    shutil.copytree(tree, tmp_path / "site" / "photos")
    benchlib.convert(tree, tmp_path / "site" / "a.h5", size=32, workers=0)
    return tmp_path / "site"


def test_an_answer_for_another_range_is_not_believed(site):
    with serving(site) as url:
        assert epoch_of(benchlib.load(f"{url}/a.h5", **OPTIONS)) == EVERYTHING
    with serving(site, shift=-1024) as url, pytest.raises(BenchlibError, match="asked for bytes"):
        epoch_of(benchlib.load(f"{url}/a.h5", **OPTIONS))


def test_objects_without_a_version_need_the_users_word_and_are_never_cached(site):
    with serving(site, has_versions=False) as url:
        for name, options in (("a.h5", {}), ("photos", {"disk_cache_gb": 1})):
            with pytest.raises(BenchlibError, match=r"no ETag.*immutable"):
                benchlib.load(f"{url}/{name}", **options)
            loader = benchlib.load(f"{url}/{name}", storage_options={"immutable": True}, **options, **OPTIONS)
            assert epoch_of(loader) == EVERYTHING
        copies = [benchlib.load(f"{url}/photos", backend="hdf5").samples.path for _ in range(2)]
        assert copies[0] != copies[1]


@pytest.mark.parametrize(
    "link",
    [lambda name: "./" + quote(name), lambda name: quote(name).replace("%26", "&amp;") + "?download=1#top"],
)
def test_links_may_be_written_in_any_valid_way(site, link):
    (site / "photos" / "ant" / "08.jpg").rename(site / "photos" / "ant" / "08 & #1.jpg")
    (site / "photos" / "ant" / "09.jpg").rename(site / "photos" / "ant" / os.fsdecode(b"09\xe9.jpg"))
    with serving(site, link) as url:
        assert epoch_of(benchlib.load(f"{url}/photos", **OPTIONS)) == EVERYTHING


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"absent": ["ant"]}, "photos/ant is listed"),
        ({"pages": ["09.jpg"]}, r"09\.jpg answers with a web page"),
    ],
)
def test_a_listing_loses_no_sample_in_silence(site, fault, message):
    with serving(site, **fault) as url, pytest.raises(BenchlibError, match=message):
        benchlib.load(f"{url}/photos")


@pytest.mark.parametrize("name", ["photos", "a.h5"])
def test_damaged_pieces_of_the_disk_cache_are_fetched_again(site, name):
    with serving(site) as url, benchlib.load(f"{url}/{name}", disk_cache_gb=1, **OPTIONS) as loader:
        epoch_of(loader)
        pieces = {path: path.read_bytes() for path in cache_dir("remote").glob("*.pieces/??/*")}
        for path, data in pieces.items():
            path.write_bytes(bytes(len(data)))
        assert epoch_of(loader) == EVERYTHING
    assert pieces
    assert {path: path.read_bytes() for path in pieces} == pieces


@pytest.mark.parametrize("sends", ["chunks", "gzip", "parts in chunks"])
def test_answers_without_a_length_are_read(site, sends):
    with serving(site, sends=sends) as url:
        assert epoch_of(benchlib.load(f"{url}/photos", **OPTIONS)) == EVERYTHING
        if sends.startswith("parts"):
            assert epoch_of(benchlib.load(f"{url}/a.h5", **OPTIONS)) == EVERYTHING
        else:
            with pytest.raises(BenchlibError, match="cannot send a part"):
                epoch_of(benchlib.load(f"{url}/a.h5", **OPTIONS))


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_heeded(site, as_date):
    def throttle(request):
        ready.append(ready[0] if ready else int(time.time()) + 2)
        if time.time() >= ready[0]:
            return False
        request.send_response(429)
        request.send_header("Retry-After", formatdate(ready[0], usegmt=True) if as_date else "2")
        request.end_headers()
        return True

    ready = []
    with serving(site, before=throttle) as url:
        assert epoch_of(benchlib.load(f"{url}/a.h5", **OPTIONS)) == EVERYTHING


def test_a_server_that_stalls_is_one_error(site, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_S", 0.3)
    stalls, over = threading.Event(), threading.Event()
    with serving(site, before=lambda request: stalls.is_set() and over.wait()) as url:
        loader = benchlib.load(f"{url}/photos", **OPTIONS)
        stalls.set()
        try:
            with pytest.raises(BenchlibError, match="in 5 attempts: Timeout"):
                epoch_of(loader)
        finally:
            over.set()


@pytest.mark.parametrize("name", ["photos", "a.h5"])
def test_one_interrupt_ends_a_read_that_stalls(site, name, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # which a job in the background lacks
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def stall(_):
        if stalls.is_set() and first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return stalls.is_set() and over.wait()

    stalls, over, first = threading.Event(), threading.Event(), threading.Lock()
    with serving(site, before=stall) as url:
        loader, began = benchlib.load(f"{url}/{name}", **OPTIONS), time.monotonic()
        stalls.set()
        with pytest.raises(KeyboardInterrupt), loader:
            epoch_of(loader)
        over.set()
    assert time.monotonic() - began < transport.SILENCE_S  # so no request has had to time out


def test_a_range_of_shards_needs_no_listing(site, tree):
    def forbid(request):
        is_forbidden = not (site / request.path.strip("/")).is_file()
        return is_forbidden and not request.send_error(403)

    benchlib.convert(tree, site / "shards" / "t.tar", shards=3, workers=0)
    with serving(site, before=forbid) as url:
        assert epoch_of(benchlib.load(f"{url}/shards/t-{{000000..000002}}.tar", **OPTIONS)) == EVERYTHING


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.parametrize("ending", [".jpg", ""])
def test_a_table_needs_no_listing_of_its_root(site, status, ending):
    def forbid(request):
        is_forbidden = not (site / unquote(request.path).strip("/")).is_file()
        return is_forbidden and not request.send_error(status)

    files = sorted((site / "photos").glob("*/*"), key=lambda file: file.name)
    table = pd.DataFrame(
        {
            "image": [f"{f.parent.name}/{f.stem}{ending}" for f in files],
            "kind": [f.parent.name for f in files],
        }
    )
    with serving(site, before=forbid) as url:
        assert epoch_of(benchlib.load(table, root=f"{url}/photos", **OPTIONS)) == EVERYTHING
        files[5].unlink()
        with pytest.raises(BenchlibError, match=r"row 5 .* names 'Zebra/05"):
            benchlib.load(table, root=f"{url}/photos", **OPTIONS)


@pytest.mark.parametrize("path", ["/o/set%2Fa.h5", "/o//a.h5", "/o/100%252F.h5"])
def test_a_path_reaches_the_server_as_it_was_written(site, path):
    def strictly(request):
        if request.path != path:
            return not request.send_error(404)
        request.path = "/a.h5"
        return False

    with serving(site, before=strictly) as url:
        loader = benchlib.load(url + path, **OPTIONS)
        assert (str(loader.samples.path), epoch_of(loader)) == (url + path, EVERYTHING)


def test_a_date_serves_as_the_version(site):
    def with_a_date(request):
        usual = request.end_headers
        request.end_headers = lambda: (
            request.send_header("Last-Modified", formatdate(1e9, usegmt=True)),
            usual(),
        )

    with serving(site, has_versions=False, before=with_a_date) as url:
        assert epoch_of(benchlib.load(f"{url}/a.h5", **OPTIONS)) == EVERYTHING


@pytest.mark.parametrize(
    ("name", "backend"),
    [("photos", "native"), ("photos", "pytorch"), ("a.h5", "native"), ("a.tar", "native")],
)
def test_ftp(site, name, backend):
    benchlib.convert(site / "photos", site / "a.tar", workers=0)
    (users := DummyAuthorizer()).add_user("reader", "opensesame", str(site))
    with ThreadedFTPServer(
        ("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": users}), IOLoop()
    ) as ftp:
        threading.Thread(target=ftp.serve_forever, args=[0.01, True, False], daemon=True).start()
        url = f"ftp://reader:opensesame@127.0.0.1:{ftp.address[1]}/{name}"
        with benchlib.load(url, backend=backend, **OPTIONS | {"workers": 2}) as loader:
            assert epoch_of(loader) == EVERYTHING
