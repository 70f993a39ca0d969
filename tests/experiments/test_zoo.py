import pytest
import torch

from robnb import generative
from robnb.attacks.objectives import class_margin
from robnb.experiments import zoo


@pytest.mark.parametrize("name", ["GBZ", "DFX"])
def test_the_pair_margin_is_the_class_margin(name):
    torch.manual_seed(0)
    model = generative.LatentClassifier(name, (6,), 4, hidden=8).double().using("mean")
    x, pairs = torch.rand(7, 6).double().requires_grad_(), torch.randint(4, (7, 2))
    found, expected = (f(model, x, pairs) for f in (zoo.pair_margin, class_margin))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v.sum(), x) for v in (found, expected)))
