"""Turns the URLs among a call's arguments into paths that know their way to the bucket."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from benchlib.base.errors import BenchlibError
from benchlib.data.remote.address import Address, is_url
from benchlib.data.remote.bucket import Bucket
from benchlib.data.remote.path import RemotePath, is_remote


def _has_remote_path(value: Any) -> bool:
    return any(map(is_remote, value if isinstance(value, list | tuple) else [value]))


def connected(source: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the source, and `options` without `storage_options`.

    From here on no argument shows a credential.
    """
    rest = dict(options)
    given = rest.pop("storage_options", None)
    if given is not None and not isinstance(given, Mapping):
        raise BenchlibError("storage_options is not valid. Give a dictionary of fsspec's options.")
    buckets: list[Bucket] = []

    def path(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(map(is_url, value)):
            return [*map(path, value)]
        if not is_url(value):
            return value
        if value.startswith("file://"):
            return unquote(value.removeprefix("file://"))
        address, key = Address.and_key(value, given or {})
        if not (bucket := next((b for b in buckets if b.address == address), None)):
            buckets.append(bucket := Bucket(address))
        return RemotePath(bucket, key)

    source = path(source)
    rest |= {"root": path(rest["root"])} if "root" in rest else {}
    if given and not (_has_remote_path(source) or _has_remote_path(rest.get("root"))):
        raise BenchlibError("storage_options is for a URL, and the source is none. Leave it out.")
    return source, rest
