"""Every failure that shardkit expects. A message names the file, the cause and the remedy."""


class ShardkitError(Exception):
    """The base of all of shardkit's errors."""


class DataError(ShardkitError):
    """A dataset is damaged, or cannot be read."""


class UsageError(ShardkitError, ValueError):
    """An argument or option is wrong. The command line exits with 2."""


class ShardkitWarning(UserWarning):
    """Something works, but more slowly or less well than the caller probably expects."""
