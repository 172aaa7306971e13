"""Single requests to a web server, and what its answers say."""

import mimetypes
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from html.parser import HTMLParser
from typing import Any
from urllib.parse import urljoin, urlsplit

from benchlib.base.errors import BenchlibError
from benchlib.data.limits import MOST_SAMPLE_BYTES
from benchlib.data.local_files import changed
from benchlib.data.remote import traffic, transport
from benchlib.data.remote.address import unquoted
from benchlib.data.remote.transport import Answer, Listed, Page, Transport, version_in

_DATA_SUFFIXES = (".webp", ".heic", ".tar", ".parquet", ".h5", ".hdf5", ".beton", ".npy", ".csv")
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def names_on_page(page: str, url: str) -> list[str]:
    """Returns the paths below `url` that its page links to. Those of folders may end in a slash."""
    links, here = _Links(), urlsplit(url)
    links.feed(page)
    folder, names = unquoted(here.path).rstrip("/") + "/", []
    for target in links.targets:
        link = urlsplit(urljoin(url, target.strip()))
        path = unquoted(link.path)
        if link.hostname == here.hostname and path.startswith(folder):
            names.append(path.removeprefix(folder))
    return [name for name in dict.fromkeys(names) if name and "/." not in f"/{name}"]


def check_range(content_range: str | None, start: int, stop: int) -> int | None:
    """Returns the whole object's size, if the header tells. Raises OSError if other bytes were sent."""
    sent = _CONTENT_RANGE.fullmatch((content_range or "").strip())
    if not sent or int(sent[1]) != start or int(sent[2]) >= stop:
        raise OSError(f"it was asked for bytes {start}-{stop - 1}, and answered with {content_range}")
    return None if sent[3] == "*" else int(sent[3])


def pause_asked_for(headers: Mapping[str, str] | None) -> float:
    """Returns the seconds in an answer's Retry-After, which is a number or a date, or else 0."""
    text = (headers or {}).get("Retry-After", "").strip()
    if text.isdecimal():
        return float(text)
    date = parsedate_tz(text)
    return max(0.0, mktime_tz(date) - time.time()) if date else 0.0


def _check_status(answer: Any) -> None:
    if answer.status == 404:
        raise FileNotFoundError
    answer.raise_for_status()


def _plain_length(answer: Any) -> int | None:
    """Returns an answer's length, unless it comes in chunks or compressed."""
    return answer.content_length if answer.headers.get("Content-Encoding", "identity") == "identity" else None


class WebTransport(Transport):
    """Sends its own requests through fsspec's session, since it must see their headers."""

    lists_deep = False

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        from aiohttp import ClientTimeout

        limits = ClientTimeout(total=None, sock_connect=transport.SILENCE_S, sock_read=transport.SILENCE_S)
        return given | {"client_kwargs": {"timeout": limits, **given.get("client_kwargs", {})}}

    async def _request(self, method: str, key: str, part: tuple[int, int] | None = None) -> Any:
        session, options = await self._system.set_session(), dict(self._system.kwargs)
        headers = options.pop("headers", {}) | {"Accept-Encoding": "identity"}
        if part:
            headers["Range"] = f"bytes={part[0]}-{part[1] - 1}"
        url = self._system.encode_url(self.address.full_url(key))
        return session.request(method, url, headers=headers, **options)

    def _cannot_send_part(self, key: str) -> BenchlibError:
        return BenchlibError(
            f"The server of {self.address.shown(key)} cannot send a part of a file. Download it."
        )

    async def _whole(self, key: str, answer: Any, most_bytes: int) -> bytes:
        """Returns the body of an answer that has ignored its range."""
        data = bytearray()
        async for part in answer.content.iter_any():
            data += part
            if len(data) > most_bytes:
                raise self._cannot_send_part(key)
        return bytes(data)

    def _is_folder(self, key: str, answer: Any) -> bool:
        kind = mimetypes.guess_type(key)[0] or ""
        is_page = answer.content_type == "text/html" and kind != "text/html"
        if is_page and (kind.startswith("image/") or key.lower().endswith(_DATA_SUFFIXES)):
            raise BenchlibError(
                f"{self.address.shown(key)} answers with a web page, and not with the file. Check the URL, "
                "and whether it needs a login."
            )
        return bool(is_page)

    async def look_up(self, key: str) -> Listed | None:
        traffic.count(1, 0)
        async with await self._request("HEAD", key) as answer:
            if answer.ok and self._is_folder(key, answer):
                return None
            if answer.ok and (size := _plain_length(answer)):
                return Listed(size, version_in(answer.headers))
        traffic.count(1, 0)  # HEAD is refused, as for a signed URL, or its answer has no length
        async with await self._request("GET", key, (0, 1)) as answer:
            if answer.status == 416:
                return Listed(0, version_in(answer.headers))
            _check_status(answer)
            if self._is_folder(key, answer):
                return None
            if answer.status != 206:
                size = _plain_length(answer) or len(await self._whole(key, answer, MOST_SAMPLE_BYTES))
            elif (size := check_range(answer.headers.get("Content-Range"), 0, 1)) is None:
                raise BenchlibError(
                    f"The server does not tell the size of {self.address.shown(key)}. Download it."
                )
            return Listed(size, version_in(answer.headers))

    async def page(self, folder: str, deep: bool, token: str | None) -> Page:
        prefix = f"{folder}/" if folder else ""
        async with await self._request("GET", prefix) as answer:
            _check_status(answer)
            if answer.content_type != "text/html":
                raise FileNotFoundError(folder)
            names = names_on_page(await answer.text(errors="surrogateescape"), str(answer.url))
        folders = [prefix + name.rstrip("/") for name in names if name.endswith("/")]
        return Page({}, folders, [prefix + name for name in names if not name.endswith("/")])

    async def get(self, key: str, start: int, stop: int, is_retry: bool) -> Answer:
        async with await self._request("GET", key, (start, stop)) as answer:
            if answer.status == 416:
                raise changed(self.address.shown(key), "cut short")
            _check_status(answer)
            if answer.status == 206:
                size = check_range(answer.headers.get("Content-Range"), start, stop)
                return Answer(await answer.read(), version_in(answer.headers), size)
            if start:
                raise self._cannot_send_part(key)
            data = await self._whole(key, answer, stop)
            return Answer(data, version_in(answer.headers), len(data))
