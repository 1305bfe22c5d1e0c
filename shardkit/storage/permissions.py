"""Who may read what is written to a disk: caches are private, and new files follow older ones."""

import contextlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_ACL = "system.posix_acl_access"
_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO


def private_folder(path: Path) -> Path:
    """Make a folder that is shardkit's own, or close it to other users if it is there."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if not path.is_symlink() and path.stat().st_mode & (_GROUP | _OTHERS):  # a link is the user's
        path.chmod(0o700)
    return path


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)


@dataclass(frozen=True)
class Permissions:
    mode: int
    owner: int
    group: int
    acl: bytes  # with one, the mode's bits for the group are only a mask

    @classmethod
    def of(cls, path: Path) -> Self | None:
        """None if there is no such file."""
        if not os.path.isfile(path):
            return None
        status = path.stat()
        return cls(status.st_mode & 0o777, status.st_uid, status.st_gid, _acl(path))

    def give_to(self, file: Path | int) -> None:
        mode = self.mode
        if not self._take_over(file):  # another group gets no more than everyone
            mode &= ~_GROUP | (mode & _OTHERS) << 3
        if _acl(file) != self.acl:
            if self.acl:
                os.setxattr(file, _ACL, self.acl)
            else:
                os.removexattr(file, _ACL)
        if (now := os.stat(file).st_mode & 0o777) != mode:
            try:
                os.chmod(file, mode)
            except PermissionError:  # it is another user's, such as a Ray worker's
                if now & ~mode & 0o044:
                    raise

    def guard(self, folder: Path) -> None:
        """Close a folder of unfinished files to those who may not read the finished ones."""
        in_group = self._take_over(folder) and not self.acl
        if not self.mode & stat.S_IROTH:
            closed = _OTHERS if in_group and self.mode & stat.S_IRGRP else _GROUP | _OTHERS
            if (mode := stat.S_IMODE(folder.stat().st_mode)) & closed:
                folder.chmod(mode & ~closed)

    def _take_over(self, path: Path | int) -> bool:
        """Whether it has the group now. Only members may give it that, and only root the owner."""
        status = os.stat(path)
        if (status.st_uid, status.st_gid) != (self.owner, self.group):
            with contextlib.suppress(OSError):
                os.chown(path, -1, self.group)
                os.chown(path, self.owner, -1)
        return os.stat(path).st_gid == self.group


def _acl(path: Path | int) -> bytes:
    with contextlib.suppress(OSError, AttributeError):  # it has none, or the system has none
        return os.getxattr(path, _ACL)
    return b""
