"""Any `torch.optim` class from its name, with defaults that train."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from packlight.errors import PacklightError, nearest, require
from packlight.training.schedule import Phase


def full_name(name: str) -> str:
    """The import path of an optimiser, which may be given by its bare name in `torch.optim`."""
    return name if "." in name else f"torch.optim.{name}"


def optimizer_class(name: str) -> type[Optimizer]:
    """The class for an import path, or for a bare name in `torch.optim`."""
    try:
        found = pkgutil.resolve_name(full_name(name))
    except (ImportError, AttributeError, ValueError):
        found = None
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        known = [f"torch.optim.{known}" for known in torch.optim.__all__ if known[0].isupper()]
        raise PacklightError(f"unknown optimizer {name!r}. {nearest(name, known)}")
    require(
        not issubclass(found, torch.optim.SparseAdam),
        "SparseAdam takes only sparse gradients, and an image network's are dense: use torch.optim.Adam.",
    )
    return found


def declared_lr(name: str) -> float:
    """The default rate of the optimiser's class."""
    declared = inspect.signature(optimizer_class(name)).parameters.get("lr")
    return declared.default if declared and isinstance(declared.default, int | float) else 1e-3


def needs_contiguous(name: str) -> bool:
    """Whether the optimiser views tensors as flat, which the channels-last layout does not allow."""
    return issubclass(optimizer_class(name), (torch.optim.LBFGS, torch.optim.Muon))


def build_optimizer(
    phase: Phase, parameters: list[nn.Parameter], special: Sequence[dict[str, Any]] = ()
) -> Optimizer:
    """A fresh optimiser for a phase. The parameters in a `special` group get its settings."""
    kind = optimizer_class(phase.optimizer)
    args = {**phase.optimizer_args, "lr": phase.lr}
    if issubclass(kind, torch.optim.Adam):
        args.setdefault("eps", _epsilon(parameters))
    if _fuses(kind, args, parameters):
        args["fused"] = True
    groups: list[dict[str, Any]] = [{"params": parameters}]
    if special and not issubclass(kind, torch.optim.LBFGS):  # LBFGS takes one group, and has no decay.
        apart = {id(parameter) for group in special for parameter in group["params"]}
        groups = [{"params": [p for p in parameters if id(p) not in apart]}, *special]
    try:
        optimizer = _MuonWithAdamW(groups, args) if kind is torch.optim.Muon else kind(groups, **args)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PacklightError(f"optimizer_args do not suit {phase.optimizer}: {error}") from None
    if kind is torch.optim.SGD and args.get("fused") and args.get("momentum") and not args.get("dampening"):
        for parameter in parameters:  # Fused SGD fails on a parameter whose first gradient comes late.
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def optimizer_with_adam(
    phase: Phase, parameters: list[nn.Parameter], special: list[dict[str, Any]], adam: list[dict[str, Any]]
) -> Optimizer:
    """Like `build_optimizer`, but the parameters in the `adam` groups go to Adam, at their `own_lr`."""
    groups = [group for group in adam if group["params"]]
    apart = {id(parameter) for group in groups for parameter in group["params"]}
    optimizer = build_optimizer(phase, [p for p in parameters if id(p) not in apart], special)
    return WithAdam(optimizer, groups) if groups else optimizer


def unscale_gradients(optimizer: Optimizer, scaler: Any) -> None:
    """Under `16-mixed`, Lightning leaves the gradients of a fused optimiser multiplied by the loss scale."""
    if scaler and _unscales_itself(optimizer):
        scaler.unscale_(optimizer)


def _unscales_itself(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def clip_gradients(optimizer: Optimizer, norm: float) -> None:
    """Clip Adam's groups apart, or their gradients would shrink the steps of all the rest."""
    rest = [p for group in optimizer.param_groups if "own_lr" not in group for p in group["params"]]
    for part in (rest, *(group["params"] for group in optimizer.param_groups if "own_lr" in group)):
        nn.utils.clip_grad_norm_(part, norm)


def _epsilon(parameters: list[nn.Parameter]) -> float:
    """Adam's usual one is 0 in float16."""
    return 1e-4 if any(parameter.dtype == torch.float16 for parameter in parameters) else 1e-8


def _fuses(kind: type[Optimizer], args: dict[str, Any], parameters: list[nn.Parameter]) -> bool:
    """Whether to ask for the one-pass kernel."""
    return (
        kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
        and not args.keys() & {"fused", "foreach", "differentiable", "dampening"}
        and all((p.is_cpu or p.is_cuda) and p.dtype == torch.float32 for p in parameters)
    )


class _InParts(Optimizer):
    """Several optimisers that Lightning steps, saves and loads as one."""

    _parts: list[Optimizer]

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self._parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self._parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)


class WithAdam(_InParts):
    """A phase's optimiser, and beside it Adam for the groups that have an `own_lr`."""

    def __init__(self, main: Optimizer, groups: list[dict[str, Any]]) -> None:
        parameters = [parameter for group in groups for parameter in group["params"]]
        fused = _fuses(torch.optim.Adam, {}, parameters) or None
        adam = torch.optim.Adam(groups, eps=_epsilon(parameters), fused=fused)
        super().__init__([*main.param_groups, *adam.param_groups], {})  # The same dicts, not copies.
        self._parts = [main, adam]
        self._rates: list[dict[str, Any]] = [{k: g[k] for k in ("name", "own_lr") if k in g} for g in groups]
        # Then a scaler leaves it to the kernels to skip a step, and need not wait for the device.
        self._step_supports_amp_scaling = all(map(_unscales_itself, self._parts))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        main, adam = self._parts
        for part in self._parts:  # A scaler hands these over as attributes.
            vars(part).update({name: getattr(self, name, None) for name in ("grad_scale", "found_inf")})
        loss = main.step(closure)
        adam.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        main, adam = self._parts
        self.param_groups = [*main.param_groups, *adam.param_groups]
        for group, rate in zip(adam.param_groups, self._rates, strict=True):
            group.update(rate)  # Like any rate, it may change on resuming.


class _MuonWithAdamW(_InParts):
    """Muon takes only matrices. Kernels are shown to it as matrices, and vectors go to AdamW."""

    def __init__(self, groups: list[dict[str, Any]], args: dict[str, Any]) -> None:
        super().__init__(groups, {"lr": args["lr"]})
        self._views = {p: p.detach().view(len(p), -1) for g in groups for p in g["params"] if p.ndim > 1}
        vectors = [{**group, "params": [p for p in group["params"] if p.ndim <= 1]} for group in groups]
        self._parts = [torch.optim.Muon(list(self._views.values()), **args), torch.optim.AdamW(vectors)]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for parameter, view in self._views.items():
            view.grad = None if parameter.grad is None else parameter.grad.view_as(view)
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = self.param_groups[0]["lr"] * group.get("lr_factor", 1)
            part.step()
        return loss
