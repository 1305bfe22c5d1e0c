import json
from pathlib import Path

import pytest
from torch.utils.data import BatchSampler, DistributedSampler
from training.accelerated import MISTAKEN, RIGHT
from training.launch import run_to_end


@pytest.fixture(scope="module")
def ranks(numbered, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    run_to_end(Path(__file__).with_name("two_ranks.py"), numbered, out)
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_the_ranks_see_each_sample_once_an_epoch(ranks, library):
    first, second = (rank[library]["steps"] for rank in ranks)
    assert len(first) == len(second) == 10
    assert first[:5] != first[5:]
    for epoch in (slice(5), slice(5, 10)):
        assert sorted(i for step in first[epoch] + second[epoch] for i in step) == [*range(45)]


def test_accelerate_resumes_in_mid_epoch(ranks):
    for rank in ranks:
        assert rank["resumed"]["steps"] == rank["accelerate"]["steps"][3:]
        assert rank["resumed"]["weights"] == ranks[0]["accelerate"]["weights"]


def test_lightning_follows_and_resumes_a_distributed_sampler(ranks):
    for number, rank in enumerate(ranks):
        stock, expected = DistributedSampler(range(45), 2, number), []
        for epoch in range(2):
            stock.set_epoch(epoch)
            expected += list(BatchSampler(stock, 5, False))[:3]
        assert rank["sampler"]["steps"] == expected
        assert rank["sampler"]["resumed"] == expected[4:]
        assert "disagree on the sampler's epoch" in rank["sampler"]["error"]


def test_lightnings_validation_is_exact(ranks):
    assert [rank["lightning"]["mean_index"] for rank in ranks] == pytest.approx([22, 22])


@pytest.mark.parametrize("name", RIGHT)
def test_a_schedule_for_all_processes_gives_a_dataloaders_rates(ranks, name):
    for rank in ranks:
        assert rank["recipes"][name] == rank["recipes"][f"{name}, DataLoader"]


@pytest.mark.parametrize("name", MISTAKEN)
def test_a_schedule_for_one_process_is_stopped(ranks, name):
    first, second = (rank["recipes"][name] for rank in ranks)
    assert first == second and "accelerator.num_processes" in first["error"]
    assert first["batches"] == MISTAKEN[name][0]


def test_gathering_gives_each_sample_once_or_an_error(ranks):
    for rank in ranks:
        gathered = rank["recipes"]["gathered"]
        assert gathered["objects"] == [*range(45)] and gathered["even"] == [*range(44)]
        assert "shape" in gathered["uneven"] and not gathered["debug"]
