"""Single requests to S3.

s3fs takes over 2 ms for each with the GIL held, which is too much for small files. So a read's first attempt
goes through obstore. That works in no forked process and knows only some options, so s3fs does all the rest.
"""

import math
import os
import sys
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any

from benchlib.data.remote import transport
from benchlib.data.remote.address import Address, as_key, as_spelt
from benchlib.data.remote.transport import IN_FLIGHT, Answer, Listed, Page, Transport, version_in
from benchlib.data.remote.web import check_range

# The options of s3fs that obstore is told of.
_KNOWN = {"key", "secret", "token", "profile", "anon", "endpoint_url", "use_ssl", "client_kwargs"}
_KNOWN_OF_CLIENT = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key"}
_RENEWED_AFTER = timedelta(minutes=10)  # botocore renews credentials that have under 15 minutes left
_PAUSE_S = 2.0  # before obstore is tried again, if it has never worked

_was_inherited = False


def _after_fork() -> None:
    global _was_inherited
    _was_inherited = "obstore" in sys.modules  # its threads are gone, and a request would never end


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _suits_obstore(options: Mapping[str, Any]) -> bool:
    known = options.keys() <= _KNOWN and (options.get("client_kwargs") or {}).keys() <= _KNOWN_OF_CLIENT
    return known and not _was_inherited and find_spec("obstore") is not None


@cache  # one for all loaders, as `client` is. Python cannot collect it, and it keeps its connections open
def _store_like(client: Any, bucket: str) -> Any:
    """Returns obstore's client. It goes where s3fs's goes, with that one's credentials, and never retries."""
    from obstore.store import S3Store

    credentials, silence = client._get_credentials(), timedelta(seconds=transport.SILENCE_S)

    async def current() -> Any:
        frozen = await credentials.get_frozen_credentials()
        keys = {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
        }
        return keys | {"expires_at": datetime.now(UTC) + _RENEWED_AFTER}

    signing: dict[str, Any] = {"credential_provider": current} if credentials else {"skip_signature": True}
    return S3Store(
        bucket,
        endpoint=client.meta.endpoint_url,
        region=client.meta.region_name.replace("aws-global", "us-east-1"),
        client_options={
            "allow_http": client.meta.endpoint_url.startswith("http:"),
            "connect_timeout": silence,
            "read_timeout": silence,
            "timeout": timedelta(hours=1),
        },
        retry_config={"max_retries": 0},
        **signing,
    )


class S3Transport(Transport):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._system.retries = 1
        self._obstore_from_s = 0.0 if _suits_obstore(address.for_fsspec) else math.inf
        self._obstore_has_worked = False

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        usual = {
            "max_pool_connections": IN_FLIGHT,
            "retries": {"total_max_attempts": 1},
            **dict.fromkeys(("connect_timeout", "read_timeout"), transport.SILENCE_S),
        }
        return super()._options(given) | {"config_kwargs": usual | given.get("config_kwargs", {})}

    async def _call(self, method: str, **arguments: Any) -> Any:
        return await self._system._call_s3(
            method, Bucket=self.address.host, **arguments, **self._system.req_kw
        )

    async def page(self, folder: str, deep: bool, token: str | None) -> Page:
        wanted = {"Prefix": as_spelt(f"{folder}/") if folder else "", "Delimiter": "" if deep else "/"}
        answer = await self._call(
            "list_objects_v2", **wanted, **({"ContinuationToken": token} if token else {})
        )
        entries = {as_key(entry["Key"]): entry for entry in answer.get("Contents", ())}
        keys = [*entries, *(as_key(entry["Prefix"]) for entry in answer.get("CommonPrefixes", ()))]
        if folder and not (keys or token or answer.get("IsTruncated")):
            raise FileNotFoundError(folder)
        objects = {
            key: Listed(e["Size"], version_in(e)) for key, e in entries.items() if not key.endswith("/")
        }
        folders = [key[:-1] for key in keys if key.endswith("/") and key[:-1] != folder]
        return Page(
            objects, folders, token=answer.get("NextContinuationToken") if answer.get("IsTruncated") else None
        )

    async def _get_with_obstore(self, key: str, start: int, stop: int) -> Answer:
        try:
            store = _store_like(await self._system.set_session(), self.address.host)
            answer = await store.get_async(as_spelt(key), options={"range": (start, stop)})
            version, data = (answer.meta["e_tag"] or "").strip('"'), memoryview(await answer.bytes_async())
        except Exception as error:  # s3fs follows a bucket to its region, and tells errors apart
            if not self._obstore_has_worked:
                self._obstore_from_s = time.monotonic() + _PAUSE_S
            raise OSError("obstore failed") from error
        self._obstore_has_worked = True
        return Answer(data, version)  # type: ignore[arg-type]

    async def get(self, key: str, start: int, stop: int, is_retry: bool) -> Answer:
        if not is_retry and time.monotonic() >= self._obstore_from_s and as_spelt(key) == key:
            return await self._get_with_obstore(key, start, stop)
        answer = await self._call("get_object", Key=as_spelt(key), Range=f"bytes={start}-{stop - 1}")
        try:
            is_part = start or "ContentRange" in answer
            size = check_range(answer.get("ContentRange"), start, stop) if is_part else None
            return Answer(await answer["Body"].read(), version_in(answer), size)
        finally:
            answer["Body"].close()
