"""Builds the native module. It needs a C++17 compiler and nanobind, and never sees torch."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

NANOBIND = Path(nanobind.source_dir()).parent
JOBS = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
# For `make sanitize`. Python's own -fwrapv would hide signed overflow.
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
CHECKED = [*SANITIZERS, "-O1", "-g1", "-fno-wrapv", "-D_GLIBCXX_ASSERTIONS"]
IS_SANITIZED = bool(os.environ.get("SPARSECONV_SANITIZE"))


class BuildNative(build_ext):
    """Compiles the sources side by side, with nanobind's own, and with OpenMP if there is any."""

    def build_extension(self, ext: Extension) -> None:
        openmp = ["-fopenmp"] if self.has_openmp() else []
        ext.extra_compile_args += openmp
        ext.extra_link_args += openmp
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            # Added here, since `sources` may name only files of this project.
            sources = [str(NANOBIND / "src" / "nb_combined.cpp"), *sources]
            with ThreadPoolExecutor(JOBS) as pool:
                return list(pool.map(lambda path: compile_serially([path], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extension(ext)

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text("#include <omp.h>\nint probe() { return omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except (CompileError, LinkError):
                self.warn("this compiler has no OpenMP, so each kernel will start its own threads")
                return False
        return True


setup(
    cmdclass={"build_ext": BuildNative},
    ext_modules=[
        Extension(
            "sparseconv.backends._native",
            sources=sorted(str(path) for path in Path("csrc/cpu").glob("*.cpp")),
            depends=sorted(str(path) for path in Path("csrc").rglob("*.h")),
            include_dirs=[nanobind.include_dir(), str(NANOBIND / "ext" / "robin_map" / "include")],
            define_macros=[("NDEBUG", None), ("NB_COMPACT_ASSERTIONS", None)],
            extra_compile_args=[
                "-std=c++17",
                *(CHECKED if IS_SANITIZED else ["-O3", "-g0"]),
                "-ffp-contract=fast",
                "-fno-strict-aliasing",
                "-fvisibility=hidden",
                *(["-mmacosx-version-min=10.14"] if sys.platform == "darwin" else []),
            ],
            extra_link_args=[*SANITIZERS] if IS_SANITIZED else [],
            language="c++",
        )
    ],
)
