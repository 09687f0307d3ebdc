"""Builds the C extension where there is a compiler. pyproject.toml has everything else."""

from setuptools import Extension, setup

setup(
    ext_modules=[Extension("tdict._arrays._kernels", ["tdict/_arrays/_kernels.c"], optional=True)]
)
