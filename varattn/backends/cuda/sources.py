"""Where the CUDA kernels' sources are. A wheel has them in the package, a checkout beside it."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[2]


def paths() -> dict[str, Path]:
    """By the name that includes them."""
    root = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
    found = {path.name: path for path in root.glob("*.h")}
    found |= {x.relative_to(root / "cuda").as_posix(): x for x in root.glob("cuda/**/*.cu*")}
    return dict(sorted(found.items()))
