"""Runs a Ray cluster on this machine, in its own process. Each line on stdin adds or kills a node."""

import os
import sys
from pathlib import Path

from ray.cluster_utils import Cluster

NODE_OPTIONS = {
    "num_cpus": 1,
    "num_gpus": 2,
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 80_000_000,
}

cluster = Cluster()
cluster.add_node(**NODE_OPTIONS, include_dashboard=False)
os.environ["FAKE_GPUS"] = "second:B,B"
for line in sys.stdin:
    if line == "add\n":
        cluster.add_node(**NODE_OPTIONS)
    else:
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)  # by SIGKILL
    Path("address").write_text(cluster.address)
