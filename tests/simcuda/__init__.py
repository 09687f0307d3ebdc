"""Two simulated CUDA devices for a CPU build of torch. Kernels run on the CPU.

Modelled: mixed-device errors, pinned memory, and copies that finish as late as CUDA allows.
Not modelled: real kernels, timing, side streams, graphs, IPC and CUDA generators. gloo stands in
for NCCL. To use it: python -m pytest -p tests.simcuda.plugin -m cuda
"""
