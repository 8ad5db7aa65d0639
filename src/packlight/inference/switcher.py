"""One loaded backbone that serves every task of a pack."""

from collections import OrderedDict
from dataclasses import replace

import torch
from torch import nn

from packlight.errors import listing, require
from packlight.networks.state import assign, state_of
from packlight.pack.records import Contents


class TaskSwitcher(nn.Sequential):
    """A plain network whose weights `select` rewrites in place. Get one from `Pack.switcher`.

    Each weight is held once: in the network, or set aside while the selected task must not see it. A
    forward pass involves no mask. Do not call `select` while another thread runs one.
    """

    def __init__(self, last_network: nn.Module, contents: Contents) -> None:
        super().__init__(OrderedDict(last_network.named_children()))
        self._contents = replace(contents, weights={})  # So that the pack's copy of them can be freed.
        self._tasks = {task.name: task for task in contents.tasks}
        last = len(contents.tasks)
        self._set_aside = {key: w[contents.hidden_from(last, key)] for key, w in contents.weights.items()}
        self.task = contents.tasks[-1].name
        self.eval()

    @property
    def classes(self) -> list[str]:
        """The selected task's class names, in logit order."""
        return list(self._tasks[self.task].classes)

    @torch.no_grad()
    def select(self, task: str) -> "TaskSwitcher":
        """Become the network of `task`. Returns itself."""
        names = list(self._tasks)
        require(task in names, f"the pack has no task {task!r}. It has {listing(names, 50)}.")
        if task == self.task:
            return self
        backbone, head = self.get_submodule("backbone"), self.get_submodule("head")
        before, after, weights = names.index(self.task) + 1, names.index(task) + 1, state_of(backbone)
        for key, set_aside in self._set_aside.items():
            weight = weights[key]
            was, now = (self._contents.hidden_from(n, key).to(weight.device) for n in (before, after))
            weight.masked_scatter_(was, set_aside.to(weight))
            self._set_aside[key] = weight[now]
            weight.masked_fill_(now, 0)
        assign(backbone, self._contents.shared | self._tasks[task].state)
        for name, tensor in self._tasks[task].head.items():
            setattr(head, name, nn.Parameter(tensor.to(getattr(head, name), copy=True)))
        head.out_features = len(self._tasks[task].classes)  # type: ignore[assignment]
        self.task = task
        return self
