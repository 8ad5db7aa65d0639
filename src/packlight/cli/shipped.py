"""The configs that come with packlight."""

from argparse import Namespace
from pathlib import Path

from packlight.errors import nearest, require

_PACKAGE = Path(__file__).parent.parent


def shipped_configs() -> dict[str, Path]:
    """By name. A wheel holds them inside the package, and a checkout beside `src`."""
    folder = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def shipped_name(given: str) -> str:
    """NAME from NAME, NAME.yaml or configs/NAME.yaml, so that the docs' commands work outside a checkout."""
    return given.removeprefix("configs/").removesuffix(".yaml")


def configs(options: Namespace) -> int:
    """List the shipped configs with their opening comment, or print one."""
    shipped = shipped_configs()
    if options.name is None:
        for name, file in shipped.items():
            print(f"{name:26}{file.read_text('utf-8').splitlines()[0].removeprefix('# ')}")
        return 0
    name = shipped_name(options.name)
    require(name in shipped, f"no shipped config is called {name!r}. {nearest(name, shipped)}")
    print(shipped[name].read_text("utf-8"), end="")
    return 0
