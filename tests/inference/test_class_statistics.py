import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from packlight.inference import class_statistics
from packlight.inference.class_statistics import ClassStatistics, Gaussians, directions


def population(seed, classes, width):
    """Draws features of classes that share one lopsided covariance."""
    chance = torch.Generator().manual_seed(seed)
    means = 3 + torch.randn(classes, width, generator=chance)
    mixing = torch.randn(width, width, generator=chance) / torch.arange(1, width + 1)[:, None].sqrt() / 3

    def draw(each):
        labels = torch.arange(classes).repeat(each)
        return means[labels] + torch.randn(len(labels), width, generator=chance) @ mixing, labels

    return draw


def measured(features, labels):
    return ClassStatistics.measure(features, features, labels, 1.0)


def test_distances_from_stored_tasks_are_those_of_all_their_images_together():
    features, labels = population(0, 6, 16)(400)
    tasks = [measured(features[labels // 2 == task], labels[labels // 2 == task] % 2) for task in range(3)]
    points = features.numpy() / np.linalg.norm(features.numpy(), axis=1, keepdims=True)
    members = [points[labels == label] for label in range(6)]
    within = np.mean([np.cov(own.T) for own in members], axis=0)
    share = class_statistics._PRIOR_IMAGES / (class_statistics._PRIOR_IMAGES + 2400 - 6)
    covariance = (1 - share) * within + share * np.trace(within) / 16 * np.eye(16)
    expected = cdist(points, [own.mean(0) for own in members], "mahalanobis", VI=np.linalg.inv(covariance))
    np.testing.assert_allclose(
        Gaussians.of_tasks(tasks).distances(directions(features)), expected**2, rtol=0.2
    )


@pytest.mark.parametrize(("width", "each"), [(16, 400), (128, 5), (768, 100)])
def test_one_tasks_distances_are_those_under_its_inverted_covariance(width, each):
    draw = population(3, 4, width)
    task, points = measured(*draw(each)), directions(draw(10)[0])
    expected = Gaussians.of_tasks([task]).distances(points).amin(1)
    torch.testing.assert_close(task.nearest(points).double(), expected, rtol=0.05, atol=0)


def test_classes_that_are_added_later_give_the_same_statistics():
    features, labels = population(1, 5, 32)(300)
    old, whole = labels < 3, measured(features, labels)
    grown = measured(features[old], labels[old]).with_classes(
        features[~old], features[~old], labels[~old] - 3
    )
    assert torch.equal(grown.means, whole.means)
    assert grown.counts.tolist() == [300] * 5
    assert (grown.scatter() - whole.scatter()).norm() < 0.1 * whole.scatter().norm()
    assert grown.limit(0.9) == pytest.approx(whole.limit(0.9), rel=0.25)


@pytest.mark.parametrize(("classes", "each"), [(2, 10), (5, 10), (3, 100)])
def test_the_limit_lets_its_share_of_unseen_images_pass(classes, each):
    rates, passed = [0.5, 0.95, 0.99], []
    for seed in range(12):
        draw = population(seed, classes, 128)
        task = measured(*draw(each))
        nearest = task.nearest(directions(draw(200)[0]))
        passed.append([(nearest <= task.limit(rate)).float().mean() for rate in rates])
    for found, rate, slack in zip(np.mean(passed, axis=0), rates, [0.1, 0.03, 0.015], strict=True):
        assert found == pytest.approx(rate, abs=slack)


@pytest.mark.parametrize(("width", "most"), [(768, 0.008 * 4 * 11_176_512), (1024, 400_000)])
def test_twenty_classes_stay_small_and_keep_all_their_variance(width, most):
    features, labels = population(2, 20, width)(50)
    task, points = ClassStatistics.measure(features, features[:, :512], labels, 1.0), directions(features)
    assert sum(tensor.nbytes for tensor in task.stored().values()) < most
    variances = sum(49 * points[labels == label].var(0) for label in range(20))
    torch.testing.assert_close(task.scatter().trace(), variances.sum(), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "features", [torch.zeros(4, 8), torch.ones(4, 8), torch.eye(8)[:2], torch.ones(1, 8)]
)
def test_too_few_or_identical_images_still_give_finite_statistics(features):
    task = measured(features, torch.arange(len(features)) % 2)
    assert Gaussians.of_tasks([task]).distances(directions(torch.rand(3, 8))).isfinite().all()
    assert task.nearest(directions(torch.rand(3, 8))).isfinite().all()
    assert np.isfinite(task.limit(0.95))


def membership(task, members, others, labels):
    """Return the AUROC of several tests that tell the measured images from as many others."""
    points, labels = directions(torch.cat([members, others])), labels.repeat(2)
    span = torch.linalg.qr(torch.cat([task.means.double(), task.axes.double()]).T).Q
    scores = [
        (points @ span).norm(dim=1),
        -(points - task.means[labels]).norm(dim=1),
        -(torch.cat([members, others]) - task.own_means[labels]).norm(dim=1),
        -task.nearest(points),
        -(task.nearest(points)[:, None] - task.distances).abs().amin(1),
    ]
    return [roc_auc_score(torch.arange(len(points)) < len(members), score) for score in scores]


@pytest.mark.parametrize(("classes", "each"), [(20, 3), (10, 10), (4, 30)])
def test_the_statistics_of_a_small_task_hardly_tell_its_images_from_others(classes, each):
    draw = population(4, classes, 256)
    (members, labels), (others, _) = draw(each), draw(each)
    assert max(membership(measured(members, labels), members, others, labels)) < 0.7


@pytest.mark.parametrize("way", ["alone", "among larger classes", "added", "added in copies"])
def test_a_class_of_one_image_does_not_keep_its_features(way):
    features, labels = population(5, 30 if way == "alone" else 4, 256)(1 if way == "alone" else 20)
    old, image = labels < labels.max(), features[-1:]
    if way.startswith("added"):
        given = image.repeat(1 if way == "added" else 8, 1)
        task = measured(features[old], labels[old]).with_classes(given, given, torch.zeros(len(given)).long())
    else:
        task = measured(torch.cat([features[old], image]), torch.cat([labels[old], labels[-1:]]))
    for stored, seen in [(task.means, directions(features)), (task.own_means, features)]:
        centre = seen[old].mean(0)
        assert torch.cosine_similarity(stored[-1] - centre, seen[-1] - centre, dim=0) < 0.3


def test_the_noise_is_the_same_for_the_same_images_and_depends_on_every_one():
    features, labels = population(6, 2, 64)(10)
    first, again = measured(features, labels), measured(features.clone(), labels)
    assert all(torch.equal(tensor, again.stored()[key]) for key, tensor in first.stored().items())
    features[0, 0] += 1e-3  # An image of the other class.
    assert (measured(features, labels).own_means[1] - first.own_means[1]).norm() > 1
