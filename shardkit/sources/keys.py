"""From a source's name for a sample to its key, which tells of no machine, user or secret.

A relative name is a key as it is. An absolute path or a URL becomes its path from the folder that
all such names share, which only the end of a stream tells.
"""

import os
import posixpath
import re
from collections.abc import Sequence

CommonFolder = Sequence[str] | None  # its steps; None if no name is absolute

_ROOT = re.compile(r"/|~[\w.-]*/|\\\\|[A-Za-z]:[/\\]|[A-Za-z][\w+.-]*://")
_URL = re.compile(r"[A-Za-z][\w+.-]*://(?:[^/]*@)?([^?#]*)")  # without its login and query
_HOME = re.compile(r"(?:[A-Za-z]:)?/(?:home|Users)/[^/]+/|/root/|~[^/]*/|[A-Za-z]:/")
_IN_TEXT = re.compile(r"\b\w+://\S*[^\s:]|(?<=[\s'(])(?:/|~/|[A-Za-z]:\\)[^:]*[/\\][^\s:]*")
_POSITION = re.compile(r"(?:.*/)?\d+")


def is_absolute(name: str) -> bool:
    return bool(_ROOT.match(name))


def looks_like_a_position(key: str) -> bool:
    """For a stored key, of which nothing else tells whether its sample had a name."""
    return bool(_POSITION.fullmatch(key))


def last_step(name: str) -> str:
    return _steps(name)[-1] if is_absolute(name) else name.rpartition("/")[2]


def tails(name: str) -> list[str]:
    """The keys that it may have had under any common folder, longest first."""
    steps = _steps(name) if is_absolute(name) else name.split("/")
    return list(dict.fromkeys([name, *("/".join(steps[at:]) for at in range(len(steps)))]))


def folder_of(name: str) -> CommonFolder:
    return _steps(name)[:-1] if is_absolute(name) else None


def shared(first: CommonFolder, second: CommonFolder) -> CommonFolder:
    if first is None or second is None:
        return second if first is None else first
    return first[: alike(first, second)]


def alike(first: Sequence[str], second: Sequence[str]) -> int:
    """How many steps or characters they start with that are the same."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def key_of(name: str, folder: CommonFolder) -> str:
    """A name from outside the folder, such as a missing file's, keeps only its last step."""
    if not is_absolute(name):
        return name
    steps = _steps(name)
    if folder is None or steps[:-1][: len(folder)] != list(folder):
        return steps[-1]
    user = os.path.basename(os.path.expanduser("~"))
    if len(folder) < 2 and user in steps[1:3] and user != steps[-1]:  # as in /scratch/USER
        return "/".join(steps[steps.index(user) + 1 :])
    return "/".join(steps[len(folder) :])


def without_places(text: str) -> str:
    """With the last step of each absolute path and URL."""
    return _IN_TEXT.sub(lambda found: last_step(found[0]), text)


def _steps(name: str) -> list[str]:
    if url := _URL.match(name):
        path = url[1]
    else:
        path = posixpath.normpath(name if name[0] in "/~" else name.replace("\\", "/"))
        path = path[home.end() :] if (home := _HOME.match(path)) else path
    return [step for step in path.split("/") if step] or [""]
