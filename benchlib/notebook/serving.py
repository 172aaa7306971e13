"""Data for the notebooks: a sample of the source as files, and copies of it behind a URL."""

import asyncio
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import check_int, check_positive
from benchlib.base.parallel import over_spans
from benchlib.data.formats.shards import ShardStorage
from benchlib.data.formats.source import open_source
from benchlib.data.not_pictures import no_pictures
from benchlib.data.options import SOURCE_ARGUMENTS
from benchlib.data.samples import Samples

_EXAMPLES = 512


def _write_some(samples: Samples, folder: Path, span: range) -> None:
    storage, kinds = ShardStorage(channels=samples.channels), samples.targets.kinds
    for index, (data, extension) in zip(span, storage.image_files(samples, np.array(span)), strict=True):
        (home := folder / f"{kinds[index]:06}").mkdir(parents=True, exist_ok=True)
        (home / f"{index:06}.{extension}").write_bytes(data)


def as_class_folders(source: Any, count: int, **reading: Any) -> Path:
    """Writes at most `count` images of any source, with their own bytes. Equal targets share a folder."""
    whole = open_source(source, **reading).in_use()
    if not whole.are_pictures:
        raise no_pictures(whole, "this comparison, unlike compression.ipynb,")
    few = whole.sample(check_int("sample", count, 1))

    def build(folder: Path) -> None:
        over_spans(partial(_write_some, few, folder), len(few), 64, "Copying")

    path = cache_dir("converted") / f"{digest('class folders', few.stamp)}.sample"
    return derived(path, build, source=str(whole.path), format="files", samples=len(few)).path


def example_photos(source: Any, count: int | None, arguments: Mapping[str, Any]) -> list[Path]:
    """Returns the paths of a few hundred images: the source's, or for scientific arrays the demo's."""
    reading = {name: value for name, value in arguments.items() if name in SOURCE_ARGUMENTS}
    if not open_source(source, **reading).are_pictures:
        source, reading = "demo", {}
    return sorted(as_class_folders(source, min(count or _EXAMPLES, _EXAMPLES), **reading).glob("*/*"))


@contextmanager
def _uploaded(
    stored: Mapping[str, Path], bucket: str, options: Mapping[str, Any]
) -> Iterator[dict[str, str]]:
    import fsspec

    home = f"{bucket.rstrip('/')}/benchlib-{secrets.token_hex(6)}"
    system, urls = (
        fsspec.core.url_to_fs(home, **options)[0],
        {n: f"{home}/{p.name}" for n, p in stored.items()},
    )
    try:
        for name, path in stored.items():
            system.put(str(path), urls[name], recursive=True)
        yield urls
    finally:
        if system.exists(home):
            system.rm(home, recursive=True)


@contextmanager
def _emulated(stored: Mapping[str, Path], latency_s: float) -> Iterator[dict[str, str]]:
    """Runs a web server on loopback, under a name that other users of the machine cannot guess."""
    from aiohttp import web
    from fsspec.asyn import get_loop

    secret = secrets.token_hex(8)
    files = {f"{p.relative_to(path.parent)}": p for path in stored.values() for p in (path, *path.rglob("*"))}

    async def answer(request: web.Request) -> web.StreamResponse:
        await asyncio.sleep(latency_s)
        if (path := files.get(request.match_info["name"].rstrip("/"))) is None:
            raise web.HTTPNotFound
        if path.is_file():
            return web.FileResponse(path)
        links = (f'<a href="{quote(entry.name)}{"/" * entry.is_dir()}"></a>' for entry in path.iterdir())
        return web.Response(text="".join(links), content_type="text/html")

    async def start(listener: socket.socket) -> web.AppRunner:
        (app := web.Application()).router.add_get(f"/{secret}/{{name:.*}}", answer)
        await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        return runner

    with socket.create_server(("127.0.0.1", 0)) as listener:
        runner = asyncio.run_coroutine_threadsafe(start(listener), get_loop()).result()
        try:
            home = f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}"
            yield {name: f"{home}/{quote(path.name)}" for name, path in stored.items()}
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), get_loop()).result()


def behind_urls(
    stored: Mapping[str, Path],
    bucket: str | None,
    storage_options: Mapping[str, Any] | None,
    latency_ms: float,
) -> Any:
    """Returns a context that gives each copy's URL. In a bucket, their new folder is deleted afterwards."""
    if bucket:
        return _uploaded(stored, bucket, storage_options or {})
    return _emulated(stored, check_positive("latency_ms", latency_ms) / 1000)
