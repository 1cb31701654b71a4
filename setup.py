"""Build the C++ kernels. Everything else is declared in pyproject.toml."""

import sys
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# On Linux, OpenMP shares torch's thread pool. On macOS, a second OpenMP runtime aborts.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
FLAGS = [
    "-O3",
    "-fno-wrapv",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fopenmp-simd",
]


def family(folder: Path) -> Pybind11Extension:
    """A folder of csrc/ with bindings is a module. Its body.h is built for each instruction set."""
    targets = glob("csrc/targets/*.cpp") if (folder / "body.h").exists() else []
    return Pybind11Extension(
        f"fastproto.kernels.cpp._{folder.name}",
        sorted([*glob(f"{folder}/*.cpp"), *targets]),
        include_dirs=[str(folder)],
        depends=sorted(glob("csrc/**/*.h", recursive=True)),
        cxx_std=17,
        extra_compile_args=[*FLAGS, *OPENMP],
        extra_link_args=OPENMP,
    )


ParallelCompile().install()
setup(ext_modules=[family(path.parent) for path in sorted(Path("csrc").glob("*/bindings.cpp"))])
