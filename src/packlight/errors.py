"""Errors that the user can act on. The command line prints them without a traceback."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, get_args


class PacklightError(Exception):
    """A wrong setting or input. The message names the cause and, where there is one, the cure."""


class BrokenSealError(PacklightError):
    """The network of a finished task is no longer the one that was sealed."""


class DivergedError(PacklightError):
    """Training produced NaN or infinity."""

    def __init__(self, task: str) -> None:
        super().__init__(task)  # The bare argument, so that the error survives pickling between ranks.

    def __str__(self) -> str:
        return (
            f"task {self.args[0]!r} diverged: its loss or its logits are NaN or infinite. Lower --model.lr "
            "(on a base, --model.lowrank_lr and --model.norm_lr), keep --model.clip_norm at 1, or use a "
            "wider --trainer.precision. Finished tasks are safe in the run's pack, and --ckpt_path with the "
            "run's last.ckpt continues from the last sound epoch."
        )


def require(condition: object, message: str) -> None:
    """Raise `PacklightError` unless `condition` is true."""
    if not condition:
        raise PacklightError(message)


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put `subject` before the message of any `PacklightError` from the block."""
    try:
        yield
    except PacklightError as error:
        raise PacklightError(f"{subject}: {error}") from None


def refuse_empty(section: str, constructor: Callable[..., Any], values: Mapping[str, Any]) -> None:
    """Refuse None where the annotation does not allow it, as after `key:` in YAML. A switch is then off."""
    for name, parameter in inspect.signature(constructor).parameters.items():
        takes_none = parameter.annotation is bool or type(None) in get_args(parameter.annotation)
        if name in values and values[name] is None and not takes_none:
            other = (
                "" if parameter.default is parameter.empty else f", or leave it out for {parameter.default}"
            )
            raise PacklightError(f"{section}.{name} is empty. Give it a value{other}.")


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a wrong one."""
    return f"The nearest are {listing(get_close_matches(name, list(known), n=5, cutoff=0))}."


def listing(names: Iterable[object], most: int = 10) -> str:
    """Quoted names, cut short after `most`."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")
