"""late_node.py FOLDER: pack FOLDER/source twice on a cluster on loopback that starts with no CPUs.

The first driver only stands in FOLDER/checkout, and the second imports shardkit from there.
Prints the first line that the first wrote to standard error, and all that the second did.
Run it only with the variables of `offline.confined`.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from ray.cluster_utils import Cluster


def main(folder):
    def driver(dest, **options):
        command = [sys.executable, "-P", "-m", "shardkit", "pack", f"{folder}/source", dest]
        command += ["--size=32", "--quiet", f"--ray-address={cluster.address}"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)

    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "Ray is not confined"
    cluster, checkout = Cluster(), f"{folder}/checkout"
    try:
        cluster.add_node(include_dashboard=False, num_cpus=0, object_store_memory=100 << 20)
        with driver(f"{folder}/beside", cwd=checkout) as beside:
            patience = threading.Timer(90, beside.kill)
            patience.start()
            first = beside.stderr.readline()
            patience.cancel()
            cluster.add_node(num_cpus=1, object_store_memory=100 << 20)
            print(beside.stderr.read(), file=sys.stderr)
        with driver(f"{folder}/other", env=os.environ | {"PYTHONPATH": checkout}) as other:
            print(json.dumps([first, other.stderr.read()]))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as os.environ["RAY_TMPDIR"]:
        main(sys.argv[1])
