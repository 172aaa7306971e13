"""Requests through fsspec's asynchronous clients: retried, counted, and held to an object's version."""

import asyncio
import math
import mimetypes
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import never_collect
from benchlib.data.limits import MOST_SAMPLE_BYTES
from benchlib.data.local_files import changed
from benchlib.data.remote import quick_s3, traffic
from benchlib.data.remote.address import Address
from benchlib.data.remote.web import check_range, names_on_page, pause_asked_for, timeout

Result = TypeVar("Result")

IN_FLIGHT = 128  # requests, at most
ATTEMPTS = 5
SILENCE_S = 20.0  # after which a request to a web server has failed
_LONGEST_PAUSE_S = 60.0  # that a server may ask for
_QUICK_PAUSE_S = 2.0  # before obstore is tried again, if it has never worked
_FIRST_PAUSE_S = 0.1  # it doubles with each attempt
_JITTER = random.SystemRandom()  # so that the user's seeded draws stay as they are
_TAGS = ("ETag", "etag", "generation", "Last-Modified", "mtime", "created")  # the first one is the version
_DATA_SUFFIXES = (".webp", ".heic", ".tar", ".parquet", ".h5", ".hdf5", ".beton", ".npy", ".csv")
_PACKAGES = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "http": "aiohttp",
    "https": "aiohttp",
}


class Listed(NamedTuple):
    """An object, as it was when it was first seen."""

    size: int
    version: str


class _Answer(NamedTuple):
    data: bytes
    version: str
    size: int | None = None  # of the whole object


def not_there(address: Address, key: str) -> BenchlibError:
    return BenchlibError(f"{address}{key} is listed, but is not there. Mend the listing.")


def _listed(info: Mapping[str, Any]) -> Listed:
    version = next((str(info[tag]).strip('"') for tag in _TAGS if info.get(tag)), "")
    return Listed(info.get("size") or 0, version)


def _status(error: BaseException) -> int | None:
    """Of HTTP. fsspec calls every failure to get a web file's size "not found"."""
    for one in (error, error.__cause__):
        if isinstance(status := getattr(one, "status", None), int):
            return status
    return None


def _is_missing(error: BaseException) -> bool:
    unreachable = isinstance(error.__cause__, OSError | TimeoutError) or (_status(error) or 404) != 404
    return isinstance(error, FileNotFoundError) and not unreachable


def _is_refusal(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or _status(error) in (401, 403)
        or "credential" in type(error).__name__.lower()
    )


class Client:
    """For one process. Its coroutines run on fsspec's own thread, by way of `start`."""

    def __init__(self, address: Address) -> None:
        import fsspec
        from fsspec.asyn import get_loop
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

        self._address, self._is_s3 = address, address.protocol in ("s3", "s3a")
        options = {**address.for_fsspec, **({} if address.is_web else {"use_listings_cache": False})}
        if self._is_s3:  # botocore's own attempts would multiply with s3fs's and ours
            usual = {"max_pool_connections": IN_FLIGHT, "retries": {"total_max_attempts": 1}}
            options["config_kwargs"] = usual | options.get("config_kwargs", {})
        try:
            if address.is_web:
                options["client_kwargs"] = {"timeout": timeout(SILENCE_S), **options.get("client_kwargs", {})}
            system = fsspec.core.url_to_fs(address.full_url(""), **options)[0]
        except Exception as error:
            package = _PACKAGES.get(address.protocol) if isinstance(error, ImportError) else None
            remedy = f"To get it: pip install {package}" if package else "Check the URL and storage_options."
            cause = address.without_secrets(str(error)).rstrip(".")
            raise BenchlibError(f"Cannot open {address}: {cause}. {remedy}") from None
        never_collect(system)  # a forked child would close the parent's connections
        self._system = system if system.async_impl else AsyncFileSystemWrapper(system)
        self._bare = system._strip_protocol
        self._quick: quick_s3.QuickS3 | None = None
        self._quick_from_s = 0.0 if self._is_s3 and quick_s3.can_serve(address.for_fsspec) else math.inf
        self._loop, self._slots = get_loop(), asyncio.Semaphore(IN_FLIGHT)

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _retried(self, key: str, request: Callable[[], Awaitable[Result]]) -> Result:
        """Raises FileNotFoundError, or else a BenchlibError that holds no secret."""
        async with self._slots:  # also between attempts, or each would queue behind all later requests
            return await self._attempts(key, request)

    async def _attempts(self, key: str, request: Callable[[], Awaitable[Result]]) -> Result:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return await request()
            except BenchlibError:
                raise
            except Exception as error:  # each client has kinds of its own
                missing, refused = _is_missing(error), _is_refusal(error)
                reason = error.__cause__ if isinstance(error, FileNotFoundError) else error
                cause = self._address.without_secrets(str(reason) or type(reason).__name__).rstrip(".")
                asked_s = min(pause_asked_for(getattr(reason, "headers", None)), _LONGEST_PAUSE_S)
            if missing:
                raise FileNotFoundError(key)
            if refused:
                raise BenchlibError(
                    f"Cannot read {self._address}{key}: {cause}. Check the credentials in storage_options."
                )
            if attempt < ATTEMPTS:
                await asyncio.sleep(asked_s + _FIRST_PAUSE_S * 2 ** (attempt - 1) * (0.5 + _JITTER.random()))
        raise BenchlibError(
            f"Cannot read {self._address}{key} in {ATTEMPTS} attempts: {cause}. Check the server and the "
            "connection."
        )

    async def _info(self, key: str) -> Mapping[str, Any]:
        traffic.count(1, 0)
        return await self._system._info(self._address.full_url(key))

    async def look_up(self, key: str) -> Listed | None:
        """None for a folder. Raises FileNotFoundError where there is nothing."""
        info = await self._retried(key, lambda: self._info(key))
        kind = mimetypes.guess_type(key)[0] or ""
        is_page = info.get("mimetype") == "text/html" and self._address.is_web and kind != "text/html"
        if is_page and (kind.startswith("image/") or key.lower().endswith(_DATA_SUFFIXES)):
            raise BenchlibError(
                f"{self._address}{key} answers with a web page, and not with the file. Check the URL, and "
                "whether it needs a login."
            )
        if info["type"] == "directory" or is_page:
            return None
        if self._address.is_web and info.get("size") is None:
            info = {**info, "size": await self._retried(key, lambda: self._size_on_web(key))}
        return _listed(info)

    async def _size_on_web(self, key: str) -> int:
        """Returns the size of a file that is sent in chunks or compressed, and so with no length."""
        traffic.count(1, 0)
        wanted = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
        async with self._web_request(key, wanted, await self._system.set_session()) as answer:
            if answer.status == 416:
                return 0
            answer.raise_for_status()
            if answer.status != 206:
                return len(await self._whole(key, answer, MOST_SAMPLE_BYTES))
            if (size := check_range(answer.headers.get("Content-Range"), 0, 1)) is None:
                raise BenchlibError(
                    f"The server does not tell the size of {self._address}{key}. Download it."
                )
            return size

    def _cannot_send_part(self, key: str) -> BenchlibError:
        return BenchlibError(f"The server of {self._address}{key} cannot send a part of a file. Download it.")

    async def _whole(self, key: str, answer: Any, most_bytes: int) -> bytes:
        """Returns the body of an answer that has ignored its range."""
        data = bytearray()
        async for part in answer.content.iter_any():
            data += part
            if len(data) > most_bytes:
                raise self._cannot_send_part(key)
        return bytes(data)

    def _web_request(self, key: str, headers: Mapping[str, str], session: Any) -> Any:
        options, url = dict(self._system.kwargs), self._system.encode_url(self._address.full_url(key))
        return session.get(url, headers=options.pop("headers", {}) | headers, **options)

    async def _names_on_page(self, folder: str) -> list[str]:
        async with self._web_request(
            folder + "/" * bool(folder), {}, await self._system.set_session()
        ) as answer:
            if answer.status == 404:
                raise FileNotFoundError(folder)
            answer.raise_for_status()
            if answer.content_type != "text/html":
                raise FileNotFoundError(folder)
            return names_on_page(await answer.text(errors="surrogateescape"), str(answer.url))

    async def _look_up_listed(self, key: str) -> Listed | None:
        try:
            return await self.look_up(key)
        except FileNotFoundError:
            raise not_there(self._address, key) from None

    async def _web_listing(self, folder: str, deep: bool) -> dict[str, Listed | None]:
        names = await self._retried(folder, lambda: self._names_on_page(folder))
        keys = [f"{folder}/{name}".lstrip("/") for name in names]
        files = [key for key in keys if not key.endswith("/")]
        found = dict.fromkeys(key.rstrip("/") for key in keys)
        found |= zip(files, await asyncio.gather(*map(self._look_up_listed, files)), strict=True)

        async def below(key: str) -> dict[str, Listed | None]:
            try:
                return await self._web_listing(key, deep)
            except FileNotFoundError:
                raise not_there(self._address, key) from None

        for more in await asyncio.gather(*(below(key) for key in found if deep and found[key] is None)):
            found |= more
        return found

    async def listing(self, folder: str, deep: bool) -> dict[str, Listed | None]:
        """Returns a folder's objects by key, with None for a folder. With `deep`, those at any depth."""
        if self._address.is_web:
            return await self._web_listing(folder, deep)
        url = self._address.full_url(folder + "/" * bool(folder))
        prefix = self._bare(url).rstrip("/") + "/"

        async def request() -> list[Mapping[str, Any]]:
            if deep:
                return list((await self._system._find(url, detail=True)).values())
            return await self._system._ls(url, detail=True)

        found, untagged = dict[str, Listed | None](), []
        for info in await self._retried(folder, request):
            name = info["name"].removeprefix(prefix) if info["name"].startswith(prefix) else ""
            if key := name.rstrip("/") and f"{folder}/{name}".strip("/"):
                if name.endswith("/") or info["type"] == "directory":  # some tools mark a folder with a slash
                    found[key] = None
                elif info.get("ETag") or info.get("etag"):
                    found[key] = _listed(info)
                else:
                    untagged.append(key)
        found |= zip(untagged, await asyncio.gather(*map(self._look_up_listed, untagged)), strict=True)
        return found

    async def _get_quickly(self, key: str, start: int, stop: int) -> tuple[bytes, str] | None:
        """None leaves it to s3fs, which follows a bucket to its region and tells errors apart."""
        try:
            client = await self._system.set_session()
            self._quick = quick_s3.shared(self._address.host, client, IN_FLIGHT)
            return await self._quick.get(key, start, stop)
        except Exception:
            if not (self._quick and self._quick.has_worked):
                self._quick_from_s = time.monotonic() + _QUICK_PAUSE_S
            traffic.count(1, 0)
            return None

    async def _get_from_web(self, key: str, start: int, stop: int) -> _Answer:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        async with self._web_request(key, wanted, await self._system.set_session()) as answer:
            if answer.status in (404, 416):
                raise changed(f"{self._address}{key}", "deleted" if answer.status == 404 else "cut short")
            answer.raise_for_status()
            version = _listed(answer.headers).version
            if answer.status == 206:
                size = check_range(answer.headers.get("Content-Range"), start, stop)
                return _Answer(await answer.read(), version, size)
            if start:
                raise self._cannot_send_part(key)
            data = await self._whole(key, answer, stop)
            return _Answer(data, version, len(data))

    async def _get(self, key: str, start: int, stop: int) -> _Answer:
        """With the version that the bytes are from. S3 and the web tell it at once, and others after."""
        traffic.count(1, 0)
        if self._address.is_web:
            return await self._get_from_web(key, start, stop)
        if not self._is_s3:
            data = await self._system._cat_file(self._address.full_url(key), start=start, end=stop)
            now = _listed(await self._info(key))
            return _Answer(data, now.version, now.size)
        if time.monotonic() >= self._quick_from_s and (found := await self._get_quickly(key, start, stop)):
            return _Answer(*found)
        place = {"Bucket": self._address.host, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        answer = await self._system._call_s3("get_object", **place, **self._system.req_kw)
        try:
            size = (
                check_range(answer.get("ContentRange"), start, stop)
                if start or "ContentRange" in answer
                else None
            )
            return _Answer(await answer["Body"].read(), _listed(answer).version, size)
        finally:
            answer["Body"].close()

    async def read(self, key: str, listed: Listed, start: int, stop: int) -> bytes:
        name = f"{self._address}{key}"

        async def request() -> bytes:
            try:
                data, version, size = await self._get(key, start, stop)
            except OSError as error:
                if "range" in str(error).lower() and _listed(await self._info(key)) != listed:
                    raise changed(name, "cut short") from None
                raise
            traffic.count(0, len(data))
            if version != listed.version or (size and size != listed.size):
                raise changed(name)
            if len(data) != stop - start:
                raise OSError(f"it sent {len(data):,} of {stop - start:,} bytes")
            return data

        try:
            return await self._retried(key, request)
        except FileNotFoundError:
            raise changed(name, "deleted") from None
