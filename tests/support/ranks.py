"""Runs a function on several gloo ranks, over loopback only."""

import atexit
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def _join(rank, count, store, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), count, rank)
    function(rank, count, *args)
    dist.barrier()
    dist.destroy_process_group()
    # torch keeps a group alive in default arguments and in its caches of device meshes. If one of
    # gloo's threads then frees a tensor while the interpreter shuts down, the process aborts. So a
    # rank that has passed ends before that shutdown, as a forked process does.
    atexit.register(os._exit, 0)


def run_on_ranks(function, count, folder, *args):
    mp.spawn(_join, (count, os.path.join(folder, "store"), function, args), count)
