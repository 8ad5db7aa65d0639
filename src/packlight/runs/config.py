"""A run's config: every setting, checked, and the module, the data and the trainer that it describes."""

import inspect
import json
import logging
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import packlight
from packlight.data.datamodule import TaskData
from packlight.data.tasks import DEFAULT_ROOT
from packlight.errors import PacklightError, listing, nearest, require
from packlight.files import user_path
from packlight.runs.settings import FOLDER, Setting, flattened
from packlight.runs.trainer_cli import TrainerCLI
from packlight.runs.values import checked, clear_errors, has_object, item_type, parameters_of, plain
from packlight.training.module import TaskModule
from packlight.training.teacher import names_a_pack
from packlight.yaml_text import parse_yaml

log = logging.getLogger(__name__)

DEFAULT_METHOD = "packlight.PackNetTask"
_TOP_LEVEL = ("seed_everything", "model", "ckpt_path")


class Config:
    """The settings of one run, with a default for each that is not given.

    `model` and `data` are the arguments of `method` and of `TaskData`. `trainer` has those of Lightning's
    `Trainer`, with callbacks and the like still as class paths.
    """

    def __init__(self, settings: Iterable[Setting]) -> None:
        flat = flattened(settings)
        for name, _ in flat:
            if name not in _TOP_LEVEL and not name.startswith(("model.", "data.", "trainer.")):
                raise PacklightError(f"there is no setting {name!r}. {nearest(name, setting_names())}")
        last = dict(flat)
        seed = last.get("seed_everything")
        self.seed = 0 if seed is None else checked("seed_everything", seed, bool | int)
        self.checkpoint = checked("ckpt_path", last.get("ckpt_path"), str | None)
        self.folder = checked(FOLDER, last.get(FOLDER), str | None)
        self.method = method_class(last.get("model", DEFAULT_METHOD))
        self.model, self._written = _arguments("model", self.method, _for_method(flat, self.method))
        self.data = _arguments("data", TaskData, flat)[0]
        self._read_trainer([one for one in flat if one[0].startswith("trainer.") and one[0] != FOLDER])
        lost = [key for own in (self.model, self.data, self._objects) for key in own if has_object(own[key])]
        require(not lost, f"{listing(lost)} had Python objects. Give them to packlight.fit again.")

    def _read_trainer(self, settings: list[Setting]) -> None:
        flags, self._objects = list[str](), dict[str, Any]()
        for name, value in settings:
            self._objects.pop(key := name.removeprefix("trainer."), None)
            if key.partition(".")[0].rstrip("+") not in parameters_of(Trainer):
                raise PacklightError(f"there is no setting {name!r}. {nearest(name, setting_names())}")
            if has_object(plain(value)):
                self._objects[key] = value
            else:
                value = plain(value)
                flags.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
        with clear_errors():
            self._cli = TrainerCLI(flags)
        self.trainer = self._cli.config.trainer

    def trainer_setting(self, name: str) -> Any:
        """A setting of the trainer, also where it is a Python object."""
        return self._objects.get(name, self.trainer[name])

    def as_dict(self) -> dict[str, Any]:
        """All settings as plain values, which give the same run in the same working folder."""
        trainer = self._cli.as_dict()
        return {
            "seed_everything": self.seed,
            "trainer": {**trainer, **plain(self._objects), "default_root_dir": self.folder},
            "model": {"class_path": import_path(self.method), "init_args": deepcopy(self._written)},
            "data": plain(self.data),
        }

    def portable(self) -> dict[str, Any]:
        """The config as a run keeps it. It works from any folder, and does not name the run's own."""
        config = self.as_dict()
        data, arguments = config["data"], config["model"]["init_args"]
        config["trainer"]["default_root_dir"] = None
        on_disk = [one for one in data["tasks"] or [] if one["source"] != "digits" and not one.get("train")]
        if on_disk:  # Only the common root becomes absolute, so that data.root can follow moved data.
            for task in on_disk if data["root"] is None else ():
                task["root"] = task["root"] or DEFAULT_ROOT
            data["root"] = str(user_path(data["root"] or "."))
        if arguments.get("pack"):
            arguments["pack"] = str(user_path(arguments["pack"]))
        if (first := arguments.get("pretrained_task")) and first.get("images"):
            first["images"] = str(user_path(first["images"]))
        for taught in (arguments, *(arguments.get("teachers") or [])):
            if "teacher" in taught and not has_object(taught["teacher"]) and names_a_pack(taught["teacher"]):
                taught["teacher"] = str(user_path(taught["teacher"]))
        return config

    def require_plain(self, user: str, in_this_process: bool = False) -> None:
        """Refuse what a config file cannot hold. Only this process can import a class from its `__main__`."""
        path = import_path(self.method)
        require(
            not has_object(self.as_dict())
            and (in_this_process or not path.startswith("__main__."))
            and "<" not in path,
            f"{user} read settings from files, which cannot hold Python objects. Give import paths.",
        )

    def build_data(self) -> TaskData:
        with _refusing():
            return TaskData(**self.data)

    def build_module(self, **changes: Any) -> TaskModule:
        with _refusing():
            return self.method(**self.model | changes)

    def build_trainer(self, **changes: Any) -> Trainer:
        # As when SLURM was given --ntasks without --ntasks-per-node.
        with _refusing(RuntimeError, TypeError):
            return self._cli.build(**self._objects | changes)


@contextmanager
def _refusing(*also: type[Exception]) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = (ValueError, MisconfigurationException, *also)
    try:
        yield
    except faults as error:
        raise PacklightError(" ".join(str(error).split())) from error


def method_class(given: Any) -> Any:
    """A method's class, from itself, its import path, or the name of one of packlight's."""
    found = given
    if isinstance(given, str):
        try:
            found = pkgutil.resolve_name(given if "." in given else f"packlight.{given}")
        except (ImportError, AttributeError, ValueError) as error:
            raise PacklightError(f"cannot import the method {given!r}: {error}.") from None
    require(
        isinstance(found, type) and issubclass(found, TaskModule),
        f"the method {given!r:.200} is not a subclass of packlight.TaskModule.",
    )
    return found


def import_path(method: type) -> str:
    """The path by which a config names a method. packlight's own have a short one."""
    is_ours = method.__module__.startswith("packlight.")
    return f"{'packlight' if is_ours else method.__module__}.{method.__qualname__}"


def setting_names(method: type | None = None) -> list[str]:
    """The full name of every setting that a run of this method takes."""
    sections = {"model": method or packlight.PackNetTask, "data": TaskData, "trainer": Trainer}
    return [*_TOP_LEVEL, *(f"{name}.{key}" for name, kind in sections.items() for key in parameters_of(kind))]


def _for_method(settings: list[Setting], method: type) -> Iterator[Setting]:
    """The settings, without those that only a method had which was replaced later."""
    named, dropped = DEFAULT_METHOD, set()
    for name, value in settings:
        named = value if name == "model" else named
        key = name.removeprefix("model.").partition(".")[0].rstrip("+")
        if name.startswith("model.") and key not in parameters_of(method):
            with suppress(PacklightError):
                if key in parameters_of(method_class(named)):
                    dropped |= set() if value is None else {key}
                    continue
        yield name, value
    for key in sorted(dropped):
        log.warning("Ignoring model.%s, because %s has no such setting.", key, method.__name__)


def _arguments(
    section: str, kind: type, settings: Iterable[Setting]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments of a section's class, and the same as a config holds them."""
    parameters, given = parameters_of(kind), dict[str, Any]()
    values = {key: usual for key, (_, usual) in parameters.items() if not has_object(plain(usual))}
    for name, value in (one for one in settings if one[0].startswith(f"{section}.")):
        key, _, inner = name.removeprefix(f"{section}.").removesuffix("+").partition(".")
        if key not in parameters:
            known = setting_names(kind if section == "model" else None)
            raise PacklightError(f"{kind.__name__} has no setting {key!r}. {nearest(name, known)}")
        if inner and item_type(parameters[key][0]):  # As in --data.tasks.per_class 5, for the last entry
            *earlier, last = plain(values.get(key) or [{}])
            require(isinstance(last, dict), f"give {section}.{key} whole, and not {name}.")
            value = [*earlier, {**last, inner: value}]
        elif inner:  # As in --model.optimizer_args.momentum 0.8
            require(isinstance(values.get(key) or {}, dict), f"give {section}.{key} whole, and not {name}.")
            value = {**(values.get(key) or {}), inner: value}
        elif name.endswith("+"):  # As in --data.tasks+ '{name: cars, root: cars}'
            value = parse_yaml(value, name, key) if isinstance(value, str) else value
            before = values.get(key) or []
            value = [one for part in (before, value) for one in (part if isinstance(part, list) else [part])]
        given[key], values[key] = value, checked(f"{section}.{key}", value, parameters[key][0])
    for key in parameters.keys() - values.keys():
        require(parameters[key][1] is not inspect.Parameter.empty, f"{kind.__name__} needs {section}.{key}.")
    values = {key: values[key] for key in parameters if key in values}
    written = plain(values)
    # An object that was built from a class path is kept as that path.
    paths = {key: plain(given[key]) for key in given if has_object(written[key])}
    return values, written | {key: path for key, path in paths.items() if not has_object(path)}
