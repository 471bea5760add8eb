"""Installs each fine-tuning framework, pinned, in an environment of its own, and runs its checks.

varattn and its stand-in for flash-attn go in as wheels. uv shares one copy of torch among them all.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_PYTHON, _COMMON = "3.12", ("torch==2.14.1", "pytest")  # Axolotl needs this Python


class Framework(NamedTuple):
    packages: tuple[str, ...]
    stand_in: bool = False
    without_dependencies: tuple[str, ...] = ()


# Each has a file tests/frameworks/check_NAME.py.
FRAMEWORKS = {
    "axolotl": Framework(("axolotl==0.21.0",)),
    "unsloth": Framework(("unsloth==2026.10.9", "unsloth-zoo==2026.12.13", "transformers==5.17.0")),
    "llamafactory": Framework(("llamafactory==0.9.5", "transformers==5.5.4"), True),
    "swift": Framework(("ms-swift==4.6.0", "transformers==5.17.0"), True),
    "verl": Framework(("verl==0.9.1", "transformers==5.10.4")),
    # OpenRLHF requires the real flash-attn, which does not build without a GPU.
    "openrlhf": Framework(
        ("transformers==5.15.0", "deepspeed==0.19.6", "peft", "pylatexenc", "setuptools"),
        True,
        ("openrlhf==0.11.2",),
    ),
    "deepspeed": Framework(
        ("deepspeed==0.20.3", "accelerate==1.16.0", "transformers==5.27.1", "setuptools")
    ),
    # From 0.0.36 its attention is in mslk, of which PyPI has no build.
    "xformers": Framework(("xformers==0.0.35",), True),
    "diffusers": Framework(("diffusers==0.44.0",), True, ("flash-attn-4==4.0.0b43",)),
    # ring-flash-attn imports a name that transformers 5 lacks.
    "ring": Framework(("ring-flash-attn==0.1.8", "transformers==4.57.6"), True),
}


def _uv(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


def _passes(name: str, folder: Path, varattn: Path, stand_in: Path) -> bool:
    framework, python = FRAMEWORKS[name], folder / "bin" / "python"
    _uv("venv", "--clear", "--python", _PYTHON, folder)
    install = ("pip", "install", "--python", python)
    _uv(*install, *_COMMON, *framework.packages, varattn, *[stand_in] * framework.stand_in)
    if framework.without_dependencies:
        _uv(*install, "--no-deps", *framework.without_dependencies)
    checks = ROOT / "tests" / "frameworks"
    command: list[str | Path] = [
        python,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        checks / f"check_{name}.py",
    ]
    return subprocess.run(command, cwd=folder).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.frameworks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(FRAMEWORKS)} (all)")
    names = parser.parse_args().names or list(FRAMEWORKS)
    if unknown := set(names) - FRAMEWORKS.keys():
        parser.error(f"there is no framework {', '.join(sorted(unknown))}")
    folder, wheels = ROOT / "build" / "frameworks", list[Path]()
    for name, source in (("varattn", ROOT), ("stand_in", ROOT / "stand_in")):
        out = folder / "wheels" / name
        _uv("build", "--wheel", "--clear", "--python", _PYTHON, "--out-dir", out, source)
        wheels += out.glob("*.whl")
    failed = []
    for name in names:
        print(f"== {name}", flush=True)
        if not _passes(name, folder / name, *wheels):
            failed.append(name)
    print(f"Failed: {', '.join(failed)}" if failed else "Every framework passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
