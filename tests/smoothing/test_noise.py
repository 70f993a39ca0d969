import numpy as np
import pytest
import torch
from scipy import special, stats

from robnb.smoothing import EGG, ESG, Gaussian

FAMILY = [
    Gaussian(2, 0.5),
    ESG(3, 2, 64),
    ESG(51, 1, 0.5),
    EGG(64, 0.25, 8, 28),
    EGG(33, 1, 1, 16),
    ESG(20, 1, 4).truncated(0.3),
    EGG(64, 1, 2, 26).truncated(0.01),
]


def length_distribution(noise):
    a = (noise.d - 2 * noise.k) / noise.eta
    moment = special.gammaln(a) - special.gammaln(a + 2 / noise.eta)
    return stats.gengamma(a, noise.eta, scale=noise.sigma * np.sqrt(noise.d * np.exp(moment)))


@pytest.mark.parametrize("noise", FAMILY, ids=repr)
def test_lengths_and_directions(noise, device):
    z = noise.sample(40_000, torch.Generator(device).manual_seed(0))
    assert (z.shape, z.dtype, z.device.type) == ((40_000, noise.d), torch.float32, device.type)
    z = z.cpu().double().numpy()
    length, law = np.linalg.norm(z, axis=1), length_distribution(noise)
    assert stats.kstest(law.cdf(length) / noise.ball_mass, "uniform").pvalue > 1e-4
    assert length.max() <= noise.ball_radius * (1 + 1e-6)
    sphere = stats.beta((noise.d - 1) / 2, (noise.d - 1) / 2, -1, 2)
    for cosine in z[:, 0] / length, z.sum(1) / length / np.sqrt(noise.d):
        assert stats.kstest(cosine, sphere.cdf).pvalue > 1e-4
        assert abs(stats.spearmanr(abs(cosine), length).statistic) < 0.025


@pytest.mark.parametrize(
    "noise", [*FAMILY, ESG(10**6, 1, 1), EGG(150_528, 1, 0.25, 75_260)], ids=repr
)
def test_quantiles_are_exact_beyond_float32(noise, device):
    quantiles = special.ndtr(np.linspace(-4.4, 5, 777))
    expected = length_distribution(noise).ppf(quantiles * noise.ball_mass)
    found = noise.lengths(torch.tensor(quantiles, device=device)).cpu()
    np.testing.assert_allclose(found, expected, rtol=2e-8)


@pytest.mark.parametrize("noise", FAMILY[:5], ids=repr)
def test_sigma_fixes_the_energy(noise):
    energy = noise.sample(200_000, torch.Generator().manual_seed(1)).double().square().sum(1)
    assert abs(energy.mean() - noise.d * noise.sigma**2) < 5 * energy.std() / 200_000**0.5


def test_gaussian_coordinates_are_normal():
    z = Gaussian(7, 3).sample(30_001, torch.Generator().manual_seed(2))
    assert stats.kstest(z.flatten() / 3, "norm").pvalue > 1e-4


def test_truncation_makes_a_new_noise_and_composes():
    noise = Gaussian(10, 1)
    assert noise.truncated(0.5).truncated(0.5) == noise.truncated(0.25)
    assert noise.ball_mass == 1
    assert noise.ball_radius == np.inf
    assert noise.truncated(0.5).ball_radius == pytest.approx(stats.chi(10).median())


def test_generator_decides_the_draws():
    first, again, other = (FAMILY[3].sample(5, torch.Generator().manual_seed(s)) for s in (3, 3, 4))
    assert first.equal(again)
    assert not first.equal(other)
    assert FAMILY[3].sample(0).shape == (0, 64)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Gaussian(1, 1), "^d "),
        (lambda: Gaussian(2.5, 1), "^d "),
        (lambda: Gaussian(4, 0), "sigma"),
        (lambda: Gaussian(4, np.nan), "sigma"),
        (lambda: ESG(4, 1, -1), "eta"),
        (lambda: EGG(4, 1, 2, 2), "^k "),
        (lambda: Gaussian(4, 1).truncated(1.5), "ball_mass"),
        (lambda: Gaussian(4, 1).sample(-1), "^n "),
    ],
)
def test_bad_arguments_are_named(make, named):
    with pytest.raises(ValueError, match=named):
        make()
