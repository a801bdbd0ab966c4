"""Ray clusters on this machine that listen on loopback and contact nothing else."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

# Without the first, Ray listens on this machine's outward address. Clients of the cluster need it too.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# A head that ray.init did not start tells Ray's usage server that usage stats are off, unless it has no URL for it.
LOOPBACK_ONLY["RAY_USAGE_STATS_REPORT_URL"] = ""
os.environ.update(LOOPBACK_ONLY)  # as tests are collected: Ray reads it once, when any test first imports it
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

HEAD = """
import sys, ray
cluster = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 * 2**20,
                   log_to_driver=False, _temp_dir=sys.argv[1])
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""

# Ray's own way to put several nodes on one machine. A line on standard input kills the second.
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
node = dict(num_cpus=1, num_gpus=0, object_store_memory=80 * 2**20, include_dashboard=False)
cluster = Cluster(initialize_head=True, head_node_args=node)
second = cluster.add_node(**node)
print(cluster.address, flush=True)
if sys.stdin.readline():
    cluster.remove_node(second, allow_graceful=False)
    sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def local_ray():
    """One node with two CPUs. Yields the cluster's address and the folder of its logs."""
    with _cluster(HEAD) as (address, home, _):
        yield address, home


@contextmanager
def two_local_nodes():
    """Each has one CPU. Yields the cluster's address, and a function that kills the node which is not the head."""
    with _cluster(TWO_NODES) as (address, _, orders):
        yield address, lambda: os.write(orders.fileno(), b"\n")


@contextmanager
def _cluster(program):
    """Its nodes have none of this process's keys."""
    with tempfile.TemporaryDirectory(prefix="ray") as home, patch.dict(os.environ, TOKEN):
        pytest.importorskip("ray")
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER

        assert not ENABLE_RAY_CLUSTER, "Ray was imported before LOOPBACK_ONLY was set, so it would leave loopback."
        # A head that finds no such file asks the clouds' metadata services where it runs, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {"PATH": os.environ["PATH"], "HOME": home, "RAY_TMPDIR": home, **LOOPBACK_ONLY, **TOKEN}
        command = [sys.executable, "-c", program, home]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
            address = head.stdout.readline().decode().strip()
            assert address.startswith("127.0.0.1:"), address
            yield address, Path(home), head.stdin
