"""A set of sample numbers, stored as ranges."""

import numpy as np


class Ranges:
    """Sorted, disjoint ranges. A sample's *place* is its rank within the set."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        self.starts, self.stops = starts, stops
        self._places = np.concatenate([[0], np.cumsum(stops - starts)])
        self.count = int(self._places[-1])

    @classmethod
    def upto(cls, count: int) -> "Ranges":
        return cls(np.array([0]), np.array([count]))

    def samples_at(self, places: np.ndarray) -> np.ndarray:
        if len(self.starts) == 1:
            return places + self.starts[0]
        which = self._places.searchsorted(places, "right") - 1
        return self.starts[which] + places - self._places[which]

    def count_before(self, samples: np.ndarray) -> np.ndarray:
        which = np.maximum(self.starts.searchsorted(samples, "right") - 1, 0)
        within = np.clip(samples, self.starts[which], self.stops[which]) - self.starts[which]
        return self._places[which] + within

    def without(self, starts: np.ndarray, stops: np.ndarray) -> "Ranges":
        """This set less some disjoint ranges, given in any order."""
        edges = np.unique(np.concatenate([self.starts, self.stops, starts, stops]))
        kept = _covered(self.starts, self.stops, edges)
        kept &= ~_covered(np.sort(starts), np.sort(stops), edges)
        changes = edges[np.diff(kept, prepend=False)]
        return Ranges(changes[::2], changes[1::2])


def expand(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Every number of every range, in the ranges' order."""
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)


def _covered(starts: np.ndarray, stops: np.ndarray, points: np.ndarray) -> np.ndarray:
    return starts.searchsorted(points, "right") > stops.searchsorted(points, "right")
