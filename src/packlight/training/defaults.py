"""What each way of training uses where the user sets nothing."""

from dataclasses import dataclass, field, replace
from typing import Any

from packlight.distill.mixing import Mix
from packlight.training.schedule import Decay

SGD, ADAMW = "torch.optim.SGD", "torch.optim.AdamW"
SGD_ARGS = {"momentum": 0.9, "weight_decay": 5e-4}
SGD_LR = 0.1
# What SGD's rate is multiplied by: for pretrained weights, where frozen normalisation cannot rescale the
# activations, and for a head that is fitted already.
PRETRAINED_SCALE, FROZEN_NORM_SCALE, FITTED_HEAD_SCALE = 0.1, 0.2, 0.01
# The rates of what Adam trains beside `optimizer`. Those of lowrank and of whole weights are relative to
# the size of the weights.
ADAM_RATES = {"gains": 0.003, "mask": 0.02, "lowrank": 0.04, "weights": 0.004}
WHOLE_PACE = 0.3  # For a baseline with stages. It trains the early layers too, which stand less.
PRETRAINED_RATIO = 0.5  # A published network keeps its answers about this far without its training images.
GENTLE_STUDENT_LR = 0.002  # For an MLP, and for a network without BatchNorm.
MLP_LOSSES = {"vid": 10.0}
# Features that were learnt for other classes are a good start and a bad goal for a student from scratch.
TRANSFER_SHARE = 0.2
SMOOTHING_UNLESS_COPYING = 0.1  # For such a student, and for an MLP. Neither can become its teacher.
PAIRED_STAGES = 3


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """`lr`, `optimizer_args` and `variance_rate` hold for `optimizer`, and not for one that replaces it."""

    epochs: int
    retrain_epochs: int
    epoch_steps: int  # The least steps of each of those epochs, so that few images still get enough.
    least_batch: int  # A batch is a hundredth of the task's images, from this to 64.
    optimizer: str
    lr: float
    optimizer_args: dict[str, Any]
    schedule: Decay
    label_smoothing: float
    adam_rates: dict[str, float] = field(default_factory=ADAM_RATES.copy)
    adapts: bool = False  # Whether tasks adapt trained features: from a fitted head, at measured rates.
    probe_step: float = ADAM_RATES["gains"]  # Those rates shrink until the gains can stand such a step.
    retrain_share: float = 0.5  # Of `lr`.
    movement: str = "crop"  # The augmentation that moves an image.
    # For a task that has a teacher:
    same_class_losses: dict[str, float] = field(default_factory=lambda: {"vid": 10.0, "kd": 4.0})
    transfer_losses: dict[str, float] = field(default_factory=lambda: {"vid": 30.0})
    mix: Mix = "none"  # Where the teacher knows the classes.
    variance_rate: float = 0.0  # Of VID's variances, over `lr`. 0 is their number of channels.


WITHOUT_A_BASE = Defaults(
    epochs=8,
    retrain_epochs=4,
    epoch_steps=20,
    least_batch=64,
    optimizer=SGD,
    lr=SGD_LR,
    optimizer_args=SGD_ARGS,
    schedule="cosine",
    label_smoothing=0.0,
)
ON_A_BASE = Defaults(
    epochs=4,
    retrain_epochs=0,
    epoch_steps=50,
    least_batch=16,
    optimizer=ADAMW,
    lr=0.001,
    optimizer_args={},
    schedule="one_cycle",
    label_smoothing=0.1,
    adapts=True,
)
# The weights that a task keeps can do all its learning, so it is pruned early.
SHARING_PRETRAINED = replace(ON_A_BASE, epochs=1, retrain_epochs=4, retrain_share=1.0)
# A head on several stages starts closer. It sees small details, which a crop could cut off.
# Everyday photos differ so much that they pass the probe at twice these rates, which ruins their features.
ON_STAGES = replace(
    ON_A_BASE,
    least_batch=8,
    movement="shift",
    adam_rates={"gains": 0.00225, "mask": 0.01, "lowrank": 0.03, "weights": 0.002},
    probe_step=0.0015,
)
STUDENT_FROM_SCRATCH = replace(
    WITHOUT_A_BASE,
    epochs=10,
    epoch_steps=250,
    least_batch=32,
    optimizer=ADAMW,
    lr=0.02,
    optimizer_args={"weight_decay": 0.05},
    schedule="one_cycle",
    same_class_losses={"vid": 100.0, "kd": 1.0},
    mix="cutmix",
    variance_rate=2.0,
)
