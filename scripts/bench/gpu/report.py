"""What the parts find, printed and kept in a file as it comes."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Result:
    name: str
    verdict: str  # ok or FAIL for a check, met or missed for an aim, - for a figure, or skip
    figures: dict[str, Any]


def checked(name: str, passed: bool, **figures: Any) -> Result:
    return Result(name, "ok" if passed else "FAIL", figures)


class Report:
    """The file is true at every moment, so nothing has to be put right after a kill.

    A part's status is "not run", then "unfinished", then "passed", "failed" or "skipped".
    """

    def __init__(self, parts: Iterable[str], path: Path | None) -> None:
        self.parts: dict[str, dict[str, Any]] = {name: {"status": "not run"} for name in parts}
        self._path, self._machine, self._results = path, {}, []
        self._started = self._part_started = time.monotonic()
        self._save()

    @property
    def verdict(self) -> str:
        statuses = {part["status"] for part in self.parts.values()}
        if "failed" in statuses:
            return "failed"
        return "passed" if statuses - {"skipped"} == {"passed"} else "incomplete"

    def describe(self, machine: dict[str, Any]) -> None:
        if not self._machine:
            self._machine = machine
            self._save()
            print(_listed(machine), flush=True)

    def begin(self, part: str) -> None:
        self._part_started = time.monotonic()
        self._update(part, status="unfinished")

    def add(self, part: str, result: Result) -> None:
        self._results.append({"check": part, **vars(result)})
        if result.verdict == "FAIL":
            self.parts[part]["status"] = "failed"
        self._save()
        print(f"{result.verdict:7}{part}: {result.name}: {_listed(result.figures)}", flush=True)

    def finish(self, part: str) -> None:
        verdicts = {result["verdict"] for result in self._results if result["check"] == part}
        status = "failed" if "FAIL" in verdicts else "passed" if verdicts - {"skip"} else "skipped"
        self._update(part, status=status, seconds=round(time.monotonic() - self._part_started, 1))

    def summary(self) -> str:
        lines = [f"{part['status']:11}{name}" for name, part in self.parts.items()]
        seconds = time.monotonic() - self._started
        return "\n".join(["", *lines, f"Verdict: {self.verdict}, after {seconds:.0f} s"])

    def _update(self, part: str, **entries: Any) -> None:
        self.parts[part] |= entries
        self._save()

    def _save(self) -> None:
        if self._path:
            head = {"verdict": self.verdict, "parts": self.parts, "machine": self._machine}
            draft = self._path.with_name(f".{self._path.name}.draft")
            draft.write_text(json.dumps(head | {"results": self._results}, indent=2))
            draft.replace(self._path)


def _listed(figures: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in figures.items())
