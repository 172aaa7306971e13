"""Reads from S3 with obstore. A request takes s3fs over 2 ms with the GIL held, too much for small files."""

import asyncio
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cache
from importlib.util import find_spec
from typing import Any

# The options of s3fs that obstore is told of. With any other, s3fs does all.
_KNOWN = {"key", "secret", "token", "profile", "anon", "endpoint_url", "use_ssl", "client_kwargs"}
_KNOWN_OF_CLIENT = {"endpoint_url", "region_name", "aws_access_key_id", "aws_secret_access_key"}
_RENEWED_AFTER = timedelta(minutes=10)  # botocore renews credentials that have under 15 minutes left

_was_inherited = False


def _after_fork() -> None:
    global _was_inherited
    _was_inherited = "obstore" in sys.modules  # its threads are gone, and a request would never end


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def can_serve(options: Mapping[str, Any]) -> bool:
    known = options.keys() <= _KNOWN and (options.get("client_kwargs") or {}).keys() <= _KNOWN_OF_CLIENT
    return known and not _was_inherited and find_spec("obstore") is not None


@cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "benchlib-s3")


class QuickS3:
    """It goes where s3fs's own client goes, with that one's credentials, and never retries."""

    def __init__(self, bucket: str, client: Any, in_flight: int) -> None:
        """Make it on the thread of `client`'s loop."""
        from obstore.store import S3Store

        self._credentials, self._loop = client._get_credentials(), asyncio.get_running_loop()
        signing: dict[str, Any] = (
            {"credential_provider": self._current} if self._credentials else {"skip_signature": True}
        )
        self._store = S3Store(
            bucket,
            endpoint=client.meta.endpoint_url,
            region=client.meta.region_name.replace("aws-global", "us-east-1"),
            client_options={"allow_http": client.meta.endpoint_url.startswith("http:")},
            retry_config={"max_retries": 0},
            **signing,
        )
        self._threads = _threads(in_flight)
        self.has_worked = False

    def _current(self) -> Any:
        frozen = asyncio.run_coroutine_threadsafe(
            self._credentials.get_frozen_credentials(), self._loop
        ).result()
        keys = {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
        }
        return keys | {"expires_at": datetime.now(UTC) + _RENEWED_AFTER}

    def _get(self, key: str, start: int, stop: int) -> tuple[Any, str]:
        answer = self._store.get(key, options={"range": (start, stop)})
        version, data = (answer.meta["e_tag"] or "").strip('"'), memoryview(answer.bytes())
        self.has_worked = True
        return data, version

    async def get(self, key: str, start: int, stop: int) -> tuple[bytes, str]:
        """A buffer of the bytes, and the object's version."""
        return await self._loop.run_in_executor(self._threads, self._get, key, start, stop)


@cache
def shared(bucket: str, client: Any, in_flight: int) -> QuickS3:
    """One for all loaders, as `client` is. Python cannot collect it, and it keeps its connections open."""
    return QuickS3(bucket, client, in_flight)
