"""A URL taken apart, so that what is secret in it, or in its options, is never shown."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from benchlib.base.errors import BenchlibError

_URL = re.compile(r"([a-z][a-z0-9+.:-]+)://(?:([^/]*)@)?([^/?]*)/?(.*)", re.IGNORECASE | re.DOTALL)
_NO_SECRET = re.compile("endpoint|region|profile|project|style|version", re.IGNORECASE)
_SHORTEST_SECRET = 4
NUMBER_RANGE = re.compile(r"\{(\d{1,99})\.\.(\d{1,99})\}")  # as in WebDataset's t-{000..012}.tar
# Stands for the empty name between two slashes in a key, which a path would lose.
_NO_NAME = "\ue000"
_QUOTED_SLASH = re.compile("(%(?:25)*2[Ff])")  # it stays in a key, or it would become a folder's slash


def as_key(path: str) -> str:
    """Returns the key for a path as the server spells it."""
    return re.sub("(?<![^/])/", f"{_NO_NAME}/", path)


def as_spelt(key: str) -> str:
    """Returns a key as the server spells it."""
    return key.replace(_NO_NAME, "")


def unquoted(path: str) -> str:
    """Returns the path of a web URL without its percent signs, apart from those of slashes."""
    parts = _QUOTED_SLASH.split(path)
    parts[::2] = [unquote(part, errors="surrogateescape") for part in parts[::2]]
    return "".join(parts)


def _quoted(path: str) -> str:
    parts = _QUOTED_SLASH.split(path)
    parts[::2] = [quote(os.fsencode(part)) for part in parts[::2]]
    return "".join(parts)


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def _texts_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _texts_in(part, str(key))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _texts_in(part, name)
    elif isinstance(value, str):
        yield from re.findall(r"//([^/]*)@", value) if _NO_SECRET.search(name) else [value]


@dataclass(frozen=True)
class Address:
    """The address of a bucket or a host. Its text is safe to show."""

    protocol: str
    host: str
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)  # such as a signature
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # fsspec's

    @classmethod
    def and_key(cls, url: str, options: Mapping[str, Any]) -> "tuple[Address, str]":
        parts = _URL.match(url)
        assert parts
        protocol, login, host, key, query = parts[1].lower(), parts[2] or "", parts[3], parts[4], ""
        if ":" in protocol or "::" in key:
            raise BenchlibError(
                "A URL that is chained with '::' cannot be a source. Give the URL of the data itself, and "
                "disk_cache_gb to keep it on local disk."
            )
        if protocol in ("http", "https"):
            key, _, query = key.partition("?")
            key = unquoted(key)
        return cls(protocol, host, login, query, options), as_key(key.rstrip("/"))

    @property
    def is_web(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def is_immutable(self) -> bool:
        """Whether the user vouches that its objects never change."""
        return self.options.get("immutable") is True

    @property
    def for_fsspec(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name != "immutable"}

    def __str__(self) -> str:
        return f"{self.protocol}://{self.host}/"

    def shown(self, key: str) -> str:
        """Returns an object's URL without any secret."""
        return f"{self}{as_spelt(key)}"

    def full_url(self, key: str) -> str:
        """Returns an object's URL with its login and query, which only the client may see."""
        login, query = f"{self.login}@" if self.login else "", f"?{self.query}" if self.query else ""
        path = _quoted(as_spelt(key)) if self.is_web else as_spelt(key)
        return f"{self.protocol}://{login}{self.host}/{path}{query}"

    def without_secrets(self, text: str) -> str:
        secrets = {self.login, *self.login.split(":"), self.query, *_texts_in(self.options)}
        text = re.sub(r"(https?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)  # a client may have encoded it anew
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
        return text


def holds_secrets(source: Any) -> bool:
    """Returns True for a URL with a login or a query, and for fsspec's options with any credential."""
    if isinstance(source, Mapping):
        return any(_texts_in(source))
    return is_url(source) and bool((address := Address.and_key(source, {})[0]).login or address.query)
