# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 6. Minimal finite coverings
#
# The last chapter showed that a small training set need not say anything about robustness on the
# data that it replaces. {cite:t}`ChenSelvan2024` propose one that does, by what they call
# *robustness-aware sampling*. Choose a few points so that every other point is close to one of
# them. A model that is robust in a *large* ball around each chosen point is then robust in a small
# ball around every point.
#
# You will learn
#
# - the inequality behind this idea, and the kind of training that it suggests;
# - how to find the best covering, and prove that it is the best;
# - why the guarantee is sharp in two dimensions, and provably empty on pixels.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # Or "full", or "paper".
changes = {}  # Your own values for the parameters below, such as {"k": 10}.

# %% tags=["hide-input"]
import bisect
import math

import numpy as np
import pandas as pd
import torch
from matplotlib.patches import Circle
from scipy import optimize, spatial, stats
from sklearn.datasets import load_digits
from torch.nn import functional

from robnb import covering, data, figures, training
from robnb.book import estimates, notebook, page
from robnb.book.claims import at_least, at_most, below
from robnb.experiments import covering_setups as setups
from robnb.experiments import planar

run = notebook.start("covering/coverings", profile, changes)
p = run.p

# %% [markdown]
# ## A covering
#
# Take $n$ labelled points $(x_i, y_i)$, and choose some of them as *centres* $c_1, c_2, \dots$. The
# centres are an *$\eta$-covering* if every point is within a distance $\eta$ of a centre **with the
# same label**. (In this part of the book, $\eta$ is always this radius.) Fewer centres need a
# larger radius, so there are two ways to ask for a *minimal* covering: fix $\eta$ and find the
# fewest centres, or fix the number $k$ of centres in each class and find the least $\eta$.
#
# Now assign each point to the nearest centre of its class. The points that are assigned to $c_j$
# form its *cell*. The centre's *weight* $w_j$ is the number of points in the cell, and its *own
# radius* $\eta_j \le \eta$ is the distance to the farthest of them. Here is a minimal covering of
# two classes in the plane.

# %%
torch.manual_seed(p.seed)
y = torch.arange(2 * p.points) % 2
x = torch.randn(len(y), 2).double() + torch.tensor([4.0, 0.0]) * (y[:, None] - 0.5)
EPS = 0.3  # The attacker's budget in the plane.

few = covering.cover(x[:120], k=6, labels=y[:120])
print(f"radius {few.radius:.3f}, optimal: {few.optimal}, weights {few.weights}")


# %% tags=["hide-input"]
def draw(k):
    c = covering.cover(x[:120], k, labels=y[:120])
    axes = figures.panels(2, height=2.9, sharex=True, sharey=True)
    titles = rf"$\eta$ = {c.radius:.2f}", r"$\eta + \varepsilon$"
    for ax, extra, title in zip(axes, (0, EPS), titles, strict=True):
        planar.draw_plane(ax, x[:120], y[:120])
        planar.draw_balls(ax, x[c.indices], y[c.indices], c.radius + extra)
        ax.set(title=f"Radius {title}", xlim=(-6, 6), ylim=(-4.2, 5), xlabel="$x_1$")
    axes[0].set_ylabel("$x_2$")
    for i in (x[:120] - x[c.indices[c.cells]]).norm(dim=1).topk(5).indices:
        axes[1].add_patch(
            Circle(x[i].tolist(), EPS, fc="#22222230", ec=figures.BLACK, lw=0.8)
        )
    return axes[0]


page.slider(
    "k",
    [1, 2, 3, 4, 6, 10, 16, 30],
    draw,
    """Left: k balls cover each class. Right: grown by the attacker's budget, they also
    cover every attack on every point. The grey discs are the attacks on the five
    farthest points.""",
    start=4,
)

# %% [markdown]
# ## The inequality
#
# For a model $f$ and a loss $\ell$, write the worst loss within a radius $r$ as
#
# $$ g(x, y, r) = \max_{\|\delta\| \le r} \ell(f(x + \delta), y). $$
#
# Adversarial training at the budget $\varepsilon$ minimises the mean of this over all the points:
#
# $$
# A(\varepsilon) = \frac1n \sum_i g(x_i, y_i, \varepsilon).
# $$
#
# The *generalised adversarial loss* needs only the centres, with their labels $y_j$. Each centre
# stands in for the $w_j$ points of its cell, and makes up for their distance with a larger budget.
# We can add the covering's radius, which gives $G$, or the centre's own, which gives $G'$:
#
# $$
# \begin{aligned}
# G &= \frac1n \sum_j w_j\, g(c_j, y_j, \varepsilon + \eta), \\
# G' &= \frac1n \sum_j w_j\, g(c_j, y_j, \varepsilon + \eta_j).
# \end{aligned}
# $$
#
# ```{prf:theorem} A covering bounds the adversarial loss
# :label: covering-chain
# If the covering and the attack use the same norm, then for every model and every loss,
#
# $$ A(\varepsilon) \le G' \le G \le A(\varepsilon + 2\eta). $$
# ```
#
# The right half of the figure shows why. Every attack on a point lies inside the grown ball of its
# centre, so the worst loss in that ball is at least the point's own. That is the authors' argument,
# and it gives $A(\varepsilon) \le G$. The tighter $G'$ is our addition, and so is the last step,
# which says that the bound is no worse than an attacker with $2\eta$ more to spend.
#
# ```{admonition} Proof
# :class: dropdown
# Let $x_i$ lie in the cell of $c_j$, and write $B(x, r)$ for a ball. By the triangle inequality,
#
# $$
# \begin{aligned}
# B(x_i, \varepsilon) &\subseteq B(c_j, \varepsilon + \eta_j) \\
# &\subseteq B(c_j, \varepsilon + \eta) \subseteq B(x_i, \varepsilon + 2\eta).
# \end{aligned}
# $$
#
# The labels of $x_i$ and $c_j$ agree, and a maximum over a larger set is no smaller. Now average
# over $i$, in which $c_j$ appears $w_j$ times. Nothing changes if all the balls are cut by the same
# box of valid inputs.
# ```
#
# The theorem is about the covered points, and not about new ones. It is also about the true
# maximum. PGD finds less than that, so a $G$ computed by PGD certifies nothing. For a linear model,
# though, [chapter 1](../attacks/threats.ipynb) gave the maximum. Within a radius $r$, the logit of
# a rival class can gain on that of the true class by $r$ times the *dual norm* of the difference of
# their weights. The dual of $\ell_2$ is $\ell_2$, and $\ell_\infty$ and $\ell_1$ are each other's.
# `covering.worst_logits` returns each class's greatest margin over the true one.
#
# So we can check the chain exactly, for the cross-entropy and for the error rate, on random linear
# models in all three norms.


# %%
def worst(model, x, y, radius, norm=2):
    """Return each point's worst cross-entropy and worst error, as two rows."""
    margins = covering.worst_logits(model, x, y, radius, norm)
    loss = functional.cross_entropy(margins, y, reduction="none")
    return torch.stack([loss, margins.argmax(1) != y])


def chain(model, x, y, c, eps, norm=2):
    """Return the theorem's four terms, as rows, for the loss and for the error."""
    centres, shares = (
        (model, x[c.indices], y[c.indices]),
        torch.tensor(c.weights / len(x)),
    )
    terms = [
        worst(model, x, y, eps, norm).mean(1),
        worst(*centres, eps + c.radii, norm) @ shares,
        worst(*centres, eps + c.radius, norm) @ shares,
        worst(model, x, y, eps + 2 * c.radius, norm).mean(1),
    ]
    return torch.stack(terms).detach()


# %%
torch.manual_seed(p.seed)
steps = []
for norm in 1, 2, math.inf:
    c = covering.cover(x, k=10, norm=norm, labels=y)
    for _ in range(30):
        steps.append(
            chain(torch.nn.Linear(2, 2).double(), x, y, c, EPS, norm).diff(dim=0)
        )

# %% tags=["remove-input"]
run.theorem(
    "covering-chain",
    "The generalised loss lies between the adversarial losses at ε and at ε + 2η.",
    measure="The smallest step along the chain, over 90 linear models",
    value=torch.stack(steps).min().item(),
    form="{:.1g}",
    holds=at_least(-1e-12),
)

# %% [markdown]
# ## Generalised adversarial training
#
# To minimise $G$ or $G'$ is to train adversarially on the centres alone, with weights and a larger
# budget, which is what `covering.fit` does. The worst point comes from PGD, or from the formula
# above if the model is linear.
#
# We now minimise a bound and not the loss that we care about. How much can that cost? The theorem
# traps the bound between $A(\varepsilon)$ and $A(\varepsilon + 2\eta)$, and those two are close if
# $\eta$ is small and the loss does not change too fast.
#
# ```{prf:corollary} Convergence
# :label: covering-convergence
# Suppose that the loss of every model that we can choose is *$K$-Lipschitz*: it changes by at most
# $K$ times the distance that $x$ moves. Then a model that minimises $G$ or $G'$ has an
# $A(\varepsilon)$ within $2 K \eta$ of the least possible.
# ```
#
# ```{admonition} Proof
# :class: dropdown
# Every point of $B(x, \varepsilon + 2\eta)$ is within $2\eta$ of a point of $B(x, \varepsilon)$, so
# $A(\varepsilon + 2\eta) \le A(\varepsilon) + 2K\eta$. Let $\hat f$ minimise $G$, and let $f$ be
# any model. Then $A_{\hat f}(\varepsilon) \le G_{\hat f} \le G_f \le A_f(\varepsilon) + 2K\eta$.
# The same steps hold for $G'$.
# ```
#
# This is the guarantee that condensed sets lacked. With more centres the radius $\eta$ tends to 0,
# and training on the covering at $\varepsilon + \eta$ becomes as good as training on all the points
# at $\varepsilon$. Setting $\varepsilon = 0$ gives the same promise for the plain risk. To pass
# from the points to their distribution we need uniform convergence, as in the
# [last chapter](condensed.ipynb). Let us watch the gap close for linear models in the plane.

# %%
best = planar.linear(x, y, EPS)  # Adversarial training on all the points.
least = worst(best, x, y, EPS)
radii, terms = [], []
for k in p.counts:
    c = covering.cover(x, k, labels=y)
    model = planar.linear(
        x[c.indices], y[c.indices], EPS, eta=c.radii, weights=c.weights
    )
    radii.append(c.radius)
    terms.append(chain(model, x, y, c, EPS))
terms, last = torch.stack(terms), worst(model, x, y, EPS)[0]

# %% tags=["hide-input"]
axes = figures.panels(2)
for column, (ax, scale) in enumerate(zip(axes, (1, 100), strict=True)):
    for row, name, colour in (2, "$G$", figures.SKY), (1, "$G'$", figures.BLUE):
        ax.plot(
            radii,
            scale * terms[:, row, column],
            "o-",
            color=colour,
            label=f"bound {name}",
        )
    ax.plot(
        radii,
        scale * terms[:, 0, column],
        "s-",
        color=figures.RED,
        label=r"truth $A(\varepsilon)$",
    )
    ax.axhline(
        scale * least[column].mean(),
        color=figures.BLACK,
        ls=":",
        label="trained on all points",
    )
    ax.set(xlabel=r"covering radius $\eta$", xlim=(0, None), ylim=(0, None))
axes[0].set_ylabel("adversarial cross-entropy")
axes[1].set_ylabel("adversarial error (%)")
axes[0].legend()
page.show(
    axes[0],
    f"""Linear models trained on G′, with {p.counts[0]} centres a class at the right and
    {p.counts[-1]} at the left. As the radius falls, both bounds close in on the truth,
    and the truth on the best. A radius for each centre tightens the bound for free.""",
)
run.claim(
    "converges",
    "As η falls, training on a covering at ε + η reaches the best adversarial loss.",
    source="Chen and Selvan",
    quote="Robustness guarantee: "
    "L^adv(f*_Sn, ε) → L^adv(f*, ε) ← L^adv(f*_Tn, ε + η_n)",
    where="slides, Robustness-Aware Sampling",
    measure="Excess over training on all points, with the most centres, in the plane",
    value=estimates.ratio(last, least[0]) - 1,
    form="{:.1%}",
    holds=at_most(0.05),
    expect=(-0.005, 0.02),
)

# %% [markdown]
# The guarantee depends on the larger budget. To see what goes wrong without it, take a wide class
# and a narrow one, and cover each with a single centre. We train on the two centres, once at
# $\varepsilon$ and once at $\varepsilon + \eta_j$.

# %% tags=["hide-input"]
torch.manual_seed(p.seed)
sides = torch.arange(300) % 2
turn, reach = (
    2 * math.pi * torch.rand(300),
    torch.rand(300).sqrt() * (2.0 - 1.7 * sides),
)
discs = torch.stack([reach * turn.cos() + 3.1 * sides, reach * turn.sin()], 1).double()
c = covering.cover(discs, k=1, labels=sides)
axes = figures.panels(2, height=3.0, sharex=True, sharey=True)
for ax, eta, title in zip(
    axes, (0 * c.radii, c.radii), ("Plain", "Generalised"), strict=True
):
    model = planar.linear(
        discs[c.indices], sides[c.indices], EPS, eta=eta, weights=c.weights
    )
    planar.draw_plane(ax, discs, sides, model)
    for j, radius in zip(c.indices, EPS + eta, strict=True):
        planar.draw_balls(ax, discs[[j]], sides[[j]], radius)
    ax.set_title(
        f"{title}: {worst(model, discs, sides, EPS)[1].mean():.0%} adversarial error"
    )
    ax.set(xlim=(-2.7, 4.1), ylim=(-2.7, 2.7), xlabel="$x_1$")
axes[0].set_ylabel("$x_2$")
page.show(
    axes[0],
    """The circles are the balls that training defends. At ε alone (left), the line cuts
    through the wide class. With each centre's radius added (right), it clears both
    classes.""",
)

# %% [markdown]
# ## Finding the best covering
#
# Both ways of asking for a minimal covering are NP-hard. With a fixed radius the problem is *set
# cover*, and with a fixed number of centres it is *$k$-centre*. Let $D_{ij}$ be the distance
# between points $i$ and $j$ of one class.
#
# A good covering is easy to find. *Farthest first* {cite:p}`Gonzalez1985` keeps adding the point
# that is farthest from the centres so far. Say that it ends at radius $R$. Its $k$ centres and the
# farthest point are $k + 1$ points, all at least $R$ apart. Any $k$ balls that cover them put two
# in one ball, so the least radius lies between $R / 2$ and $R$.
#
# To find it, the authors ask how few balls of a radius $r$ will do. That is an integer programme,
# with a variable $s_j$ that is 1 if point $j$ is a centre and 0 if not:
#
# $$
# \min \sum_j s_j \quad \text{such that} \sum_{j:\ D_{ij} \le r} s_j \ge 1 \ \text{ for each } i.
# $$
#
# The least radius is one of the distances, so we bisect on those.


# %%
def farthest_first(D, k):
    """Return the radius of k centres that are chosen greedily."""
    nearest = D[0]  # Each point's distance to the centres so far.
    for _ in range(k - 1):
        nearest = np.minimum(nearest, D[nearest.argmax()])
    return nearest.max()


def fewest_balls(D, r, whole=True):
    ones, covers = np.ones(len(D)), optimize.LinearConstraint(1.0 * (r >= D), lb=1)
    return optimize.milp(ones, integrality=whole * ones, constraints=covers).fun


def least_radius(D, k):
    R = farthest_first(D, k)
    radii = np.unique(D[(D >= R / 2) & (D <= R)])
    first = bisect.bisect(radii, 0.5, key=lambda r: fewest_balls(D, r) < k + 0.5)
    return radii[first]


def distances(points):
    return spatial.distance.squareform(spatial.distance.pdist(points.flatten(1)))


digits, names = data.load("digits")
threes = digits[names == 3]
D = distances(threes[:80])
plain, fast = least_radius(D, 5), covering.cover(threes[:80], k=5)
print(f"Greedy: {farthest_first(D, 5):.3f}, least: {plain:.3f}")

# %% tags=["remove-input"]
run.theorem(
    "plain-programme",
    "The package's covering and its lower bound both equal the programme's optimum.",
    measure="Largest relative difference, on 80 threes",
    value=max(abs(end / plain - 1) for end in (fast.radius, fast.lower_bound)),
    form="{:.0e}",
    holds=(0, 1e-6),
)

# %% [markdown]
# The programme is too slow for a thousand points. `covering.cover` asks the same question, whether
# $k$ balls of radius $r$ can cover the class, and three ideas make it
# [far faster](../benchmarks/covering.ipynb).
#
# **Ask about a few points only.** Most points are easy, and get covered along with the hard ones.
# So keep a list of *witnesses*. If $k$ balls cannot cover the witnesses, they cannot cover the
# class. If they can, try them on the class, and add the points that they miss to the list.
#
# **Find a yes by local search.** Take a witness that no ball covers yet, and swap one centre for
# another that covers it, choosing the swap that uncovers least.
#
# **Prove a no by duality.** Give each witness a number $u_i \ge 0$, so that those within any one
# ball add up to at most 1. The balls of a covering collect every $u_i$ between them, and each
# collects 1 at most, so there are at least $\sum_i u_i$ balls. Where that does not exceed $k$, the
# solver splits the question by whether one particular ball is used. It can stop at any moment with
# a true covering and a true lower bound.

# %% [markdown]
# ## Dimension slows everything
#
# The guarantee needs a small $\eta$. But $k$ balls of radius $\eta$ have a volume of the order of
# $k \eta^d$, so to fill a region of dimension $d$ they need $\eta \gtrsim k^{-1/d}$. **Halving the
# radius takes $2^d$ times the centres.** We measure this with `farthest_first`, which is within a
# constant factor of the best, on random points in cubes of several dimensions. We keep $k$ well
# below the number of points, because once every point is a centre the radius is 0 in any dimension.

# %%
ks, dimensions = np.array([2, 4, 8, 16, 32]), [1, 2, 4, 8]


def radii_of(points):
    table = distances(points)
    return np.array([farthest_first(table, k) for k in ks])


def slope(eta):
    return np.polyfit(np.log(ks), np.log(eta), 1)[0]


torch.manual_seed(p.seed)
draws = [{d: radii_of(torch.rand(p.points, d)) for d in dimensions} for _ in range(10)]
etas = {f"cube, d = {d}": draws[0][d] for d in dimensions}
etas["threes"] = radii_of(threes)

# %% tags=["hide-input"]
(ax,) = figures.panels()
for (name, eta), marker in zip(etas.items(), "osD^v", strict=True):
    ax.loglog(
        ks,
        eta / eta[0],
        marker=marker,
        base=2,
        label=f"{name}: slope {slope(eta):.2f}",
    )
ax.set(xlabel="centres k", ylabel="radius, as a share of that for k = 2")
ax.set_xticks(ks, ks)
ax.set_yticks([1, 1 / 2, 1 / 4, 1 / 8, 1 / 16], ["1", "1/2", "1/4", "1/8", "1/16"])
ax.legend()
page.show(
    ax,
    """The radius falls roughly like k to the power -1/d. Handwritten threes are worse
    than a cube of eight dimensions.""",
)
run.claim(
    "curse",
    "The covering radius falls like k to the power -1/d.",
    source="This book",
    measure="The slope times -d, averaged over the cubes, for ten draws of the points",
    value=estimates.mean([np.mean([-d * slope(r[d]) for d in r]) for r in draws]),
    form="{:.2f}",
    holds=(2 / 3, 1.5),
    expect=(1.1, 1.45),
)

# %% [markdown]
# ## Where the bound is informative
#
# The dimension that counts is the one that the model sees. Suppose that it sees only a projection
# $Px$, where the matrix $P$ has a few orthonormal rows. A projection never lengthens a change, so
# an attack of $\ell_2$ length $\varepsilon$ on the pixels moves $Px$ by at most $\varepsilon$. We
# may therefore cover the *projected* points, and the bound still holds against attacks on the
# pixels. Here a linear model tells zeros from ones by their first few principal components, which
# are the directions in which the images vary most.

# %%
pixels, bits = digits[names < 2].flatten(1).double(), names[names < 2]
pixels = pixels - pixels.mean(0)
principal = torch.linalg.svd(pixels, full_matrices=False).Vh
found = {}
for count in p.components:
    z = pixels @ principal[:count].T
    c = covering.cover(z, k=25, labels=bits)
    model = planar.linear(
        z[c.indices], bits[c.indices], 1.0, eta=c.radii, weights=c.weights
    )
    truth, bound = chain(model, z, bits, c, 1.0)[:2].tolist()
    found[f"{count} components"] = [c.radius, bound[0], truth[0], bound[1], truth[1]]

# %% tags=["remove-input"]
forms = {"Radius η": "{:.2f}", "Loss: bound": "{:.3f}", "Loss: truth": "{:.3f}"}
forms |= {"Error: bound": "{:.1%}", "Error: truth": "{:.1%}"}
projected = pd.DataFrame(found, list(forms)).T
page.table(
    projected,
    f"""The bound G′ from 50 centres, and the adversarial loss and error on all
    {len(bits)} zeros and ones, at ε = 1. Guessing has a loss of log 2 = 0.693.""",
    forms,
)
run.claim(
    "informative",
    "In low dimension, a few centres certify a small adversarial error on all the points.",
    source="This book",
    measure="The bound on the error for zeros and ones, with the fewest components",
    value=projected["Error: bound"].iloc[0],
    form="{:.1%}",
    holds=(0, 0.1),
    expect=(0.025, 0.05),
)

# %% [markdown]
# ## Where it breaks
#
# The table shows the bound decaying as components are added. The radius grows until the balls of
# different classes overlap. An input in the overlap must then be given several labels at once, and
# the best that a model can do there is to guess among them. That argument does not depend on the
# model or on how it was trained.
#
# ```{prf:theorem} A floor under the generalised loss
# :label: covering-floor
# Take any input $z$, and the centres whose grown balls contain it. Suppose that they hold a share
# $s$ of the total weight, and that their labels, counted by weight, have entropy $H$. Then the
# generalised cross-entropy of every model is at least $s H$.
# ```
#
# ```{admonition} Proof
# :class: dropdown
# Let $\pi$ be the weighted distribution of those labels, and $q$ the model's probabilities at $z$.
# Each of those balls has a worst loss of at least $-\log q_{y_j}$, and the other balls have at
# least 0. So the generalised loss is at least $-s \sum_y \pi_y \log q_y$, and by Gibbs' inequality
# that is least when $q = \pi$.
# ```
#
# The floor is highest for a $z$ that lies in many balls of many classes. We try the mean image, a
# grey smudge that is fairly close to everything, with a covering of the raw pixels.

# %%
experiments, floors = setups.experiments(p), {}
for e in experiments:
    c, smudge = e.centres(p.k), e.train[0].mean(0)
    away, row = (c["x"] - smudge).flatten(1).norm(dim=1), [c["radii"].max().item()]
    for eta in c["radii"].max(), c["radii"]:
        held = (
            torch.bincount(c["y"], c["weights"] * (away <= e.eps + eta), 10)
            / c["weights"].sum()
        )
        row += [
            held.sum().item(),
            held.sum().item() * np.nan_to_num(stats.entropy(held)),
        ]
    floors[e.title.split(",")[0]] = row

# %% tags=["remove-input"]
run.keep("floors", floors)
forms = {"Radius η": "{:.2f}", "Share s for G": "{:.0%}", "Floor of G": "{:.2f}"}
forms |= {"Share s for G′": "{:.0%}", "Floor of G′": "{:.2f}"}
for label, result in run.both("floors").items():
    caption = (
        f"{label}: no model's loss can be below the floor. Guessing has log 10 = 2.30."
    )
    page.table(pd.DataFrame(result, list(forms)).T, caption, forms)
run.claim(
    "vacuous",
    "On pixels, no model has a generalised loss much below that of guessing.",
    source="This book",
    measure="The proved floor of G, as a share of log 10",
    value=min(row[2] for row in floors.values()) / math.log(10),
    form="{:.0%}",
    holds=at_least(0.8),
    expect={"quick": (0.88, 0.97), "full": (0.85, 1)},
)
page.say(
    f"""In $\\ell_\\infty$ it is worse still. The least radius for ten centres among the threes is
    {covering.cover(threes, 10, norm=math.inf).radius:g}, the whole range of a pixel, so every ball
    holds every image."""
)

# %% [markdown]
# The paper's abstract calls the method "provably robust by minimizing the generalized adversarial
# loss". The proof is right, but on pixels what it proves is no better than guessing. Training might
# still be a good heuristic with a part of the radius. So we train networks at
# $\varepsilon + t\, \eta_j$, for $t$ from 0 to 1, and attack them at $\varepsilon$ on test images.
# As a control, a random subset of the same size gets the same budget on average.

# %%
sweep = {}
for e in experiments:
    c = e.centres(p.k)
    typical = (c["weights"] * c["radii"]).sum().item() / c["weights"].sum().item()
    for kind, eta in ("Weighted covering", c["radii"]), ("Random", typical):
        for t in p.shares:
            nets = [
                e.trained(e.real_set(kind, p.k, seed), e.eps + t * eta, seed)[0]
                for seed in range(p.seed, p.seed + p.repeats)
            ]
            sweep[e.title, kind, t] = [e.right(m) for m in nets], [*map(e.robust, nets)]

# %% tags=["hide-input"]
rows = [
    [*key, name, *vars(100 * estimates.share(hits)).values()]
    for key, both in sweep.items()
    for name, hits in zip(("clean", "robust"), both, strict=True)
]
run.keep("shares", dict(k=p.k, rows=rows))
COLUMNS = ["experiment", "set", "t", "score", "value", "low", "high"]
for label, result in run.both("shares").items():
    frame = pd.DataFrame(result["rows"], columns=COLUMNS)
    for title, scores in frame.groupby("experiment", sort=False):
        axes = figures.panels(2, height=2.8, sharey=True)
        for (name, kind), part in scores.groupby(["score", "set"]):
            ax, colour = axes[name == "robust"], setups.SETS[kind]
            ax.plot(part.t, part.value, "o-", color=colour, label=kind)
            ax.fill_between(part.t, part.low, part.high, color=colour, alpha=0.2, lw=0)
            ax.set(xlabel="share t of the radius", ylabel=f"{name} accuracy (%)")
        axes[1].set_ylim(0, 100)
        axes[1].legend()
        page.show(
            axes[0],
            f"""{label} ({title}, {result["k"]} images a class, 95% intervals). Plain
            adversarial training is at t = 0, and the guarantee needs t = 1.""",
        )
run.claim(
    "whole-radius-hurts",
    "On pixels, training with the whole covering radius makes a network less robust.",
    source="This book",
    measure="Robust accuracy at the largest t minus that at the smallest, at its best",
    value=100
    * estimates.greatest(
        estimates.difference(
            sweep[e.title, "Weighted covering", max(p.shares)][1],
            sweep[e.title, "Weighted covering", min(p.shares)][1],
        )
        for e in experiments
    ),
    form="{:+.0f} points",
    holds=below(0),
    expect={"quick": (-68, -35), "full": (-12, 2)},
)

# %% [markdown]
# The two sets behave alike. Extra budget brings little on digits, and on CIFAR-10 a fifth of the
# radius helps both. The whole radius asks the network to give different labels to the same input,
# and training collapses long before that.
#
# The authors' code does not add $\eta$ to the budget, so their experiments may not have met
# this. The theorem is true, and it is useful where the data, as the model sees them, have few
# dimensions.
#
# ## On your own data
#
# **Before you rely on a covering, compare its radius with the gap between classes.** Here
# scikit-learn's small digits stand in for your data. If the radius is well below the gap, pass
# `eta=own.radii` to `fit` as well.

# %%
inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
inputs = inputs.float() / 16
own = covering.cover(inputs, k=10, labels=labels)
apart = torch.cdist(inputs, inputs).where(labels != labels[:, None], torch.inf).amin(1)
print(f"Radius {own.radius:.2f}, median distance to another class {apart.median():.2f}")

torch.manual_seed(0)
mine = torch.nn.Sequential(
    torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
)
kept, recipe = (inputs[own.indices], labels[own.indices]), training.Recipe(epochs=150)
covering.fit(mine, *kept, recipe, eps=0.3, norm=2, weights=own.weights)
print(f"Accuracy on all the points: {training.accuracy(mine, inputs, labels):.0%}")

# %% [markdown]
# ## Before and since
#
# Farthest first is as good as a fast method can promise: unless P = NP, none is always within less
# than a factor of 2 {cite:p}`Gonzalez1985,HochbaumShmoys1985`. {cite:t}`SenerSavarese2018` brought
# $k$-centre coverings to deep learning, to choose which images to label. They cover a network's
# features and not the pixels, which keeps the radius small but ties the set to that network.
#
# ## What held

# %% tags=["remove-input"]
run.finish()

# %% [markdown]
# The `full` profile covers all of MNIST and CIFAR-10, and repeats the last experiment on both with
# three seeds. Its network is the MLP, and [chapter 5](condensed.ipynb) lists how the training
# differs from the published one.
#
# ## Exercises
#
# ```{exercise}
# :label: weights-repair
# Centres are not an i.i.d. sample either. Cover 1,000 normal numbers, and measure the largest gap
# between the centres' distribution function and the true one, without weights and with them.
# ```
#
# ```{solution} weights-repair
# :class: dropdown
# The centres spread evenly over the range of the data, so they favour the tails however many there
# are. The weights repair this: moving each point to its centre moves it by at most $\eta$.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
normal = np.random.default_rng(p.seed).normal(size=1000)
for k in 10, 40, 160:
    c = covering.cover(normal, k)
    gaps = [
        stats.kstest(normal[c.indices].repeat(w), "norm")[0] for w in (1, c.weights)
    ]
    print(f"k = {k}: {gaps[0]:.2f} without weights, {gaps[1]:.2f} with them")

# %% [markdown]
# ```{exercise}
# :label: fractional-balls
# Let `fewest_balls` take fractions of a ball, which makes it a linear programme. Its optimum is the
# best $\sum_i u_i$. For the 80 threes, does it prove that five balls cannot do better than they
# did?
# ```
#
# ```{solution} fractional-balls
# :class: dropdown
# No. Just below the least radius, six whole balls are needed but fewer than five in fractions, and
# so the solver must split the question. A little further below, the fractions settle it alone.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
for share in 0.9999, 0.99, 0.97:
    counts = [fewest_balls(D, share * plain, whole) for whole in (False, True)]
    print(f"At {share:.2%} of it: {counts[0]:.2f} in fractions, {counts[1]:.0f} whole")
