"""`configs`: the configs that come with packlight."""

from argparse import Namespace

from packlight.runs.settings import shipped_config, shipped_configs


def configs(options: Namespace) -> None:
    """List the shipped configs with their opening comment, or print one."""
    if options.name is None:
        for name, file in shipped_configs().items():
            print(f"{name:26}{file.read_text('utf-8').splitlines()[0].removeprefix('# ')}")
    else:
        file = shipped_config(options.name, f"no shipped config is called {options.name!r}.")
        print(file.read_text("utf-8"), end="")
