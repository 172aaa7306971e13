"""Requests through fsspec's asynchronous clients: retried, counted, and held to an object's version."""

import asyncio
import random
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from benchlib.errors import BenchlibError
from benchlib.parallel import never_collect
from benchlib.sources.local_files import changed
from benchlib.sources.remote import quick_s3, traffic
from benchlib.sources.remote.address import Address

Result = TypeVar("Result")

IN_FLIGHT = 128  # requests, at most
ATTEMPTS = 5
_FIRST_PAUSE_S = 0.1  # it doubles with each attempt
_JITTER = random.SystemRandom()  # so that the user's seeded draws stay as they are
_TAGS = ("ETag", "etag", "generation", "Last-Modified", "mtime", "created")  # the first one is the version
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
        options = {**address.options, **({} if address.is_web else {"use_listings_cache": False})}
        if self._is_s3:  # botocore's own attempts would multiply with s3fs's and ours
            usual = {"max_pool_connections": IN_FLIGHT, "retries": {"total_max_attempts": 1}}
            options["config_kwargs"] = usual | options.get("config_kwargs", {})
        try:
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
        self._tries_quick = self._is_s3 and quick_s3.can_serve(address.options)
        self._loop, self._slots = get_loop(), asyncio.Semaphore(IN_FLIGHT)

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _retried(self, key: str, request: Callable[[], Awaitable[Result]]) -> Result:
        """Raises FileNotFoundError, or else a BenchlibError that holds no secret."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                async with self._slots:
                    return await request()
            except BenchlibError:
                raise
            except Exception as error:  # each client has kinds of its own
                missing, refused = _is_missing(error), _is_refusal(error)
                reason = error.__cause__ if isinstance(error, FileNotFoundError) else error
                cause = self._address.without_secrets(str(reason) or type(reason).__name__).rstrip(".")
            if missing:
                raise FileNotFoundError(key)
            if refused:
                raise BenchlibError(
                    f"Cannot read {self._address}{key}: {cause}. Check the credentials in storage_options."
                )
            if attempt < ATTEMPTS:
                await asyncio.sleep(_FIRST_PAUSE_S * 2 ** (attempt - 1) * (0.5 + _JITTER.random()))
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
        is_page = info.get("mimetype") == "text/html"
        return None if info["type"] == "directory" or is_page else _listed(info)

    async def listing(self, folder: str, deep: bool) -> dict[str, Listed | None]:
        """By key, with None for a folder. With `deep`, the objects at any depth."""
        url = self._address.full_url(folder + "/" * bool(folder))
        prefix = self._bare(url).rstrip("/") + "/"

        async def request() -> list[Mapping[str, Any]]:
            if deep and not self._address.is_web:
                return list((await self._system._find(url, detail=True)).values())
            return await self._system._ls(url, detail=True)

        async def described(key: str, info: Mapping[str, Any]) -> Listed | None:
            try:
                return None if info["type"] == "directory" else await self.look_up(key)
            except FileNotFoundError:
                raise BenchlibError(
                    f"{self._address}{key} is listed, but is not there. Mend the listing."
                ) from None

        found, untagged = dict[str, Listed | None](), {}
        for info in await self._retried(folder, request):
            name = info["name"].removeprefix(prefix) if info["name"].startswith(prefix) else ""
            if self._address.is_web:  # a page also has links that sort it, or that lead elsewhere
                name = unquote(name) if re.fullmatch(r"[^./?#][^/?#]*/?", name) else ""
            if key := name.rstrip("/") and f"{folder}/{name}".strip("/"):
                if name.endswith("/"):  # as some tools mark a folder
                    found[key] = None
                elif info.get("ETag") or info.get("etag"):
                    found[key] = _listed(info)
                else:
                    untagged[key] = info
        described_all = await asyncio.gather(*(described(*item) for item in untagged.items()))
        found |= dict(zip(untagged, described_all, strict=True))
        pages = [key for key, listed in found.items() if listed is None and deep and self._address.is_web]
        for below in await asyncio.gather(*(self.listing(key, deep) for key in pages)):
            found |= below
        return found

    async def _get_quickly(self, key: str, start: int, stop: int) -> tuple[bytes, str] | None:
        """None leaves it to s3fs, which follows a bucket to its region and tells errors apart."""
        try:
            client = await self._system.set_session()
            self._quick = quick_s3.shared(self._address.host, client, IN_FLIGHT)
            return await self._quick.get(key, start, stop)
        except Exception:
            self._tries_quick = bool(self._quick and self._quick.has_worked)
            traffic.count(1, 0)
            return None

    async def _get_from_web(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        options, session = dict(self._system.kwargs), await self._system.set_session()
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        url, headers = (
            self._system.encode_url(self._address.full_url(key)),
            options.pop("headers", {}) | wanted,
        )
        async with session.get(url, headers=headers, **options) as answer:
            if answer.status in (404, 416):
                raise changed(f"{self._address}{key}", "deleted" if answer.status == 404 else "cut short")
            answer.raise_for_status()
            if answer.status != 206 and (start or (answer.content_length or 0) > stop):
                raise BenchlibError(
                    f"The server of {self._address}{key} cannot send a part of a file. Download it."
                )
            return await answer.read(), _listed(answer.headers).version

    async def _get(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        """With the version that the bytes are from. S3 and the web tell it at once, and others after."""
        traffic.count(1, 0)
        if self._address.is_web:
            return await self._get_from_web(key, start, stop)
        if not self._is_s3:
            data = await self._system._cat_file(self._address.full_url(key), start=start, end=stop)
            return data, _listed(await self._info(key)).version
        if self._tries_quick and (found := await self._get_quickly(key, start, stop)):
            return found
        place = {"Bucket": self._address.host, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        answer = await self._system._call_s3("get_object", **place, **self._system.req_kw)
        try:
            return await answer["Body"].read(), _listed(answer).version
        finally:
            answer["Body"].close()

    async def read(self, key: str, listed: Listed, start: int, stop: int) -> bytes:
        name = f"{self._address}{key}"

        async def request() -> bytes:
            try:
                data, version = await self._get(key, start, stop)
            except OSError as error:
                if "range" in str(error).lower() and _listed(await self._info(key)) != listed:
                    raise changed(name, "cut short") from None
                raise
            traffic.count(0, len(data))
            if version != listed.version:
                raise changed(name)
            if len(data) != stop - start:
                raise OSError(f"it sent {len(data):,} of {stop - start:,} bytes")
            return data

        try:
            return await self._retried(key, request)
        except FileNotFoundError:
            raise changed(name, "deleted") from None
