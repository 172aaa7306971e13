"""Single requests through any of fsspec's file systems. `client` retries them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import never_collect
from benchlib.data.remote import traffic
from benchlib.data.remote.address import Address, as_key

IN_FLIGHT = 128  # requests, at most
SILENCE_S = 20.0  # after which a request has failed
_LEAST_BYTES_PER_S = 50_000  # where only a whole request can be timed
_TAGS = (
    "ETag",
    "etag",
    "generation",
    "Last-Modified",
    "mtime",
    "modify",
    "created",
)  # the first is the version
_PACKAGES = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "http": "aiohttp",
    "https": "aiohttp",
}


class Listed(NamedTuple):
    """The size and version that a remote object had when it was first listed."""

    size: int
    version: str


class Answer(NamedTuple):
    """Some bytes of an object, and the version that they are from."""

    data: bytes
    version: str
    size: int | None = None  # of the whole object


class Page(NamedTuple):
    """A part of a folder's listing, by key."""

    objects: Mapping[str, Listed]
    folders: Sequence[str]
    others: Sequence[str] = ()  # about which it does not tell enough
    token: str | None = None  # asks for the next page


def version_in(info: Mapping[str, Any]) -> str:
    """Returns an object's version from what a listing or the headers of an answer say, if they do."""
    return next((str(info[tag]).strip('"') for tag in _TAGS if info.get(tag)), "")


class Transport:
    """Makes one attempt at a time. Each method raises FileNotFoundError where there is nothing."""

    lists_deep = True  # whether one listing can have all that lies below a folder

    def __init__(self, address: Address) -> None:
        import fsspec
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

        self.address = address
        try:
            system = fsspec.core.url_to_fs(address.full_url(""), **self._options(address.for_fsspec))[0]
        except Exception as error:
            package = _PACKAGES.get(address.protocol) if isinstance(error, ImportError) else None
            remedy = f"To get it: pip install {package}" if package else "Check the URL and storage_options."
            cause = address.without_secrets(str(error)).rstrip(".")
            raise BenchlibError(f"Cannot open {address}: {cause}. {remedy}") from None
        never_collect(system)  # a forked child would close the parent's connections
        self._system = system if system.async_impl else AsyncFileSystemWrapper(system)
        self._bare, self.in_flight = system._strip_protocol, IN_FLIGHT

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the user's `storage_options`, with what the file system needs beside them."""
        return given | {"use_listings_cache": False}

    async def look_up(self, key: str) -> Listed | None:
        """Returns an object's size and version, or None for a folder."""
        traffic.count(1, 0)
        info = await self._system._info(self.address.full_url(key))
        return None if info["type"] == "directory" else Listed(info.get("size") or 0, version_in(info))

    async def page(self, folder: str, deep: bool, token: str | None) -> Page:
        """Returns a page of a folder's listing. With `deep`, it has the objects at any depth."""
        url = self.address.full_url(f"{folder}/" if folder else "")
        prefix = self._bare(url).rstrip("/") + "/"
        if deep:
            entries = (await self._system._find(url, detail=True)).values()
        else:
            entries = await self._system._ls(url, detail=True)
        objects, folders, others = dict[str, Listed](), list[str](), list[str]()
        for info in entries:
            name = as_key(info["name"].removeprefix(prefix)) if info["name"].startswith(prefix) else ""
            if key := name.rstrip("/") and f"{folder}/{name}".strip("/"):
                if name.endswith("/") or info["type"] == "directory":  # some tools mark a folder with a slash
                    folders.append(key)
                elif info.keys() & {"ETag", "etag", "modify"}:
                    objects[key] = Listed(info.get("size") or 0, version_in(info))
                else:
                    others.append(key)
        return Page(objects, folders, others)

    async def get(self, key: str, start: int, stop: int, is_retry: bool) -> Answer:
        """Returns those bytes of an object."""
        reading = self._system._cat_file(self.address.full_url(key), start=start, end=stop)
        data = await asyncio.wait_for(reading, SILENCE_S + (stop - start) / _LEAST_BYTES_PER_S)
        now = await self.look_up(key) or Listed(0, "")
        return Answer(data, now.version, now.size)


class FtpTransport(Transport):
    """Requests to an FTP server, whose one connection carries one at a time."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.in_flight = 1

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        return {"timeout": SILENCE_S, **super()._options(given), "skip_instance_cache": True}
