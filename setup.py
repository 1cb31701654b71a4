"""Build the C++ kernels. Everything else is declared in pyproject.toml."""

import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# On Linux, OpenMP shares torch's thread pool. On macOS, a second OpenMP runtime aborts.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []

ParallelCompile().install()
setup(
    ext_modules=[
        Pybind11Extension(
            "fastproto._native",
            sorted(glob("csrc/**/*.cpp", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            cxx_std=17,
            extra_compile_args=[
                "-O3",
                "-fno-wrapv",
                "-ffp-contract=fast",
                "-fno-math-errno",
                "-fno-trapping-math",
                "-fopenmp-simd",
                *OPENMP,
            ],
            extra_link_args=OPENMP,
        )
    ]
)
