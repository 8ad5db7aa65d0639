"""One loaded backbone that serves every task of a pack."""

from collections import OrderedDict

import torch
from torch import nn

from packlight.networks.state import state_of
from packlight.pack.records import Contents


class TaskSwitcher(nn.Sequential):
    """A plain network whose weights `select` rewrites in place. Get one from `Pack.switcher`.

    The pack's own tensors stay on the CPU, and a forward pass involves none of them. Do not call `select`
    while another thread runs one.
    """

    def __init__(self, last_network: nn.Module, contents: Contents) -> None:
        super().__init__(OrderedDict(last_network.named_children()))
        self._contents, self._record = contents, contents.tasks[-1]
        self.eval()

    @property
    def task(self) -> str:
        """The selected task's name."""
        return self._record.name

    @property
    def classes(self) -> list[str]:
        """The selected task's class names, in logit order."""
        return list(self._record.classes)

    @torch.no_grad()
    def select(self, task: str) -> "TaskSwitcher":
        """Become the network of `task`. Returns itself."""
        if task == self.task:
            return self
        record, head = self._contents.tasks[self._contents.number(task) - 1], self.get_submodule("head")
        for key, tensor in state_of(self.get_submodule("backbone")).items():  # One at a time, for memory.
            tensor.copy_(self._contents.seen_by(task, [key])[key])
        for name, tensor in record.head.items():
            setattr(head, name, nn.Parameter(tensor.to(getattr(head, name), copy=True)))
        head.out_features = len(record.classes)  # type: ignore[assignment]
        self._record = record
        return self
