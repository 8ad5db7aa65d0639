"""The same jobs in Avalanche and torchdistill, which the `bench` extra installs."""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from loops import SGD, Case, image_folder
from timing import DEVICE

from packlight.networks.taps import Survey


def avalanche_sequence(
    case: Case, root: Path, tasks: int, epochs: int, retrain_epochs: int
) -> Callable[[int], None]:
    """A function of the number of loader workers that packs the tasks, and scores each when it ends."""
    warnings.filterwarnings("ignore", module="avalanche|qpsolvers")
    from avalanche.benchmarks import nc_benchmark
    from avalanche.evaluation.metrics import accuracy_metrics
    from avalanche.models.packnet import PackNetModel
    from avalanche.training.plugins import EvaluationPlugin
    from avalanche.training.supervised import PackNet

    def run(workers: int) -> None:
        streams = nc_benchmark(
            *([image_folder(case, root, split) for _ in range(tasks)] for split in ("train", "val")),
            n_experiences=tasks,
            task_labels=True,
            shuffle=False,
            class_ids_from_zero_in_each_exp=True,
            one_dataset_per_exp=True,
        )
        model = PackNetModel(case.network())
        strategy = PackNet(
            model=model,
            optimizer=torch.optim.SGD(model.parameters(), **SGD),
            post_prune_epochs=retrain_epochs,
            prune_proportion=0.5,
            train_epochs=epochs + retrain_epochs,
            train_mb_size=case.batch,
            device=DEVICE,
            evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[]),
        )
        for training, validation in zip(streams.train_stream, streams.test_stream, strict=True):
            strategy.train(training, num_workers=workers)
            strategy.eval(validation, num_workers=workers)

    return run


def torchdistill_step(case: Case, layers: Sequence[str]) -> Callable[[], None]:
    """A step on a resident batch with packlight's default terms: labels, KD, and VID on these layers."""
    from torchdistill.core.distillation import get_distillation_box

    logging.getLogger("torchdistill").setLevel(logging.WARNING)
    teacher, student, (images, labels) = case.network(), case.network(), case.resident_batch()
    survey, regressors, pairs = Survey(student[0], images, "student"), {}, {}
    for layer in layers:
        widths = dict.fromkeys(("in_channels", "middle_channels", "out_channels"), survey.shape(layer)[0])
        regressors[layer] = {
            "kwargs": {**widths, "eps": 1e-5, "init_pred_var": 5.0},
            "io": "output",
            "path": f"student_model.0.{layer}",
        }
        pairs[layer] = {
            "teacher": {"io": "output", "path": f"0.{layer}"},
            "student": {"io": "output", "path": f"regressor_dict.{layer}"},
        }
    logits = {"teacher_module_path": "2", "student_module_path": "student_model.2"}
    logits |= {"teacher_module_io": "output", "student_module_io": "output"}
    terms = {
        "vid": {"criterion": {"key": "VIDLoss", "kwargs": {"feature_pairs": pairs}}, "weight": 10.0},
        "kd": {
            "criterion": {"key": "KDLoss", "kwargs": {**logits, "temperature": 4.0, "alpha": 0.2}},
            "weight": 5.0,
        },
    }
    tapped = [f"0.{layer}" for layer in layers] + ["2"]
    config = {
        "num_epochs": 1,
        "teacher": {
            "forward_proc": "forward_batch_only",
            "forward_hook": {"output": tapped},
            "requires_grad": False,
        },
        "student": {
            "forward_proc": "forward_batch_only",
            "auxiliary_model_wrapper": {
                "key": "VariationalDistributor4VID",
                "kwargs": {"regressors": regressors},
            },
            "forward_hook": {
                "output": [f"student_model.{name}" for name in tapped]
                + [f"regressor_dict.{name}" for name in layers]
            },
        },
        "optimizer": {"key": "SGD", "kwargs": dict(SGD), "max_grad_norm": 1.0},
        "criterion": {"key": "WeightedSumLoss", "kwargs": {"sub_terms": terms}},
    }
    box = get_distillation_box(teacher, student, {}, config, DEVICE, [0], False, 1)
    box.student_model.to(DEVICE).train()
    box.teacher_model.eval()
    return lambda: box.post_forward_process(loss=box.forward_process(images, labels, {}))
