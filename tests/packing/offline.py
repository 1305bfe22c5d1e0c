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


def confined(home):
    """The variables that keep a test's own Ray on loopback, with `home` as its home folder."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks cloud metadata addresses
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # a cluster reports even so
        "RAY_worker_niceness": "0",
    }


def offline(command, required=False):
    """`command` in a network namespace of its own, where this machine allows one."""
    if required and not _prefix():
        pytest.skip("needs a network namespace (unshare and ip)")
    return [*(_prefix() or []), *map(str, command)]
