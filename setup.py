"""Builds the CPU kernel with CMake and ninja. The package still installs where that fails."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent
REQUIRE_NATIVE = os.environ.get("VARATTN_REQUIRE_NATIVE") or "0"
if REQUIRE_NATIVE not in ("0", "1"):
    sys.exit(f"VARATTN_REQUIRE_NATIVE is {REQUIRE_NATIVE!r}; it must be 0 or 1")


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        folder = Path(self.build_temp).resolve() / "cmake"
        target = Path(self.get_ext_fullpath(ext.name))
        # An earlier build's cache names tools in a build environment that pip has since removed.
        shutil.rmtree(folder, ignore_errors=True)
        target.unlink(missing_ok=True)
        configure = [
            *("cmake", "-S", str(ROOT), "-B", str(folder), "-G", "Ninja"),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        try:
            subprocess.run(configure, check=True)
            subprocess.run(["cmake", "--build", str(folder)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            # setuptools turns this into a warning when the extension is optional.
            raise CompileError(f"varattn's CPU kernel did not build: {error}") from error
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / target.name, target)


class BuildPython(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # `import torch` fails if it cannot import the hook, and a checkout may be moved.
            shutil.copy(
                ROOT / "_varattn_hook.py", self.get_finalized_command("install").install_lib
            )
        else:
            # NVRTC compiles these on the user's machine. An editable install reads the checkout's.
            target = Path(self.build_lib) / "varattn" / "csrc"
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(ROOT / "csrc", target, ignore=shutil.ignore_patterns("cpu", "*.txt"))


setup(
    ext_modules=[Extension("varattn._cpu", sources=[], optional=REQUIRE_NATIVE == "0")],
    cmdclass={"build_ext": CMakeBuild, "build_py": BuildPython},
)
