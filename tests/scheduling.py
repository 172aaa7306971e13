"""A pytest plugin that shares the tests and the notebooks evenly among the cores.

Tests that share costly fixtures make a group, which is a file unless a mark says otherwise. The longest
groups start first, so that the run ends with short ones. `make durations` records how long each takes.
"""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

DURATIONS = Path(__file__).with_name("durations.json")
_UNKNOWN_S = 30
_measured = Counter()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--record-durations", action="store_true", help=f"write {DURATIONS.name}")


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadGroupScheduling

    seconds = json.loads(DURATIONS.read_text())

    class LongestFirst(LoadGroupScheduling):
        def _assign_work_unit(self, node):
            longest = max(self.workqueue, key=lambda group: seconds.get(group, _UNKNOWN_S))
            self.workqueue.move_to_end(longest, last=False)
            super()._assign_work_unit(node)

    return LongestFirst(config, log)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A notebook's kernel starts here. It gets small settings, and the cache that lasts between runs."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            patch.setenv("BENCHLIB_QUICK", "1")
            patch.setenv("BENCHLIB_CACHE", str(item.config.cache.mkdir("benchlib")))
        return (yield)


def pytest_runtest_logreport(report):
    _measured[report.nodeid.rpartition("@")[2]] += report.duration


def pytest_sessionfinish(session):
    if session.config.getoption("record_durations") and "PYTEST_XDIST_WORKER" not in os.environ:
        rounded = {group: round(seconds) for group, seconds in sorted(_measured.items())}
        DURATIONS.write_text(json.dumps(rounded, indent=1) + "\n")
