"""What the GPU kernels compile to on each card, and the work that their tiles do. Needs no GPU.

Exits with 1 if a kernel does not fit its card, or its machine code misses our standard.
"""

import argparse
import sys
from pathlib import Path

from tools.compiled import cuda_kernels, hopper_kernels, triton_kernels
from tools.gpusim.driver import CARDS
from varattn.backends.hopper.variants import MAX_GROUP
from varattn.cli.console import positive_int


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=CARDS, default=list(CARDS), metavar="CARD")
    parser.add_argument("--group", type=positive_int, default=4, help="query heads a key head (4)")
    parser.add_argument("--all", action="store_true", help="every row, and with all features on")
    parser.add_argument("--lengths", type=Path, help="a JSON object of named lists of lengths")
    parser.add_argument(
        "--built", type=Path, help="look only at the Hopper kernels in a CMake build"
    )
    options = parser.parse_args()
    if options.built:
        if not (built := list(hopper_kernels.by_nvcc(options.built))):
            parser.error(f"{options.built} has no Hopper kernel; build for the architecture 90a")
        return int(hopper_kernels.print_table("nvcc", built))

    failed = False
    if targets := [arch for arch in options.targets if arch in triton_kernels.TARGETS]:
        failed |= triton_kernels.print_tables(targets, options)
    if targets := [arch for arch in options.targets if arch in cuda_kernels.TARGETS]:
        failed |= cuda_kernels.print_table(targets, options.group)
    if "sm_90" in options.targets and options.group <= MAX_GROUP:
        failed |= hopper_kernels.print_nvrtc_table(options.group, options.all)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
