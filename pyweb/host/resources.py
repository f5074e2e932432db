"""Where the package's shaders and page files are."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def _folder(name: str) -> Path:
    # A wheel carries them inside the package; a checkout keeps them beside it.
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


SHADERS = _folder("shaders")
STATIC = _folder("static")
