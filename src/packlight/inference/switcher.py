"""One loaded backbone that serves every task of a pack."""

from collections import OrderedDict
from threading import Lock

import torch
from torch import nn

from packlight.networks.state import caching_layers, forget, state_of
from packlight.pack.records import Contents

_SELECTING = Lock()  # One for all switchers, since a module that held its own could not be copied or saved.


class TaskSwitcher(nn.Sequential):
    """A plain network whose weights `select` rewrites in place. Get one from `Pack.switcher`.

    The pack's own tensors stay on the CPU, and a forward pass involves none of them. Threads may call
    `select` at once, and the last one wins. Threads that want different tasks need a `Pack.predictor`.
    """

    def __init__(self, last_network: nn.Module, contents: Contents) -> None:
        super().__init__(OrderedDict(last_network.named_children()))
        self._contents, self._record = contents, contents.tasks[-1]
        self._whole = True  # False after a `select` that was interrupted.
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
        record = self._contents.task(task)
        backbone, head = self.get_submodule("backbone"), self.get_submodule("head")
        with _SELECTING:
            if self._whole and task == self.task:
                return self
            self._whole = False
            for key, tensor in state_of(backbone).items():  # One at a time, for memory.
                tensor.copy_(self._contents.seen_by(task, [key])[key])
            forget(caching_layers(backbone))
            for name, tensor in record.head.items():
                setattr(head, name, nn.Parameter(tensor.to(getattr(head, name), copy=True)))
            head.out_features = len(record.classes)  # type: ignore[assignment]
            self._record, self._whole = record, True
        return self
