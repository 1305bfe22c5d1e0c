import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardkit import Reader, UsageError
from shardkit.reading.distributed import ranks

SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
MPIRUN_IN_SLURM = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "5", **OPEN_MPI}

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


@pytest.mark.lengthy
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


@pytest.mark.lengthy
@pytest.mark.parametrize("subject", ["meshes", "agreement"])
def test_cases_on_four_gloo_ranks(uneven, subject):
    command = [sys.executable, "-m", f"support.on_ranks.{subject}", uneven]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    job = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, timeout=280, check=False)
    assert job.returncode == 0


def test_the_environment_gives_the_rank_and_arguments_override_it(uneven, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert next(iter(Reader(uneven, 4))).indices[0] == 52
    assert len(Reader(uneven, 1, world_size=1)) == 103


def test_half_of_the_arguments_is_refused_unless_the_rest_is_certain(uneven, monkeypatch):
    made_early = Reader(uneven, 1, rank=0)
    assert len(made_early) == 103
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="rank=0 needs `world_size` too"):
        iter(made_early)
    with pytest.raises(UsageError, match="world_size=2 needs `rank` too"):
        Reader(uneven, 1, world_size=2)
    assert len(Reader(uneven, 1, world_size=4)) == 26
    with pytest.raises(UsageError, match=r"`group` needs torch\.distributed"):
        Reader(uneven, 1, group=object())


def test_accelerates_variables_tell_of_a_split_model(uneven, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "PARALLELISM_CONFIG_SP_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert len(list(Reader(uneven, 1))) == 26
    monkeypatch.setenv("ACCELERATE_USE_PARALLELISM_CONFIG", "true")
    with pytest.raises(UsageError, match=r"Accelerate has sp_size=2.* `group`"):
        iter(Reader(uneven, 1))


def test_the_machine_is_shared_by_processes_that_do_not_divide_the_data(monkeypatch):
    monkeypatch.setattr(ranks, "usable_cores", lambda pid=0: 64)
    monkeypatch.setattr(ranks, "memory_for_cache", lambda: 1000)
    assert (ranks.share_of_cores(1), ranks.fits_in_cache(500, 1, 200)) == (64, True)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (ranks.share_of_cores(1), ranks.fits_in_cache(500, 1, 200)) == (32, False)


@pytest.mark.parametrize(
    ("variables", "world_size", "threads"),
    [
        ({}, 1, 64),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, 16),
        ({"LOCAL_WORLD_SIZE": "100"}, 100, 1),
        ({"SLURM_CPUS_PER_TASK": "10", "SLURM_STEP_NUM_TASKS": "16"}, 16, 10),
        ({}, 2, 32),
        ({**SRUN, "SLURM_STEP_TASKS_PER_NODE": "2(x16),1"}, 2, 32),
        ({"PMI_RANK": "0", "PMI_SIZE": "64", "MPI_LOCALNRANKS": "16"}, 64, 4),
    ],
)
def test_ranks_share_the_cores(uneven, monkeypatch, variables, world_size, threads):
    monkeypatch.setattr(ranks, "usable_cores", lambda pid=0: 64)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Reader(uneven, 4, rank=0, world_size=world_size) as reader:
        assert reader.stats()["threads"] == threads


@pytest.mark.parametrize(
    "variables", [SRUN, OPEN_MPI, MPIRUN_IN_SLURM, {"PMI_RANK": "1", "PMI_SIZE": "2"}]
)
@pytest.mark.filterwarnings("error")
def test_under_a_launcher_a_reader_needs_the_world_size(uneven, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    reader = Reader(uneven, 1)  # silent, as the process group may yet start
    for use in (iter, len, lambda reader: reader.steps(1)):
        with pytest.raises(UsageError, match=r"started 2 processes.* pass world_size=2"):
            use(reader)
    assert next(iter(Reader(uneven, 4, world_size=2))).indices[0] == 52
    assert len(list(Reader(uneven, 1, world_size=1))) == 103
    with pytest.raises(UsageError, match="needs `rank` too"):
        Reader(uneven, 4, world_size=3)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert len(list(reader)) == 26


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_NUM_TASKS": "1"}], ids=["sbatch", "srun -n 1"])
@pytest.mark.filterwarnings("error")
def test_one_task_in_a_larger_allocation_reads_it_all(uneven, monkeypatch, step):
    for name, value in {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", **step}.items():
        monkeypatch.setenv(name, value)
    assert len(list(Reader(uneven, 1))) == 103


BOUND = """
import os, sys
from shardkit.reading.distributed import ranks
for own, launchers in (8, 64), (32, 64), (4, 64), (16, 16):
    ranks.usable_cores = lambda pid=0: launchers if pid == int(sys.argv[1]) else own
    print(ranks.share_of_cores(8))
"""


@pytest.mark.parametrize(
    "variables",
    [
        {**OPEN_MPI, "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_SIZE": "8"},
        {**SRUN, "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "8"},
    ],
    ids=["mpirun", "torchrun under srun"],
)
def test_bound_ranks_divide_the_launchers_cores(variables):
    """This process is the launcher, and a shell stands between it and the rank."""
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", BOUND, str(os.getpid())]
    printed = subprocess.check_output(command, env=os.environ | variables, timeout=100)
    assert printed.split() == [b"8", b"8", b"4", b"2"]
