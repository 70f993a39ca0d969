"""Condensation, and training on a small set."""

import copy
import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from robnb import attacks, covering, data, models, training
from robnb.core.seeds import seeded
from robnb.covering import condensation
from robnb.training import Recipe

DM = partial(covering.distribution_matching, networks=150, batch_size=32)
GM = partial(covering.gradient_matching, networks=10, rounds=3, epochs=5, batch_size=32)


def built(build, *args, seed=0):
    with seeded(seed, "test", torch.device("cpu")):
        return build(*args)


def blobs(n=60, d=2, seed=0):
    y = torch.arange(n) % 2
    return built(torch.randn, n, d, seed=seed).double() + 3.0 * y[:, None], y


def worst(model, x, y, radius, norm):
    logits = covering.worst_logits(model, x, y, radius, norm)
    return functional.cross_entropy(logits, y, reduction="none").detach()


@pytest.mark.parametrize("norm", [1, 2, math.inf])
@pytest.mark.parametrize("classes", [2, 4])
def test_the_linear_maximum_is_that_over_the_edge_of_the_ball(norm, classes):
    model, (x, y) = built(nn.Linear, 2, classes).double(), blobs(8)
    angles = torch.arange(4000, dtype=torch.float64) * math.pi / 2000
    edge = 0.7 * functional.normalize(torch.stack([angles.cos(), angles.sin()], 1), norm)
    logits = model(x + edge[:, None])
    margins = logits - logits[:, torch.arange(8), y, None]
    assert torch.allclose(covering.worst_logits(model, x, y, 0.7, norm), margins.amax(0), atol=1e-5)
    excess = worst(model, x, y, 0.7, norm) - margins.logsumexp(2).amax(0)
    assert excess.min() > -1e-12 and (classes > 2 or excess.max() < 1e-5)


@given(st.integers(0, 999), st.integers(1, 9), st.floats(0, 2), st.sampled_from([1, 2, math.inf]))
def test_the_chain_of_inequalities(seed, k, eps, norm):
    model, (x, y) = built(nn.Linear, 3, 2, seed=seed).double(), blobs(d=3, seed=seed)
    c = covering.cover(x, k, norm=norm, labels=y)
    shares, centres = torch.tensor(c.weights / len(x)), (model, x[c.indices], y[c.indices])
    chain = [
        worst(model, x, y, eps, norm).mean(),
        shares @ worst(*centres, eps + c.radii, norm),
        shares @ worst(*centres, eps + c.radius, norm),
        worst(model, x, y, eps + 2 * c.radius, norm).mean(),
    ]
    assert all(a <= b + 1e-12 for a, b in itertools.pairwise(chain))


def test_the_defaults_are_standard_training_and_eps_is_adversarial_training(device):
    x, y = data.load("digits", count=60)
    recipe = Recipe(2, 20, mixed_precision=False)
    for eps, loss in (0, training.cross_entropy), (0.1, attacks.AdversarialLoss(0.1)):
        ours, plain = built(models.mlp).to(device), built(models.mlp).to(device)
        expected = training.fit(plain, x, y, recipe, loss)
        assert covering.fit(ours, x, y, recipe, eps) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("exact", [True, False])
def test_a_weight_counts_as_copies_and_eta_adds_to_eps(exact, device):
    (x, y), copies, eta = blobs(6), torch.arange(1, 7), torch.linspace(0, 1, 6)
    first = built(nn.Linear, 2, 2).double().to(device)
    second, rows = copy.deepcopy(first), torch.arange(6).repeat_interleave(copies)
    recipe = Recipe(10, rate=0.1, optimiser="sgd", mixed_precision=False)
    start = worst(first, x[rows].to(device), y[rows].to(device), 0.3 + eta[rows], math.inf).mean()
    options = {"eta": eta, "weights": copies, "exact": exact, "bounds": None}
    history = covering.fit(first, x, y, recipe, 0.3, **options)
    covering.fit(second, x[rows], y[rows], recipe, eta=0.3 + eta[rows], exact=True)
    assert history[0] == pytest.approx(start.item(), rel=1e-5) and history[-1] < history[0]
    assert torch.allclose(first.weight, second.weight, atol=1e-5)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"eps": -1}, "eps must"),
        ({"eta": [1, 2]}, "eta must"),
        ({"weights": math.nan}, "weights must"),
        ({"weights": 0}, "weights must"),
        ({"eps": 1, "norm": 3, "bounds": None}, "norm must"),
        ({"eps": 1, "steps": 0}, "steps must"),
        ({"y": [0, 1]}, "y must"),
    ],
)
def test_bad_training_input_is_named(change, message):
    x, y = blobs()
    with pytest.raises(ValueError, match=message):
        covering.fit(**{"model": nn.Linear(2, 2), "x": x, "y": y} | change)


def test_the_exact_maximum_refuses_a_network():
    with pytest.raises(NotImplementedError, match="ReLU"):
        covering.fit(models.mlp((2,)), *blobs(), eps=0.1, exact=True)


def test_a_random_subset_has_k_different_rows_of_each_class():
    y = torch.tensor([0] * 20 + [5] * 20 + [7] * 2)
    rows, labels = covering.random_subset(torch.arange(42), y, 4)
    assert labels.tolist() == [0] * 4 + [5] * 4 + [7] * 2 == y[rows].tolist()
    assert len(rows.unique()) == 10
    assert not rows.equal(covering.random_subset(torch.arange(42), y, 4, seed=1)[0])


@pytest.mark.parametrize("condense", [DM, GM], ids=["distribution", "gradient"])
def test_one_condensed_digit_teaches_far_more_than_a_random_one(condense, device):
    (x, y), test = data.load("digits"), data.load("digits", "test")

    def accuracy(small):
        model = built(models.mlp)
        covering.fit(model, *small, Recipe(60))
        return training.accuracy(model, *test)

    images, labels = condense(x, y, 1, device=device)
    assert labels.tolist() == list(range(10)) and 0 <= images.min() <= images.max() <= 1
    assert accuracy((images, labels)) > accuracy(covering.random_subset(x, y, 1)) + 0.1


@pytest.mark.parametrize(
    "condense",
    [partial(DM, augment=True), partial(GM, from_noise=True, rounds=2, epochs=30)],
    ids=["distribution", "gradient"],
)
def test_the_published_protocols_run_on_the_convnet_and_follow_the_seed(condense, device):
    x, y = data.load("digits", count=100)
    network, state = partial(models.pooled_convnet, width=4), torch.get_rng_state()
    run = partial(condense, x, y, 2, network, networks=1, batch_size=3, bounds=None, device=device)
    images = run()[0]
    assert images.shape == (20, 1, 28, 28) and images.min() < 0
    assert torch.allclose(images, run()[0], atol=1e-2) and not images.equal(run(seed=1)[0])
    assert state.equal(torch.get_rng_state())


def test_the_class_gradients_are_those_of_a_loop():
    model = built(models.pooled_convnet, (3, 8, 8), 4, 5)
    x, classes = built(torch.randn, 2, 6, 3, 8, 8), torch.tensor([3, 1])
    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    together = condensation._class_gradients(model, x, classes)
    for i, label in enumerate(classes):
        loss = functional.cross_entropy(model(x[i]), label.repeat(6))
        for found, wanted in zip(together, torch.autograd.grad(loss, matrices), strict=True):
            assert torch.allclose(found[i], wanted, atol=1e-5)


@pytest.mark.parametrize("condense", [DM, GM], ids=["distribution", "gradient"])
@pytest.mark.parametrize(
    "change, message",
    [
        ({"k": 0}, "k must"),
        ({"y": [0, 1]}, "y must"),
        ({"bounds": (0, 1)}, "outside bounds"),
        ({"x": torch.full((60, 2), math.nan)}, "x holds NaN"),
        ({"networks": 0}, "networks must"),
        ({"rate": 0}, "rate must"),
    ],
)
def test_bad_condensation_input_is_named(condense, change, message):
    x, y = blobs()
    with pytest.raises(ValueError, match=message):
        condense(**{"x": x, "y": y, "k": 1, "bounds": None} | change)


def test_gradient_matching_matches_frozen_weights_too():
    def condensed(trainable):
        def network():
            return models.mlp().requires_grad_(trainable)

        x, y = data.load("digits", count=200)
        return covering.gradient_matching(x, y, 1, network, networks=1, rounds=1)[0]

    torch.testing.assert_close(condensed(False), condensed(True))
