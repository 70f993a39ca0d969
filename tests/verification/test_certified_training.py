"""The certified loss, against brute force and closed forms, and what training on it proves."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from robnb import data, models, propagation, training
from robnb.execution import cache
from robnb.verification.training import CertifiedLoss


@pytest.mark.parametrize("norm", [2, math.inf])
def test_on_one_active_layer_it_is_the_worst_loss(norm, device):
    """With a single hidden neuron, intervals lose nothing."""
    torch.manual_seed(0)
    layers = models.Normalise([0.3], [0.5]), nn.Flatten(), nn.Linear(4, 1), nn.Linear(1, 2)
    model = nn.Sequential(*layers).to(device)
    x, y = torch.rand(6, 1, 2, 2, device=device), torch.arange(6, device=device) % 2
    weight = model[2].weight.detach().view(1, 2, 2)
    step = 0.1 * (weight.sign() if norm == math.inf else weight / weight.norm())
    ends = [functional.cross_entropy(model(x + s * step), y, reduction="none") for s in (1, -1)]
    found = CertifiedLoss(0.1, norm, None, alpha=1, steps=0)(model, x, y)
    torch.testing.assert_close(found, torch.maximum(*ends).mean())


def test_it_runs_from_the_attacks_loss_up_to_a_bound_on_every_corner():
    torch.manual_seed(0)
    model, x, y = models.mlp((3,), (8, 8), 3), torch.rand(9, 3), torch.arange(9) % 3
    corners = torch.tensor(list(itertools.product((-0.2, 0.2), repeat=3)))
    each = [
        functional.cross_entropy(model((x + c).clamp(0, 1)), y, reduction="none") for c in corners
    ]
    attacked, mixed, bounded = (CertifiedLoss(0.2, alpha=a)(model, x, y) for a in (0, 0.5, 1))
    clean = CertifiedLoss(0.2, alpha=0, steps=0)(model, x, y)
    torch.testing.assert_close(clean, functional.cross_entropy(model(x), y))
    assert clean < attacked <= torch.stack(each).amax(0).mean() + 1e-6 < bounded
    assert attacked < mixed < bounded


def test_the_budget_grows_and_the_loss_ends_as_it_was_given():
    loss = CertifiedLoss(0.3, ramp=0.5)
    assert [loss.at(share).eps for share in (0, 0.25, 0.5, 0.9)] == [0, 0.15, 0.3, 0.3]
    assert loss.at(1) == loss


def normalised():
    layers = nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, *models.mlp((8, 7, 7), (64,)))


@pytest.mark.parametrize(
    ("network", "precision"), [(models.mlp, "given"), (normalised, "given"), (normalised, "half")]
)
def test_training_on_it_gives_proofs(network, precision, device):
    (x, y), shares = (part.to(device) for part in data.load("digits", "test", 300)), []
    for loss in training.cross_entropy, CertifiedLoss(0.1, precision=precision):
        torch.manual_seed(0)
        model = network().to(device)
        training.fit(model, *data.load("digits"), training.Recipe(6, rate=1e-2), loss)
        box, spec = ((x - 0.1).clamp(0, 1), (x + 0.1).clamp(0, 1)), propagation.margins(y, 10)
        low, _ = propagation.output_bounds(model, *box, "ibp", spec=spec)
        shares.append((low.amin(1) > 0).double().mean())
    assert shares[0] < 0.05 and shares[1] > 0.4 and training.accuracy(model, x, y) > 0.8


@pytest.mark.parametrize(
    "options", [{"eps": -1}, {"norm": 1}, {"alpha": 2}, {"steps": 0.5}, {"precision": "low"}]
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CertifiedLoss(**{"eps": 0.1} | options)


def test_using_the_loss_does_not_change_the_key_of_a_saved_training():
    loss = CertifiedLoss(0.1)
    before = cache.fingerprint(loss)
    training.fit(nn.Linear(4, 2), torch.rand(8, 4), torch.arange(8) % 2, loss=loss)
    assert cache.fingerprint(loss) == before
