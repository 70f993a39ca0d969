"""Closed forms that explain the radii. They are approximations and bounds, not certificates."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def sphere_radius(d: int, sigma: float, p_a: ArrayLike) -> np.ndarray:
    """Return the analytic approximation to the ESG radius, which has no eta in it.

    It solves p_a = I(1/2 + rho / (2 sigma sqrt d); (d - 1)/2, (d - 1)/2) for rho.
    """
    height = special.betaincinv((d - 1) / 2, (d - 1) / 2, p_a)
    return sigma * np.sqrt(d) * (2 * height - 1)


def sqrt_d_constant(nu: ArrayLike, eta: ArrayLike) -> np.ndarray:
    """Return the mu for which DSRS certifies mu sigma sqrt(d) with EGG noise and d - 2k = `nu`.

    It assumes d >= 236, and a classifier that never errs within sigma sqrt(0.99 d) of the input.
    """
    nu, eta = np.asarray(nu, dtype=float), np.asarray(eta, dtype=float)
    spread = special.gammaln(nu / eta) - special.gammaln((nu + 2) / eta)
    median = np.exp(spread / 2 + np.log(special.gammaincinv(nu / eta, 0.5 / 0.999)) / eta)
    return np.maximum(np.sqrt(np.maximum(0.99 - 0.96 * median**2, 0)) - 0.2 * median, 0)
