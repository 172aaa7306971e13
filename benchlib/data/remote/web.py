"""What a web server's answers say: the links of a folder's page, and which bytes of a file were sent."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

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
    folder, names = unquote(here.path, errors="surrogateescape").rstrip("/") + "/", []
    for target in links.targets:
        link = urlsplit(urljoin(url, target.strip()))
        path = unquote(link.path, errors="surrogateescape")
        if link.hostname == here.hostname and path.startswith(folder):
            names.append(path.removeprefix(folder))
    return [name for name in dict.fromkeys(names) if name and "/." not in f"/{name}"]


def check_range(content_range: str | None, start: int, stop: int) -> int | None:
    """Returns the whole object's size, if the header tells. Raises OSError if other bytes were sent."""
    sent = _CONTENT_RANGE.fullmatch((content_range or "").strip())
    if not sent or int(sent[1]) != start or int(sent[2]) >= stop:
        raise OSError(f"it was asked for bytes {start}-{stop - 1}, and answered with {content_range}")
    return None if sent[3] == "*" else int(sent[3])


def timeout(silence_s: float) -> Any:
    """Returns aiohttp's limits, which allow a slow answer but no silent one."""
    from aiohttp import ClientTimeout

    return ClientTimeout(total=None, sock_connect=silence_s, sock_read=silence_s)


def pause_asked_for(headers: Mapping[str, str] | None) -> float:
    """Returns the seconds in an answer's Retry-After, which is a number or a date, or else 0."""
    text = (headers or {}).get("Retry-After", "").strip()
    if text.isdecimal():
        return float(text)
    date = parsedate_tz(text)
    return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
