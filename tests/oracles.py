"""Independent answers: the worst shifted error, by mpmath and by brute force."""

import mpmath
import numpy as np
from scipy import optimize, special


def mpmath_error(noise, rho, level):
    """Return the mass of {log p(z - shift) - log p(z) > level} under p, at 20 digits."""
    with mpmath.workdps(20):
        d, eta, rho = mpmath.mpf(noise.d), mpmath.mpf(noise.eta), mpmath.mpf(rho) / noise.sigma
        a, kappa = (d - 2 * noise.k) / eta, 2 * noise.k / eta
        scale = mpmath.sqrt(d * mpmath.gamma(a) / mpmath.gamma(a + 2 / eta))

        def integrand(u):
            if kappa:
                moved = kappa * mpmath.lambertw(u / kappa * mpmath.exp((u - level) / kappa)).real
            else:
                moved = max(u - level, 0)
            r, y = scale * u ** (1 / eta), scale * moved ** (1 / eta)
            cosine = min(max((y**2 - r**2 - rho**2) / (2 * r * rho), -1), 1)
            area = cosine * mpmath.hyp2f1(0.5, (3 - d) / 2, 1.5, cosine**2, maxprec=20000)
            share = 0.5 + area / mpmath.beta(0.5, (d - 1) / 2)
            return share * mpmath.exp((a - 1) * mpmath.log(u) - u - mpmath.loggamma(a))

        cuts = special.gammaincinv(float(a), special.ndtr([-7.5, -5, -2, 2, 7.5]))
        return float(mpmath.quad(integrand, list(cuts), method="gauss-legendre", maxdegree=3))


def dense_worst_error(noise, radius, budgets, ball_mass=1.0, theta=1.0, panels=500):
    """Return the worst shifted error from a dense, fixed grid of lengths and no case analysis."""
    d, eta, rho = noise.d, noise.eta, radius / noise.sigma
    a, kappa = (d - 2 * noise.k) / eta, 2 * noise.k / eta
    log_scale = (np.log(d) + special.gammaln(a) - special.gammaln(a + 2 / eta)) / 2
    nodes, weights = special.roots_legendre(8)
    # Extra panels where the sphere crosses the ball's edge or the other centre.
    ball = np.exp(log_scale) * special.gammaincinv(a, min(ball_mass, 1 - 1e-9)) ** (1 / eta)
    near = rho * min(1, 9 / np.sqrt(d)) * np.linspace(-1, 1, panels // 2 + 1) ** 3
    lengths = np.abs([np.sqrt(abs(ball**2 - rho**2)) + near, ball + near, rho + near]).ravel()
    steep = special.ndtri(special.gammainc(a, (lengths / np.exp(log_scale)) ** eta))

    def grid(low, high):
        ends = np.unique(np.clip([*np.linspace(low, high, panels + 1), *steep], low, high))
        half = np.diff(ends)[:, None] / 2
        z = (ends[:-1, None] + half * (1 + nodes)).ravel()
        tail = special.ndtr(-abs(z))
        u = np.where(z < 0, special.gammaincinv(a, tail), special.gammainccinv(a, tail))
        return u, (half * weights).ravel() * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

    def solve(height):
        """Invert u + kappa log u."""
        if not kappa:
            return np.maximum(height, 0)
        return kappa * special.wrightomega(height / kappa - np.log(kappa))

    def cap(u, other):
        r, y = (np.exp(log_scale) * value ** (1 / eta) for value in (u, other))
        height = (y - r + rho) * (y + r - rho) / (4 * r * rho)
        return special.betainc((d - 1) / 2, (d - 1) / 2, np.clip(height, 0, 1))

    def level(u, weight, budget):
        """Return the level that spends the budget, and the dual term for what it misses."""

        def left(t):
            return budget - weight @ cap(theta * u, solve(u + kappa * np.log(theta * u) + tilt - t))

        if budget == 0:
            return np.inf, 0
        t = -40 if left(-40) >= 0 else optimize.brentq(left, -40, -np.log(budget), xtol=1e-9)
        return t, np.exp(t) * left(t)

    tilt = a * np.log(theta)
    cuts = [-9, 9] if ball_mass == 1 else [-9, special.ndtri(ball_mass), 9]
    levels, duals = zip(
        *(level(*grid(*cuts[i : i + 2]), budget) for i, budget in enumerate(budgets)), strict=True
    )
    u, weight = grid(-9, 9)
    reach = [theta * solve(u + kappa * np.log(u / theta) + t - tilt) for t in levels]
    if ball_mass == 1:
        return weight @ (1 - cap(u, reach[0])) + sum(duals)
    edge = special.gammaincinv(a, ball_mass)
    inside = np.maximum(cap(u, edge) - cap(u, reach[0]), 0)
    return weight @ (inside + 1 - cap(u, np.maximum(edge, reach[1]))) + sum(duals)


def linear_programme_worst_error(noise, radius, a_low, b_low, b_high, ball_mass, cells=150):
    """In two dimensions, let a linear programme choose the cells of a polar grid to err on."""
    a, eta = (2 - 2 * noise.k) / noise.eta, noise.eta
    scale = noise.sigma * np.sqrt(2 * special.gamma(a) / special.gamma(a + 2 / eta))
    edge = scale * special.gammaincinv(a, ball_mass) ** (1 / eta)
    far = radius + scale * special.gammainccinv(a, 1e-7) ** (1 / eta)
    rings = np.append(np.linspace(0, edge, cells // 3, False), np.linspace(edge, far, cells))
    r = ((rings[1:] + rings[:-1]) / 2)[:, None]
    angle = (np.arange(cells // 2) + 0.5) * np.pi / (cells // 2)

    def mass(distance):
        cell = distance ** (-2 * noise.k) * np.exp(-((distance / scale) ** eta))
        cell = cell * r * np.diff(rings)[:, None]
        return (cell / cell.sum()).ravel()

    p, shifted = mass(r + 0 * angle), mass(np.abs(r * np.exp(1j * angle) - radius))
    q = p * ((r + 0 * angle).ravel() < edge)
    q /= q.sum()
    rows, limits = 1e4 * np.array([p, q, -q]), 1e4 * np.array([1 - a_low, 1 - b_low, b_high - 1])
    return -optimize.linprog(-1e4 * shifted, rows, limits, bounds=(0, 1)).fun / 1e4
