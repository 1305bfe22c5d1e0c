"""Every failure that shardkit expects. A message names the file, the cause and the remedy."""

import os
import sys
import traceback
import warnings

from shardkit.text import hide_url_secrets, printable

_HOME = os.path.dirname(__file__) + os.sep


class _Escaped(Exception):
    """Its text is safe to print, whatever names and URLs it holds. `args` has them as they are."""

    def __str__(self) -> str:
        alone = len(self.args) == 1 and isinstance(self.args[0], str)
        return hide_url_secrets(str(printable(self.args[0] if alone else super().__str__())))

    def __repr__(self) -> str:
        return hide_url_secrets(super().__repr__())


class ShardkitError(_Escaped):
    """The base of all of shardkit's errors."""


class DataError(ShardkitError):
    """A dataset is damaged, or cannot be read."""


class UsageError(ShardkitError, ValueError):
    """An argument or option is wrong. The command line exits with 2."""


class ShardkitWarning(_Escaped, UserWarning):
    """Something works, but more slowly or less well than the caller probably expects."""


def warn(message: str) -> None:
    """It points at the line that called shardkit."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    outermost = max(depth for depth, file in enumerate(files) if file.startswith(_HOME))
    warnings.warn(message, ShardkitWarning, stacklevel=outermost + 2)
