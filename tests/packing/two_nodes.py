"""two_nodes.py SOURCE DEST: pack on a cluster on loopback, and remove a node while it works.

Prints the pack's result, with what the cluster and the driver did. Run it only with the
variables of `offline.confined`.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

PAUSE = Path(os.environ["PAUSE"])  # see TRAPS in test_ray.py

# The driver, with a count of the images that it opens.
DRIVER = """
import json, sys, shardkit
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
result = shardkit.pack(*sys.argv[1:3], ray_address=sys.argv[3], size=32, shard_size="1MB")
print(json.dumps({**result.as_dict(), "opened": sum(name.endswith(".jpg") for name in opened)}))
"""


def raylets():
    return {each for each in psutil.Process().children() if each.name() == "raylet"}


def await_busy_workers(raylet, driver):
    busy = []
    while not busy and driver.poll() is None:
        time.sleep(0.05)
        busy = [each for each in raylet.children() if os.path.exists(f"{PAUSE}-{each.pid}")]
    return busy


def main(source, dest):
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "Ray is not confined"
    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster()
    try:
        cluster.add_node(include_dashboard=False, **small)
        (head,) = raylets()
        PAUSE.touch()
        command = [sys.executable, "-c", DRIVER, source, dest, cluster.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as driver:
            # Older Rays attach a driver to any node of its machine, and it ends with that node.
            await_busy_workers(head, driver)
            second = cluster.add_node(**small)
            (raylet,) = raylets() - {head}
            busy = await_busy_workers(raylet, driver)
            cluster.remove_node(second, allow_graceful=False)
            for worker in busy:
                if worker.is_running():
                    worker.kill()
            PAUSE.unlink()
            result = json.loads(driver.communicate()[0])
        print(json.dumps({**result, "tasks_lost": len(busy)}))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
