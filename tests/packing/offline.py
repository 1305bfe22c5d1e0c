"""Running Ray where nothing but loopback exists, so that a regression cannot reach a network."""

import functools
import subprocess

import pytest

_LOOPBACK_UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.cache
def _prefix():
    for flags in ("-n", "-rn"):
        command = ["unshare", flags, *_LOOPBACK_UP]
        try:
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
        except FileNotFoundError:
            break
    return None


def offline(command, required=False):
    """`command` in a network namespace of its own, where this machine allows one."""
    if required and not _prefix():
        pytest.skip("needs a network namespace (unshare and ip)")
    return [*(_prefix() or []), *map(str, command)]
