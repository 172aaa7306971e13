"""Real Lightning and Accelerate, with two processes."""

import json

import pytest

from tests.loading.test_distributed import torchrun
from tests.support import write_coded_tree

pytestmark = pytest.mark.xdist_group("frameworks")
EVERY_SAMPLE = list(range(22))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("frameworks")
    torchrun(2, out, "tests.loading.frameworks", write_coded_tree(out / "tree", count=22), out)
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


def test_lightning_shards_once_and_shuffles_each_epoch(ranks):
    epochs = [ranks[0]["whole"][epoch] + ranks[1]["whole"][epoch] for epoch in "012"]
    assert [sorted(epoch) for epoch in epochs] == [EVERY_SAMPLE] * 3
    assert epochs[0] != epochs[1] != epochs[2]


def test_a_resumed_lightning_run_goes_on_with_its_epoch(ranks):
    for seen in ranks:
        whole = seen["whole"]
        assert seen["from the middle"] == {"1": whole["1"][6:], "2": whole["2"]}
        assert seen["from an end"] == {"2": whole["2"]}


def test_accelerate_shards_once(ranks):
    first, second, batches = zip(*(seen["accelerate"] for seen in ranks), strict=True)
    assert sorted(first[0] + first[1]) == sorted(second[0] + second[1]) == EVERY_SAMPLE
    assert first != second
    assert batches == (4, 4)


def test_one_rank_alone_can_validate_on_everything(ranks):
    assert ranks[0]["alone"] == EVERY_SAMPLE
