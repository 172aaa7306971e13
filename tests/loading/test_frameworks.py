"""Real Lightning, Accelerate and Hugging Face's Trainer, with two processes."""

import json
from itertools import chain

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


@pytest.fixture
def both(ranks):
    return lambda framework, name: [seen[framework][name] for seen in ranks]


def samples_of(batches):
    return [sample for batch in batches for sample in batch[0]]


def test_lightning_shards_once_and_shuffles_each_epoch(both):
    first, second = both("lightning", "whole")
    epochs = [first[epoch] + second[epoch] for epoch in "012"]
    assert [sorted(epoch) for epoch in epochs] == [EVERY_SAMPLE] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert sorted(chain(*both("lightning", "fabric"))) == EVERY_SAMPLE


def test_a_resumed_lightning_run_goes_on_with_its_epoch(ranks):
    for seen in (rank["lightning"] for rank in ranks):
        whole = seen["whole"]
        assert seen["from the middle"] == {"1": whole["1"][6:], "2": whole["2"]}
        assert seen["from an end"] == {"2": whole["2"]}


@pytest.mark.parametrize("name", ["validated", "predicted"])
def test_lightning_evaluates_each_of_nine_samples_once(both, name):
    assert sorted(chain(*both("lightning", name))) == list(range(9))


def test_accelerate_shards_once(both):
    first, second = (samples_of(chain(*epoch)) for epoch in zip(*both("accelerate", "epochs"), strict=True))
    assert sorted(first) == sorted(second) == sorted(chain(*both("accelerate", "sampled"))) == EVERY_SAMPLE
    assert first != second
    assert both("accelerate", "batches") == [4, 4]
    assert sorted(chain(*both("accelerate", "rows"))) == list(range(20))


def test_accelerate_steps_on_the_last_batch_and_skips_to_the_very_same(both):
    for epochs, skipped in zip(both("accelerate", "epochs"), both("accelerate", "skipped"), strict=True):
        assert [batch[2] for batch in chain(*epochs)] == [False, False, True, True] * 2
        assert skipped == epochs[1][3:]


def test_accelerate_gathers_nine_samples_in_their_order(both):
    assert both("accelerate", "gathered") == [[list(range(9))] * 5] * 2


def test_the_trainer_trains_resumes_and_evaluates(both):
    first, second = both("trainer", "whole")
    assert (
        sorted(samples_of(first[:4] + second[:4]))
        == sorted(samples_of(first[4:] + second[4:]))
        == EVERY_SAMPLE
    )
    assert both("trainer", "resumed") == [first[6:], second[6:]]
    assert both("trainer", "evaluated") == [list(range(9))] * 2


def test_ranks_agree_on_the_order_however_each_was_seeded(both):
    orders = [one + other for one, other in zip(*both("by hand", "orders"), strict=True)]
    assert [sorted(order) for order in orders] == [EVERY_SAMPLE] * 3
    assert orders[0] == orders[1] != orders[2]


def test_ranks_that_give_the_same_share_get_the_same_batches(both):
    first, second = both("by hand", "paired")
    assert (len(first), first) == (4, second)


def test_one_rank_alone_can_validate_on_everything(both):
    assert both("by hand", "alone")[0] == EVERY_SAMPLE
