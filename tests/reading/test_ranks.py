import json
import os
import subprocess
import sys

import pytest

from shardkit import Reader
from shardkit.reading import ranks

JOB = """
import json, sys, torch, shardkit
import torch.distributed as dist

dataset, rendezvous, rank = sys.argv[1:]
reader = shardkit.Reader(dataset, 17, shuffle=True, device="cpu", buffer_bytes=100_000)
dist.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=3)
epochs = []
for _ in range(2):
    seen, steps = torch.zeros(len(reader.dataset)), 0
    for batch in reader:
        step = torch.zeros_like(seen).index_add_(0, batch.indices, torch.ones(len(batch.indices)))
        dist.all_reduce(step)
        assert len(batch.indices)
        seen, steps = seen + step, steps + 1
    epochs.append([steps, len(reader), seen.unique().tolist()])
dist.destroy_process_group()
print(json.dumps([epochs, reader.state_dict()]))
"""


def test_three_gloo_ranks_stay_in_step(uneven, tmp_path):
    """103 samples give the ranks 35, 34 and 34: two of them are a sample short of a third step."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-c", JOB, uneven, tmp_path / "rendezvous"]
    jobs = [subprocess.Popen([*command, str(r)], stdout=subprocess.PIPE, env=env) for r in range(3)]
    try:
        results = [json.loads(job.communicate(timeout=200)[0].splitlines()[-1]) for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    assert results[0] == results[1] == results[2]
    assert results[0][0] == [[3, 3, [1.0]]] * 2


def test_the_environment_gives_the_rank_and_arguments_override_it(uneven, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert next(iter(Reader(uneven, 4))).indices[0] == 52
    assert len(Reader(uneven, 1, world_size=1)) == 103


@pytest.mark.parametrize(
    ("variables", "world_size", "threads"),
    [
        ({}, 1, 64),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, 16),
        ({"LOCAL_WORLD_SIZE": "100"}, 100, 1),
        ({"SLURM_CPUS_PER_TASK": "10", "SLURM_STEP_NUM_TASKS": "16"}, 16, 10),
        ({}, 2, 32),
    ],
)
def test_ranks_share_the_cores(uneven, monkeypatch, variables, world_size, threads):
    monkeypatch.setattr(ranks, "usable_cores", lambda: 64)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Reader(uneven, 4, rank=0, world_size=world_size) as reader:
        assert reader.stats()["threads"] == threads
