"""Two simulated CUDA devices for a CPU build of torch. Kernels run on the CPU.

Modelled: mixed-device errors, pinned memory, copies that finish as late as CUDA allows, and memory
that is freed while another stream may be using it. Not modelled: real kernels, timing, the order of
kernels between streams, graphs, IPC and CUDA generators. gloo stands in for NCCL.

To use it: python -m pytest -p tests.simcuda.plugin -m cuda
"""
