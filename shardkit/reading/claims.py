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
                "Call set_epoch() and load_state_dict() on all ranks, and break off on all or none."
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


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=6).hexdigest()


def _slot(count: int) -> int:
    """The first stays, for a rank that starts far behind."""
    return count and 1 + count % _SLOTS
