"""Pack, replace, read and resume on several ranks under random faults, and check every sample.

    python scripts/fuzz/soak.py --seconds 600

A round's seed decides its source, faults and layouts, though not where in the work a fault lands.
`--seed N --rounds 1` runs one again. All servers are on loopback. Linux only.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import io
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tarfile
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.pictures import encode, picture
from support.servers import Front, files, forward, s3_server

import shardkit
from shardkit.packing.publishing import Publisher

CLASSES, SIDE = ["ant", "bee", "cat"], 16
THROTTLED = (429, {"Retry-After": "0.3"}, b"")
SERVER_FAULTS = ["drop", "cut", "short", "lost answer", "stall", THROTTLED, 500, 503]
# A reader's faults, and how a rank may end that meets one.
ENDINGS = {
    "kill": "killed",
    "interrupt": "interrupted",
    "replaced": "DataError",
    "damaged": "DataError",
}
PATIENCE = 240  # seconds, after which a process counts as hung
PROCESSES = multiprocessing.get_context("forkserver")
tally: collections.Counter[str] = collections.Counter()


def key_of(number: int) -> str:
    return f"{CLASSES[number % len(CLASSES)]}/{number}.png"


def check_sample(key: str, class_name: str, pixels: np.ndarray) -> None:
    """A key tells the truth about its sample."""
    number = int(Path(key).stem)
    assert key == key_of(number) and key.startswith(class_name), f"{key} is labelled {class_name}"
    assert np.array_equal(pixels, picture(SIDE, SIDE, number)), f"{key} has the wrong pixels"


class Child:
    """Runs `work(note, ...)` in a process. Notes go to a file, which outlasts a kill."""

    def __init__(self, folder: Path, work: Callable[..., None], *arguments: Any) -> None:
        self._log = Path(tempfile.mkdtemp(dir=folder), "notes")
        self._log.touch()
        self.process = PROCESSES.Process(target=_run, args=(self._log, work, arguments))
        self.process.start()
        self._signalled = False

    def notes(self, kind: str) -> list[Any]:
        lines = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [value for name, value in lines if name == kind]

    def await_start(self) -> None:
        while self.process.is_alive() and not self.notes("started"):
            time.sleep(0.005)

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            self._signalled = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def outcome(self, may_die: bool = False) -> str:
        self.process.join(PATIENCE)
        if self.process.is_alive():
            self.signal(signal.SIGUSR1)  # it prints where its threads are
            self.process.join(5)
            raise AssertionError("a process hangs")
        assert not self.notes("bug"), self.notes("bug")[0]
        killed = self._signalled or (may_die and self.process.exitcode == -signal.SIGKILL)
        assert self.notes("outcome") or killed, f"exit code {self.process.exitcode}"
        return str((self.notes("outcome") or ["killed"])[0])


def _run(log: Path, work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    def note(kind: str, value: Any = None) -> None:
        with open(log, "a") as file:
            file.write(json.dumps([kind, value]) + "\n")

    faulthandler.register(signal.SIGUSR1)
    warnings.simplefilter("ignore", shardkit.ShardkitWarning)
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            work(note, *arguments)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        outcome = "done"
    except KeyboardInterrupt:
        outcome = "interrupted"
    except shardkit.ShardkitError as error:
        outcome = f"{type(error).__name__}: {error}"
    except BaseException:
        note("bug", traceback.format_exc())
        return
    for _ in range(100):
        gc.collect()
        ours = [each.name for each in threading.enumerate() if each.name.startswith("shardkit-")]
        left = [name for name in ours if name != "shardkit-network"] + psutil.Process().children()
        if not left:
            note("outcome", outcome)
            return
        time.sleep(0.1)
    note("bug", f"left behind after {outcome}: {left}")


def pack_once(note: Callable[..., None], source: Path, dest: str, options: dict[str, Any]) -> None:
    note("started")
    shardkit.pack(source, dest, **options)


def replace_once(
    note: Callable[..., None],
    fault: str,
    step: int,
    source: Any,
    dest: str,
    options: dict[str, Any],
) -> None:
    """The fault comes at a step of publishing, which a timer would rarely hit."""
    transfer, steps = Publisher.transfer, itertools.count()
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)

    def faulty(*arguments: Any) -> None:
        if next(steps) == step:
            if fault == "full disk":
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, most))
            else:
                signal.raise_signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)
        transfer(*arguments)

    Publisher.transfer = faulty  # type: ignore[method-assign, assignment]
    try:
        shardkit.pack(source, dest, overwrite=True, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))


def read_as_rank(
    note: Callable[..., None], dataset: Any, keys: list[str], state: Any, options: dict[str, Any]
) -> None:
    reader = shardkit.Reader(dataset, **options)  # dropped, not closed
    if state:
        reader.load_state_dict(state)
    note("started")
    for batch in reader:
        for number, label, image in zip(batch.indices, batch.labels, batch.images, strict=True):
            check_sample(keys[number], dataset.classes[label], image.transpose(1, 2, 0))
        note("step", [batch.indices.tolist(), reader.state_dict()])
        time.sleep(0.01)


def unchanged(image: Any) -> Any:
    return image


class Round:
    def __init__(self, seed: int, root: Path, new_bucket: Callable[[], Any]) -> None:
        self.seed, self.draw, self.root = seed, random.Random(seed), root
        self.count = self.draw.randrange(60, 300)
        self.place = self.draw.choice(["disk", "disk", "http", "s3"])
        self.source = root / self.draw.choice(["source", "source.tar"])
        self.bucket = new_bucket() if self.place == "s3" else None
        self.front = Front(forward(self.bucket.port) if self.bucket else files(root))
        self.dest = f"{self.bucket.url}/set" if self.bucket else str(root / "set")
        self.url = f"{self.front.url}/set" if self.place == "http" else self.dest
        self.storage = {} if self.place == "disk" else {"request_timeout": 2, "max_retries": 12}
        self.storage |= self.bucket.through(self.front) if self.bucket else {}
        self.packing = {"format": "png", "size": SIDE, "shard_size": 60_000, "workers": 0}

    def run(self) -> None:
        with self.front:
            self.write_source()
            self.pack()
            self.replace()
            self.read()

    def write_source(self) -> None:
        """A tar has the same files each time, in another order."""
        numbers = self.draw.sample(range(self.count), self.count)
        contents = {key_of(n): encode(picture(SIDE, SIDE, n), "PNG") for n in numbers}
        if self.source.suffix:
            with tarfile.open(self.root / "next.tar", "w") as archive:
                for key, data in contents.items():
                    member = tarfile.TarInfo(key)
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
            self.change_source = lambda: (self.root / "next.tar").replace(self.source)
        else:
            for key, data in contents.items():
                (self.source / key).parent.mkdir(parents=True, exist_ok=True)
                (self.source / key).write_bytes(data)
            self.change_source = (self.source / key_of(0)).touch
        if not self.source.exists():
            self.change_source()

    @contextlib.contextmanager
    def misbehaving(self, share: float) -> Iterator[None]:
        draw = random.Random(self.draw.random())

        def fault(method: str, target: str) -> Any:
            if draw.random() >= share:
                return None
            tally["server faults"] += 1
            return draw.choice(SERVER_FAULTS)

        self.front.fault = fault
        yield
        self.front.fault = lambda *_: None

    def pack(self) -> None:
        faults = ["interrupt", "source changes", "source vanishes"]
        faults += [] if self.bucket else ["kill"]  # a bucket's lock would take 30 s to expire
        options = {**self.packing, "storage_options": self.storage if self.bucket else None}
        changed = False
        for fault in [*self.draw.choices(faults, k=self.draw.randrange(4)), None]:
            if fault == "source changes":
                self.write_source()
            with self.misbehaving(self.draw.choice([0, 0.1])):
                outcome = self.pack_under(fault, options)
                changed |= fault == "source changes"
                if changed and "--overwrite" in outcome:
                    outcome = self.pack_under(None, {**options, "overwrite": True})
            tally[f"pack, {fault or 'no fault'}: {outcome.partition(':')[0]}"] += 1
            with contextlib.suppress(*[] if outcome == "done" else [FileNotFoundError]):
                self.check_whole()
        assert outcome == "done", outcome

    def pack_under(self, fault: str | None, options: dict[str, Any]) -> str:
        child = Child(self.root, pack_once, self.source, self.dest, options)
        child.await_start()
        time.sleep(self.draw.uniform(0, 2 if self.bucket else 0.3) * bool(fault))
        if fault == "source changes":
            self.change_source()
        elif fault == "source vanishes":
            away = self.source.rename(self.root / "away")
            time.sleep(self.draw.uniform(0.01, 0.2))
            away.rename(self.source)
        elif fault:
            child.signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)
        outcome = child.outcome()
        assert fault or outcome == "done" or "--overwrite" in outcome, outcome
        return outcome

    def replace(self) -> None:
        """With other labels and shards each time, and last with the first options again."""
        faults = ["interrupt", *([] if self.bucket else ["kill", "full disk"])]
        options = {**self.packing, "storage_options": self.storage if self.bucket else None}
        for fault in self.draw.choices(faults, k=self.draw.randint(1, 1 if self.bucket else 3)):
            order = self.draw.sample(CLASSES, len(CLASSES))
            (classes := self.root / "order.txt").write_text("\n".join(order))
            other = {"classes": classes, "shard_size": self.draw.randrange(40_000, 200_000)}
            source = self.source
            if self.draw.random() < 0.3:
                source = shardkit.Dataset(self.dest, storage_options=options["storage_options"])
            arguments = fault, self.draw.randrange(4), source, self.dest, options | other
            with self.misbehaving(self.draw.choice([0, 0.1])):
                outcome = Child(self.root, replace_once, *arguments).outcome(may_die=True)
            tally[f"replace, {fault}: {outcome.partition(':')[0]}"] += 1
            self.check_whole()
        assert self.pack_under(None, {**options, "overwrite": True}) == "done"
        self.check_whole()
        left = self.bucket.contents("set") if self.bucket else os.listdir(self.dest)
        assert not any(name.startswith(".packing") for name in left), "work is left behind"

    def check_whole(self) -> None:
        dataset = shardkit.Dataset(self.url, storage_options=self.storage)
        samples = list(dataset)
        self.keys = [sample.key for sample in samples]
        assert sorted(self.keys) == sorted(map(key_of, range(self.count))), "samples are missing"
        for sample in samples:
            check_sample(sample.key, dataset.classes[sample.label], sample.image())

    def make_twins(self) -> None:
        """The dataset's own files, a damaged copy, and a dataset with other labels."""
        old = self.root / "old"
        if self.bucket:
            self.bucket.fs.get(f"{self.bucket.name}/set/", f"{old}/", recursive=True)
        else:
            shutil.copytree(self.dest, old)
        damaged = shutil.copytree(old, self.root / "damaged")
        path = self.draw.choice([damaged / "index.bin", *sorted(damaged.glob("*.tar"))])
        data = bytearray(path.read_bytes())
        for _ in range(5):
            data[self.draw.randrange(len(data))] ^= 1 << self.draw.randrange(8)
        path.write_bytes(data)
        (classes := self.root / "classes.txt").write_text("\n".join(CLASSES[1:] + CLASSES[:1]))
        options = {**self.packing, "classes": classes, "seed": self.draw.randrange(2)}
        shardkit.pack(self.source, self.root / "replaced", **options)

    def put(self, name: str) -> None:
        if self.bucket:
            self.bucket.upload(self.root / name, "set")
            return
        if self.draw.random() < 0.5:
            shutil.rmtree(self.dest)
        shutil.copytree(self.root / name, self.dest, dirs_exist_ok=True)

    def read(self) -> None:
        """One epoch, resumed on a new setup after each fault from the last step of all ranks."""
        self.make_twins()
        cache = self.root / "cache" if self.place != "disk" and self.draw.random() < 0.5 else None
        dataset = shardkit.Dataset(self.url, storage_options=self.storage, cache_dir=cache)
        weights = [1] * self.count
        if self.draw.random() < 0.3:
            weights = self.draw.choices([0, 1, 1, 2], k=self.count)
            dataset = dataset.weighted(weights)
        faults: list[str | None] = list(self.draw.choices(list(ENDINGS), k=self.draw.randint(1, 3)))
        # A cache may have kept a wrong copy of each file, which costs one error.
        self.may_be_stale = bool(cache) and "DataError" in map(ENDINGS.get, faults)
        faults += [None] * (len(os.listdir(self.root / "old")) if self.may_be_stale else 1)
        seen, state = [], None
        for fault in faults:
            with self.misbehaving(self.draw.choice([0, 0.1, 0.25])):
                steps = self.read_under(fault, dataset, state)
            for step in steps:
                assert all(each == step[0][1] for _, each in step), "the ranks' states differ"
                seen, state = seen + [n for numbers, _ in step for n in numbers], step[0][1]
            if state and state["epoch"]:
                break
        wanted = np.repeat(np.arange(self.count), weights).tolist()
        assert sorted(seen) == wanted, "not every sample came as often as was asked"

    def read_under(self, fault: str | None, dataset: Any, state: Any) -> list[tuple[Any, ...]]:
        draw = self.draw
        options = {
            "shuffle": True,
            "seed": self.seed,
            "batch_size": draw.randrange(1, 7),
            "world_size": draw.randrange(1, 4),
            "buffer_bytes": draw.choice([40_000, 150_000, 10**7]),
            "transform": draw.choice([None, None, unchanged]),
            "threads": draw.randrange(1, 3),
        }
        ranks = [
            Child(self.root, read_as_rank, dataset, self.keys, state, {**options, "rank": rank})
            for rank in range(options["world_size"])
        ]
        for rank in ranks:
            rank.await_start()
        time.sleep(draw.uniform(0, 0.05 if draw.random() < 0.5 else 0.5))
        if fault in ("replaced", "damaged"):
            self.put(fault)
        elif fault:
            for rank in draw.sample(ranks, draw.randrange(1, len(ranks) + 1)):
                rank.signal(signal.SIGKILL if fault == "kill" else signal.SIGINT)
        for rank in ranks:
            outcome = rank.outcome()
            kind = outcome.partition(":")[0]
            stale = self.may_be_stale and "cached copy is dropped" in outcome
            assert stale or kind in ("done", ENDINGS.get(fault)), outcome
            tally[f"rank, {fault or 'no fault'}: {kind}"] += 1
            tally["samples checked"] += sum(len(numbers) for numbers, _ in rank.notes("step"))
        if fault in ("replaced", "damaged"):
            self.put("old")
        return list(zip(*(rank.notes("step") for rank in ranks), strict=False))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rounds", type=int, help="instead of --seconds")
    args = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    PROCESSES.set_forkserver_preload(["shardkit.packing.pack", "shardkit.storage.remote", "s3fs"])
    deadline, failed = time.monotonic() + args.seconds, []
    with s3_server() as new_bucket:
        for seed in itertools.islice(itertools.count(args.seed), args.rounds):
            with tempfile.TemporaryDirectory() as root:
                this = Round(seed, Path(root), new_bucket)
                try:
                    this.run()
                except Exception:
                    failed.append(seed)
                    print(f"Seed {seed}, {this.place}: {traceback.format_exc()}", file=sys.stderr)
                for process in multiprocessing.active_children():
                    process.kill()
            print(
                f"Seed {seed}, {this.place}: {tally['samples checked']:,} so far", file=sys.stderr
            )
            tally[f"rounds, {this.place}"] += 1
            if not args.rounds and time.monotonic() > deadline:
                break
    for what, count in sorted(tally.items()):
        print(f"{count:8,}  {what}")
    sys.exit(f"These seeds failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
