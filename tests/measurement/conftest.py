import pytest

from benchlib.loaders.table import BACKENDS
from tests.measurement.broken import BROKEN


@pytest.fixture
def broken(monkeypatch):
    monkeypatch.setitem(BACKENDS, "broken", BROKEN)
    return {"backend": "broken", "image_size": 32, "batch_size": 16, "workers": 0}
