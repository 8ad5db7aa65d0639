import numpy as np
import pytest

from packlight.distill.checking import misleading


def answers_of(labels, classes, top1, chance):
    wrong = (labels + chance.integers(1, classes, len(labels))) % classes
    return np.where(chance.random(len(labels)) < top1, labels, wrong)


@pytest.mark.parametrize(("classes", "each"), [(2, 20), (10, 50), (100, 5), (1000, 1)])
@pytest.mark.parametrize("seed", range(5))
def test_a_fair_teacher_passes_and_one_in_another_order_does_not(classes, each, seed):
    chance, labels = np.random.default_rng(seed), np.arange(classes).repeat(each)
    answers, names = answers_of(labels, classes, 0.85, chance), list(map(str, range(classes)))
    assert misleading(labels, answers, names) is None
    assert misleading(labels, (answers + 1) % classes, names)


def test_two_swapped_classes_of_ten_are_named():
    labels = np.arange(10).repeat(20)
    answers = np.array([0, 1, 2, 5, 4, 3, 6, 7, 8, 9])[answers_of(labels, 10, 0.9, np.random.default_rng(0))]
    assert "takes 'd' for 'f'" in misleading(labels, answers, list("abcdefghij"))


def test_a_class_that_the_teacher_never_learnt_is_no_wrong_order():
    labels = np.arange(10).repeat(20)
    assert misleading(labels, np.where(labels == 3, 5, labels), list("abcdefghij")) is None
