"""Runs a command in a network namespace that has only loopback.

python -m tests.support.loopback COMMAND

By default Ray opens a socket toward a public address to learn its own, reports usage, and probes
for cloud accelerators. In here it can reach none of those.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from functools import cache

SIOCSIFFLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49
PREFIX = ["unshare", "--map-root-user", "--net", sys.executable, __file__, "--inside"]
RAY_SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@cache
def is_available():
    try:
        return subprocess.run([*PREFIX, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def start_ray():
    import ray

    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1")


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp(PREFIX[0], [*PREFIX, *sys.argv[1:]])
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
    os.execvpe(sys.argv[2], sys.argv[2:], os.environ | RAY_SETTINGS)
