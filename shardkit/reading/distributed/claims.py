"""What a rank says of a loop, and the board in a key-value store on which ranks compare it.

The first to reach a loop posts its claim, and the others compare theirs with that one. So a rank
makes a few small requests however many ranks there are, and none waits for a key.
"""

import hashlib
import json
from collections import Counter
from typing import Any, NamedTuple

Terms = dict[str, Any]  # by the words that a message has for each

_SLOTS = 8
_MOST_ON_A_ROLL = 64


class Claim(NamedTuple):
    reader: int  # how many came to its place before it
    loop: int  # how many that reader has made there
    rank: int
    settings: Terms
    progress: Terms
    held: list[str]  # a digest of the settings of each reader that the rank has

    def dispute(self, other: "Claim") -> str | None:
        if self.settings == other.settings:
            advice = (
                "Give all ranks one seed, call set_epoch() and load_state_dict() on all, and break "
                "off on all or none, which a second look at a batch does too."
            )
            return self._differences(other, "progress", advice)
        mine, theirs = Counter(self.held), Counter(other.held)
        if mine <= theirs or theirs <= mine:  # they take their readers in different orders
            return None
        advice = (
            "Give every rank the same: a reader divides the data, and varies the crops, itself."
        )
        return self._differences(other, "settings", advice)

    def _differences(self, other: "Claim", part: str, advice: str) -> str | None:
        first, second = sorted((self, other), key=lambda claim: claim.rank)
        theirs = getattr(second, part)
        for name, value in getattr(first, part).items():
            if value != theirs.get(name, value):
                return (
                    f"The ranks disagree on {name}: rank {first.rank} has {value}, and rank "
                    f"{second.rank} has {theirs[name]}. Samples would be lost or repeated. {advice}"
                    " For a reader that is one rank's own, pass world_size=1."
                )
        return None


class Board:
    """Keys are used again in turn, so that the store does not grow with the run."""

    def __init__(self, store: Any, rank: int, size: int, session: str) -> None:
        """A store may outlast a process group. A rank that finds its seat taken by an earlier
        session starts a clean board, and the others follow."""
        self._store, newest = store, f"shardkit/{size}"
        number = store.compare_set(newest, "", "0").decode()
        while store.compare_set(f"{newest}/{number}/{rank}", "", session).decode() != session:
            number = store.compare_set(newest, number, str(int(number) + 1)).decode()
        self._prefix = f"{newest}/{number}"

    def post(self, place: str, circle: str, claim: Claim) -> None:
        key = f"{self._key(place, claim.reader)}/{_slot(claim.loop)}/{circle}"
        first = Claim(*self._offer(key, claim, counts=2))
        if first[:2] == claim[:2] and (dispute := claim.dispute(first)):
            self._offer(self._key(place, claim.reader), (claim.reader, dispute), counts=1)

    def dispute(self, place: str, reader: int) -> str | None:
        """What any rank has found."""
        key = self._key(place, reader)
        about, dispute = json.loads(self._store.get(key)) if self._store.check([key]) else (-1, "")
        return str(dispute) if about == reader else None

    def tell(self, rank: int, loops: dict[str, int]) -> None:
        self._store.set(f"{self._prefix}/loops/{rank}", json.dumps(loops))

    def loops_of(self, rank: int) -> dict[str, int]:
        key = f"{self._prefix}/loops/{rank}"
        return dict(json.loads(self._store.get(key))) if self._store.check([key]) else {}

    def _offer(self, key: str, entry: tuple[Any, ...], counts: int) -> list[Any]:
        """Replace an entry whose leading counts are lower. Returns the one that stays."""
        text = ""
        while True:
            text = self._store.compare_set(key, text, json.dumps(entry)).decode()
            found: list[Any] = json.loads(text)
            if tuple(found[:counts]) >= entry[:counts]:
                return found

    def _key(self, place: str, reader: int) -> str:
        return f"{self._prefix}/{place}/{_slot(reader)}"


class Roll:
    """Finds a reader whose other shares nobody reads, as in validation on rank 0 alone.

    Another rank may only be late. It has skipped that reader once it has begun a later loop of one
    that both had read before. Readers go by a digest of their settings.
    """

    def __init__(self, rank: int) -> None:
        self._rank, self._loops = rank, dict[str, int]()
        # By reader: a partner that has yet to read it, and our own loops by then.
        self._awaited: dict[str, tuple[int, dict[str, int]]] = {}
        self.found: list[str] = []

    def begin(self, board: Board, reader: str, partner: int | None) -> None:
        """`partner` is a rank that should read it too, if that is to be checked."""
        if reader not in self._loops and partner is not None:
            self._awaited[reader] = partner, {}
        self._loops[reader] = self._loops.pop(reader, 0) + 1
        if len(self._loops) > _MOST_ON_A_ROLL:
            del self._loops[oldest := next(iter(self._loops))]
            self._awaited.pop(oldest, None)
        board.tell(self._rank, self._loops)

    def end(self, board: Board, reader: str) -> None:
        """Of a whole loop."""
        for name, (partner, before) in list(self._awaited.items()):
            theirs = board.loops_of(partner)
            if name in theirs:
                del self._awaited[name]
            elif any(theirs.get(each, 0) > count for each, count in before.items()):
                del self._awaited[name]
                self.found.append(name)
            elif name == reader:
                self._awaited[name] = partner, {k: before.get(k, n) for k, n in self._loops.items()}


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=6).hexdigest()


def _slot(count: int) -> int:
    """The first stays, for a rank that starts far behind."""
    return count and 1 + count % _SLOTS
