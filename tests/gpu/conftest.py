"""`make test-gpu` reads no other conftest.py, since that needs more libraries."""

import pytest


@pytest.fixture(autouse=True)
def _cache_of_this_test(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHLIB_CACHE", str(tmp_path / "cache"))
