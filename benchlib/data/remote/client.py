"""Requests to remote storage: retried, counted, and held to an object's version."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from benchlib.base.errors import BenchlibError
from benchlib.base.system import reuse_blocks_up_to
from benchlib.data.local_files import changed
from benchlib.data.remote import traffic
from benchlib.data.remote.address import Address
from benchlib.data.remote.s3 import S3Transport
from benchlib.data.remote.transport import FtpTransport, Listed, Page, Transport
from benchlib.data.remote.web import WebTransport, pause_asked_for

Result = TypeVar("Result")

ATTEMPTS = 5
_USUAL_ANSWER_BYTES = 12 << 20  # at most
_LONGEST_PAUSE_S = 60.0  # that a server may ask for
_FIRST_PAUSE_S = 0.1  # it doubles with each attempt
_JITTER = random.SystemRandom()  # so that the user's seeded draws stay as they are
_TRANSPORTS = {
    "s3": S3Transport,
    "s3a": S3Transport,
    "http": WebTransport,
    "https": WebTransport,
    "ftp": FtpTransport,
}


class Refused(BenchlibError):
    """Raised when a server denies a request. One that lists no folders also denies a missing object."""


def not_there(address: Address, key: str) -> BenchlibError:
    return BenchlibError(f"{address.shown(key)} is listed, but is not there. Mend the listing.")


def _is_refusal(error: BaseException) -> bool:
    """Returns False for credentials that could not be renewed just now."""
    lacks_credentials = type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError")
    return (
        isinstance(error, PermissionError)
        or getattr(error, "status", None) in (401, 403)
        or lacks_credentials
    )


def _headers_of(error: BaseException) -> Mapping[str, str]:
    """Returns the headers of the answer that aiohttp or botocore has raised an error for."""
    answer = getattr(error.__cause__, "response", None)
    if isinstance(answer, dict):
        headers = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        return {name.title(): value for name, value in headers.items()}
    return getattr(error, "headers", None) or {}


class Client:
    """One process's way to a bucket. Its coroutines run on fsspec's own thread, by way of `start`."""

    def __init__(self, address: Address) -> None:
        from fsspec.asyn import get_loop

        reuse_blocks_up_to(_USUAL_ANSWER_BYTES)
        self._address, self._transport = address, _TRANSPORTS.get(address.protocol, Transport)(address)
        self._loop, self._slots = get_loop(), asyncio.Semaphore(self._transport.in_flight)

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _retried(self, key: str, request: Callable[[bool], Awaitable[Result]]) -> Result:
        """Calls `request` with whether it is a retry, until it works. Its errors hold no secrets."""
        name = self._address.shown(key)
        async with self._slots:  # also between attempts, or each would queue behind all later requests
            for attempt in range(1, ATTEMPTS + 1):
                try:
                    return await request(attempt > 1)
                except BenchlibError:
                    raise
                except Exception as error:  # each library has kinds of its own
                    is_missing, is_refused = isinstance(error, FileNotFoundError), _is_refusal(error)
                    cause = self._address.without_secrets(str(error) or type(error).__name__).rstrip(".")
                    asked_s = min(pause_asked_for(_headers_of(error)), _LONGEST_PAUSE_S)
                if is_missing:
                    raise FileNotFoundError(key)
                if is_refused:
                    raise Refused(f"Cannot read {name}: {cause}. Check the credentials in storage_options.")
                if attempt < ATTEMPTS:
                    await asyncio.sleep(
                        asked_s + _FIRST_PAUSE_S * 2 ** (attempt - 1) * (0.5 + _JITTER.random())
                    )
        raise BenchlibError(
            f"Cannot read {name} in {ATTEMPTS} attempts: {cause}. Check the server and the connection."
        )

    async def look_up(self, key: str) -> Listed | None:
        """Returns an object's size and version, or None for a folder. Else it raises FileNotFoundError."""
        return await self._retried(key, lambda _: self._transport.look_up(key))

    async def look_up_all(self, keys: Iterable[str]) -> dict[str, Listed | None]:
        """Returns `look_up` for those of the keys that exist and may be read."""
        found: dict[str, Listed | None] = {}

        async def look_up(key: str) -> None:
            with suppress(FileNotFoundError, Refused):
                found[key] = await self.look_up(key)

        await asyncio.gather(*map(look_up, keys))
        return found

    async def _of_listed(self, key: str, work: Awaitable[Result]) -> Result:
        try:
            return await work
        except FileNotFoundError:
            raise not_there(self._address, key) from None

    async def listing(self, folder: str, deep: bool) -> dict[str, Listed | None]:
        """Returns a folder's objects by key, with None for a folder. With `deep`, those at any depth."""
        found: dict[str, Listed | None] = {}
        token: str | None = None

        async def next_page(is_retry: bool) -> Page:
            return await self._transport.page(folder, deep, token)

        while True:
            page = await self._retried(folder, next_page)
            others = await asyncio.gather(*(self._of_listed(key, self.look_up(key)) for key in page.others))
            found |= {
                **page.objects,
                **dict.fromkeys(page.folders),
                **dict(zip(page.others, others, strict=True)),
            }
            if not (token := page.token):
                break
        if deep and not self._transport.lists_deep:
            below = [self._of_listed(key, self.listing(key, deep)) for key in found if found[key] is None]
            for more in await asyncio.gather(*below):
                found |= more
        return found

    async def read(self, key: str, listed: Listed, start: int, stop: int) -> bytes:
        """Returns those bytes of the object, which must still be as it was `listed`."""
        name = self._address.shown(key)

        async def request(is_retry: bool) -> bytes:
            traffic.count(1, 0)
            try:
                data, version, size = await self._transport.get(key, start, stop, is_retry)
            except OSError as error:
                if "range" in str(error).lower() and await self._transport.look_up(key) != listed:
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
