"""A process group that runs on gloo, and refuses host tensors as NCCL does."""

import torch
import torch.distributed as dist


def _through_host(collective):
    def run(*args):
        copies = []

        def to_host(value):
            if isinstance(value, list):
                return [to_host(item) for item in value]
            if not torch.is_tensor(value):
                return value
            if not value.is_cuda:
                raise RuntimeError("No backend type associated with device type cpu")
            copies.append((value, value.cpu()))
            return copies[-1][1]

        result = collective(*map(to_host, args))
        for on_device, on_host in copies:
            on_device.copy_(on_host)
        return result

    return run


def install():
    init = dist.init_process_group

    def init_on_gloo(backend=None, *args, **kwargs):
        dist.get_backend = lambda group=None: backend or "undefined"
        init("gloo", *args, **kwargs)

    dist.init_process_group = init_on_gloo
    dist.is_nccl_available = lambda: True
    dist.get_backend_config = lambda group=None: "cuda:nccl"
    for name in ("broadcast", "all_gather", "all_reduce", "scatter", "send", "recv"):
        setattr(dist, name, _through_host(getattr(dist, name)))
