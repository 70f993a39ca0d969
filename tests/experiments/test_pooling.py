import pytest
import torch

from robnb import models
from robnb.experiments.pooling import fused


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (2, 8, 16), (3, 18, 12)])
@pytest.mark.parametrize("width", [1, 5, 16])
def test_the_fused_network_has_the_values_and_gradients_of_the_plain_one(shape, width, device):
    torch.manual_seed(0)
    plain = models.pooled_convnet(shape, width=width).to(device)
    for weight in plain.parameters():
        weight.data.add_(0.3 * torch.randn_like(weight))
    x = torch.randn(3, *shape, device=device, requires_grad=True)

    def results(network):
        y = network(x)
        return y, *torch.autograd.grad(y.sin().sum(), [x, *network.parameters()])

    expected = results(plain)
    tolerance = 1e-3 if x.is_cpu else 3e-2  # cuDNN may use TF32.
    torch.testing.assert_close(results(fused(plain)), expected, rtol=tolerance, atol=tolerance)
