"""Find the shift at which the worst classifier that fits the evidence errs half of the time.

The evidence is a budget of errors for each shell of the noise: one shell for Neyman-Pearson, and
the inside and outside of a ball for double sampling. For any levels t, weak duality bounds the
worst shifted error by S(t) + sum(e^t (budget - G(t))), where G and S are the sampled and shifted
masses of the error set. A radius is returned only if that bound, integrated adaptively, is below
one half. A poor search can therefore cost time, and never soundness.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from robnb.smoothing.integrals import SAMPLED, SHIFTED, error_mass, escaped_mass, stretch
from robnb.smoothing.lengths import LengthLaw

MARGIN = 2e-6  # How far below the root a radius lies, in units of max(sigma, radius).
LOWEST_LEVEL = -40.0  # Lower levels improve the bound by less than e^-40.


@dataclass(frozen=True)
class Adversary:
    """A batch of problems. `edges` (shells + 1, batch) bound the shells, and `mass` and `budget`
    (shells, batch) are their masses and the masses on which the classifier may err."""

    law: LengthLaw
    edges: np.ndarray
    mass: np.ndarray
    budget: np.ndarray
    theta: float = 1.0

    def __getitem__(self, rows: np.ndarray) -> "Adversary":
        edges, mass, budget = self.edges[:, rows], self.mass[:, rows], self.budget[:, rows]
        return replace(self, edges=edges, mass=mass, budget=budget)

    def confine(self, levels: np.ndarray) -> np.ndarray:
        """Clip levels to where the best ones lie: G(t) <= e^-t, and a full shell has no level."""
        levels = np.fmin(np.fmax(levels, LOWEST_LEVEL), -np.log(self.budget))
        levels = np.where(self.budget > self.mass * (1 - 1e-12), LOWEST_LEVEL, levels)
        return np.where(self.budget > 0, levels, np.inf)

    def masses(self, rho: np.ndarray, levels: np.ndarray, careful: bool) -> tuple[np.ndarray, ...]:
        """Return G and S for each shell with their derivatives in the level and in rho, each
        (3, shells, batch), and the dual bound on the worst shifted error."""
        law, (shells, batch) = self.law, levels.shape
        spends = self.budget > 0
        levels = np.where(spends, levels, 0)
        starts, stops = np.array([self.edges[:-1]] * 2), np.array([self.edges[1:]] * 2)
        if shells == 2:
            # Seen from the shifted centre, each shell's error set meets the ball's edge at a
            # different length. Between those two lengths, the edge itself bounds the error set.
            edge = self.edges[1]
            meet = edge + stretch(law, edge + np.log(law.shape), -levels)
            stops[1, 0], starts[1, 1] = meet = np.where(spends, meet, -np.inf)
        side, full = np.empty((2, shells, batch)), np.zeros((2, shells, batch))
        side[0], side[1] = SAMPLED, SHIFTED
        stops = np.where(spends, stops, starts)
        both = error_mass(law, side, starts, stops, rho + full, levels + full, self.theta, careful)
        sampled, shifted = both[:, 0], both[:, 1]
        if shells == 2:
            shifted[::2, 0] += escaped_mass(law, meet, rho, edge, careful)
        return sampled, shifted, (shifted[0] + np.exp(levels) * (self.budget - sampled[0])).sum(0)

    def newton(self, rho: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Move `rho` and `levels` in place to the solution, all unknowns at once.

        Return the slope of the worst error's probit at each confirmed radius, and NaN elsewhere.
        """
        slopes = np.full(len(rho), np.nan)
        for careful, limit in (False, 12), (True, 8):
            rows, part = np.arange(len(rho)), self
            for _ in range(limit):
                now, level = rho[rows], levels[:, rows]
                step, change, slope, bound, slack = part._direction(now, level, careful)
                margin = MARGIN * np.maximum(now, 1)
                step_short = np.fmin(np.fmax(step - margin, -now / 2), now)
                if careful:
                    done = (bound < 0.5) & (np.abs(step / margin - 1) < 0.5)
                    done &= slack < 0.1 * slope * margin
                    slopes[rows[done]] = slope[done]
                else:  # Convergence is quadratic, so the step about to be taken will do.
                    done = (np.abs(step_short) < 1e-3 * now) & (slack < 1e-7)
                new = part._carry(now, level, step_short, change[0] + change[1] * step_short)
                moves = ~done | (not careful)
                rho[rows[moves]], levels[:, rows[moves]] = (now + step_short)[moves], new[:, moves]
                if done.all():
                    break
                if done.any():
                    rows, part = rows[~done], part[~done]
        return slopes

    def _direction(
        self, rho: np.ndarray, level: np.ndarray, careful: bool
    ) -> tuple[np.ndarray, ...]:
        """Linearise G = budget and S = 1/2 on the probit scale, where both are nearly straight."""
        sampled, shifted, bound = self.masses(rho, level, careful)
        probit = special.ndtri(np.clip(sampled[0] / self.mass, 1e-300, 1 - 1e-16))
        miss = (special.ndtri(self.budget / self.mass) - probit) * _normal(probit) * self.mass
        # To meet its budget, a level must change by change[0] + change[1] * (the step in rho).
        change = np.array([miss, -sampled[2]]) / sampled[1]
        unspent = np.exp(level) * np.abs(self.budget - sampled[0])
        slack = np.where(self.budget > 0, np.fmin(unspent, unspent * np.abs(change[0])), 0).sum(0)
        # A shell that is wholly in or out of the error set has no slope, so just push its level.
        push = np.array([np.sign(sampled[0] - self.budget) * rho / 2, 0 * miss])
        change = np.where(np.isfinite(change), change, push)
        probit = special.ndtri(np.clip(shifted[0].sum(0), 1e-15, 1 - 1e-15))
        value = probit + (shifted[1] * change[0]).sum(0) / _normal(probit)
        slope = (shifted[2] + shifted[1] * change[1]).sum(0) / _normal(probit)
        return -value / np.fmax(slope, 1e-12), change, slope, bound, slack

    def _carry(
        self, rho: np.ndarray, level: np.ndarray, step: np.ndarray, change: np.ndarray
    ) -> np.ndarray:
        """Apply a first-order `change` to the levels along the curve that a Gaussian's follow."""
        old, new = (spread(self.law, r, self.theta) for r in (rho, rho + step))
        score = level / old + old / 2
        score = score + np.clip((change - (score - old) * step * rho / old) / old, -8, 8)
        return self.confine(new * (score - new / 2))

    def worst_error(self, rho: np.ndarray) -> np.ndarray:
        """Return the dual bound at its best levels."""
        return self.masses(rho, self.best_levels(rho), True)[2]

    def best_levels(self, rho: np.ndarray) -> np.ndarray:
        """Return the levels that spend the budgets, found slowly and surely by bracketing."""
        from scipy.optimize.elementwise import find_root

        def unspent(level: np.ndarray, budget: np.ndarray, *rest: np.ndarray) -> np.ndarray:
            side, (start, stop, rho) = np.full(level.shape, SAMPLED), rest
            return budget - error_mass(self.law, side, start, stop, rho, level, self.theta, True)[0]

        found = find_root(
            unspent,
            (LOWEST_LEVEL, -np.log(self.budget + 1e-300)),
            args=(self.budget, self.edges[:-1], self.edges[1:], rho),
            tolerances={"xatol": 1e-10, "xrtol": 1e-8},
        )
        # Without a root, even the lowest level cannot spend the budget.
        return self.confine(np.where(found.success, found.x, -np.inf))


def spread(law: LengthLaw, rho: np.ndarray, theta: float) -> np.ndarray:
    """Estimate the deviation of the log-likelihood ratio. It is exact for untilted Gaussians."""
    return np.hypot(rho, np.log(theta) * np.sqrt(law.shape))


def _normal(z: np.ndarray) -> np.ndarray:
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def neyman_pearson(law: LengthLaw, error: np.ndarray, theta: float = 1.0) -> tuple[np.ndarray, ...]:
    """Return the radii and their levels, for error budgets that allow a positive radius."""
    everywhere = np.outer([-np.inf, np.inf], np.ones(len(error)))
    adversary = Adversary(law, everywhere, np.ones((1, len(error))), error[None], theta)
    score = -special.ndtri(error)
    rho = np.sqrt(np.maximum(score**2 - spread(law, 0 * error, theta) ** 2, score**2 / 16))
    width = spread(law, rho, theta)
    levels = adversary.confine((width * (score - width / 2))[None])
    if (failed := np.isnan(adversary.newton(rho, levels))).any():
        rho[failed] = climb(adversary[failed], 0 * rho[failed], np.ones(failed.sum(), bool))
        levels[:, failed] = adversary[failed].best_levels(np.maximum(rho[failed], MARGIN))
    return rho, levels[0]


def double_sampling(
    law: LengthLaw, error: np.ndarray, least: np.ndarray, most: np.ndarray, ball_mass: np.ndarray
) -> np.ndarray:
    """Return the radii when between `least` and `most` of the `error` lies inside the ball."""
    plain, level = neyman_pearson(law, error)
    rho, edge = np.maximum(plain, MARGIN), law.quantile(ball_mass)
    below, side = np.full(len(rho), -np.inf), np.full(len(rho), SAMPLED)
    wanted = error_mass(law, side, below, edge, rho, level, 1.0, True)[0]
    inside = np.clip(wanted, least, most)
    # Elsewhere the Neyman-Pearson adversary fits the evidence, or the evidence contradicts itself.
    rows = np.flatnonzero((inside != wanted) & (least < error) & (ball_mass < 1))
    if not len(rows):
        return plain
    edges, mass = np.array([below, edge, -below]), np.array([ball_mass, 1 - ball_mass])
    adversary = Adversary(law, edges, mass, np.array([inside, error - inside]))[rows]
    rho, floor, monotone = rho[rows], plain[rows], (inside < wanted)[rows]
    before = special.ndtri(np.clip(np.array([wanted, error - wanted]) / mass, 1e-15, 1 - 1e-15))
    after = special.ndtri(adversary.budget / adversary.mass)
    levels = adversary.confine(level[rows] + rho * np.clip(before[:, rows] - after, -1, 2))
    slope = adversary.newton(rho, levels)
    # When the adversary is forced to waste errors inside the ball, the worst error can rise and
    # fall again. Newton's root then counts as the first only if it is near and the rise is steep.
    if (failed := ~((slope > 0) & (monotone | (rho - floor < slope / 2)))).any():
        rho[failed] = climb(adversary[failed], floor[failed], monotone[failed])
    plain[rows] = np.maximum(rho, floor)
    return plain


def climb(adversary: Adversary, floor: np.ndarray, monotone: np.ndarray) -> np.ndarray:
    """Return the first radius above a certified `floor` at which the worst error reaches one half.

    Where that error is not `monotone`, each step is itself a Neyman-Pearson radius, so no crossing
    can be jumped, down to a least step of a thousandth.
    """
    from scipy.optimize.elementwise import find_root

    low, high = floor.copy(), floor + MARGIN
    rows = np.arange(len(low))
    for _ in range(500):
        error = adversary[rows].worst_error(high[rows])
        rows, error = rows[error < 0.5], error[error < 0.5]
        if not len(rows):
            break
        low[rows] = high[rows]
        step = np.maximum(low[rows], 1)
        if (slow := ~monotone[rows]).any():
            safe = neyman_pearson(adversary.law, np.clip(error[slow], 1e-9, 0.4999))[0]
            step[slow] = np.maximum(safe, 1e-3 * step[slow])
        high[rows] += step
    found = find_root(
        lambda rho, rows: adversary[rows.astype(int)].worst_error(rho) - 0.5,
        (np.maximum(low, MARGIN), high),
        args=(np.arange(len(low)),),
        tolerances={"xatol": MARGIN / 4, "xrtol": MARGIN / 4},
    )
    best = np.where(found.success, np.where(found.f_x == 0, found.x, found.bracket[0]), low)
    return np.maximum(best - MARGIN * np.maximum(best, 1), floor)
