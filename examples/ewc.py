"""Elastic weight consolidation (Kirkpatrick et al., 2017): `packlight fit --model examples.ewc.EWC`."""

from typing import Any

import torch

import packlight
from packlight.networks.state import evaluating


class Consolidation(packlight.Part):
    """Pulls each weight back to where the last task left it, as hard as its Fisher information says."""

    def __init__(self, multihead: packlight.Multihead, strength: float) -> None:
        self.net, self.strength = multihead, strength
        self.weights = [weight for weight in multihead.backbone.parameters() if weight.requires_grad]
        self.kept: dict[str, torch.Tensor] = {}

    def on_task_end(self, module: Any, task: str) -> None:
        images = torch.cat([*self.trainer.datamodule.sample_images([task], "train", self.net.device)])
        fisher = self.kept.get("fisher", torch.zeros(())).to(self.net.device)
        with evaluating(self.net.backbone), torch.enable_grad():
            for image in images.split(1):
                likelihood = self.net.logits(image, task).log_softmax(1).max()
                gradients = torch.autograd.grad(likelihood, self.weights, materialize_grads=True)
                fisher = fisher + torch.cat([g.flatten() for g in gradients]).square() / len(images)
        self.kept = {"fisher": fisher, "anchor": torch.cat([w.detach().flatten() for w in self.weights])}

    def adds_loss(self) -> bool:
        return bool(self.kept)

    def added_loss(self, step: packlight.Step) -> packlight.AddedLoss:
        fisher, anchor = (self.kept[key].to(self.net.device) for key in ("fisher", "anchor"))
        penalty = fisher @ (torch.cat([weight.flatten() for weight in self.weights]) - anchor).square() / 2
        return packlight.AddedLoss(self.strength * penalty, {"penalty": penalty})

    def save(self) -> dict[str, Any]:
        return {"ewc": self.kept}

    def load(self, saved: dict[str, Any]) -> None:
        self.kept = saved["ewc"]


class EWC(packlight.TaskModule):
    def __init__(self, *, strength: float = 100.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strength = strength

    def method_callbacks(self) -> list[packlight.Part]:
        return [Consolidation(self.multihead, self.strength)]
