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
# # 8. Closing the gap
#
# The [last chapter](jacobian.ipynb) ended with an upper bound that was several times the steepest
# Jacobian we could find. The constant lies somewhere between the two, but near which? This chapter
# squeezes the constant from both sides until, on a small network, they meet. You will learn
#
# - how to search for a steep input when the thing to maximise has no gradient;
# - how the paper's branching works, and why it can stall above the truth;
# - where the linear bound loses most, and how a *quadratic certificate* wins it back;
# - how each bound fares as the box, the width and the depth grow.
#
# The certificate and the exact search go beyond {cite:t}`Shi2022`.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # Or "full", or "paper".
changes = {}  # Your own values for the parameters below, such as {"seconds": 10}.

# %% tags=["hide-input"]
import itertools
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import nn

from robnb import data, figures, lipschitz, models
from robnb.book import notebook, page
from robnb.book.claims import at_least
from robnb.experiments import lipschitz_setups as setups
from robnb.experiments.lipschitz_setups import STYLES
from robnb.lipschitz import backward, quadratic
from robnb.propagation import Clock

run = notebook.start("lipschitz/gap", profile, changes)
p = run.p

# %% [markdown]
# ## Three sources of slack
#
# Recall that a row of the Jacobian is $g_0$, where $g_{i-1} = W_i^\top (d_i \odot g_i)$ and $d_i$
# holds the ReLUs' derivatives in layer $i$. A *pattern* sets that of every
# [unstable neuron](../reference/glossary.md#unstable-neuron) to 0 or 1, and so fixes the
# Jacobian. We say that a pattern *occurs* if some input in the box has it. The constant is the
# largest $\|g_0\|_1$ over the patterns that occur. The linear bound can exceed it for three
# reasons:
#
# 1. It may call a neuron unstable that in fact never switches.
# 2. It lets every entry of $g_0$ choose its own worst derivatives, although all entries share one
#    pattern.
# 3. It counts patterns that do not occur.
#
# The first is a matter of better forward bounds. With `optimise=True`, the slope of each ReLU's
# lower line is tuned by gradient descent, as in the authors' code. This is alpha-CROWN, and it
# helps only when it shows a neuron to be stable.
#
# To see the other two, we take a network with two inputs and ten hidden neurons. It is so small
# that we can list all its patterns, and find those that occur by trying a fine grid of inputs. The
# figure also previews the three methods of this chapter.

# %%
torch.manual_seed(1)
small, origin = models.mlp((2,), (5, 5), 1).double(), torch.zeros(1, 2).double()
W1, W2, W3 = (layer.weight.detach() for layer in small[1::2])

patterns = torch.tensor(list(itertools.product([0.0, 1.0], repeat=10))).double()
local, _ = lipschitz.propagate(small, origin - 8, origin + 8)
base, span = (
    torch.cat([getattr(g, part) for g in local.gates]) for part in ("base", "span")
)
allowed = ((patterns == base) | (span != 0)).all(1)  # Stable neurons are fixed.
norms = ((W3 * patterns[:, 5:]) @ W2 * patterns[:, :5] @ W1).abs().sum(1)

grid = torch.cartesian_prod(*[torch.linspace(-8, 8, 800).double()] * 2)
signs = torch.cat([small[:2](grid), small[:4](grid)], 1) > 0
occurring = norms[(signs.long() @ 2 ** torch.arange(9, -1, -1)).unique()]
on_small = {
    m: lipschitz.bound(small, origin, 8, m)
    for m in ("linear", "quadratic", "bab", "auto")
}

# %% tags=["hide-input"]
(ax,) = figures.panels(height=2.8)
ax.figure.set_figwidth(7.6)
bins = np.linspace(0, float(norms[allowed].max()), 40)
ax.hist(norms[allowed], bins, color="#cfcfcf", label=f"all {allowed.sum():,} patterns")
ax.hist(occurring, bins, color=figures.BLACK, label=f"the {len(occurring)} that occur")
for method, b in on_small.items():
    ax.axvline(b.upper, ls="--" if method == "bab" else "-", **STYLES[method])
ax.set(xlabel=r"norm $\|g_0\|_1$", ylabel="patterns", yscale="log", ylim=(0.5, None))
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
page.show(
    ax,
    """The constant is the rightmost black bar. The linear bound lies beyond every
    pattern, which is the second source of slack. Branching ends at the worst pattern,
    although it does not occur, which is the third. Only the search ends at the
    constant.""",
)
run.theorem(
    "search-is-exact",
    "The search returns the largest norm among the patterns that occur.",
    measure="Relative difference from a grid of 640,000 inputs",
    value=abs(on_small["auto"].upper / occurring.max() - 1),
    form="{:.0e}",
    holds=(0, 1e-6),
)

# %% [markdown]
# ## From below: a witness
#
# A lower bound needs only one steep input, which we call a *witness*. A grid can find it in two
# dimensions, but in 784 we must climb towards it. The difficulty is that the Jacobian is constant
# on each linear piece of the network, so the gradient of its norm with respect to $x$ is zero.
#
# The remedy is to use the true derivatives when we compute the norm, but to treat each derivative
# as a smooth sigmoid of its pre-activation when we differentiate. That tells us which way to move
# $x$ to switch the neurons that would help. Every result of `bound` carries the best input that was
# found, as `witness`. Its `lower` is the norm *attained* there, which anyone can check.

# %%
train = partial(
    setups.trained,
    dataset=p.dataset,
    images=p.training_images,
    epochs=p.epochs,
    seed=p.seed,
)
deep = train(
    setups.MNIST_NETWORKS["Deep MLP"]
).cpu()  # Four hidden layers of 64 neurons.
(x,) = setups.first_inputs(p.dataset, 1)
witness = lipschitz.bound(deep, x, p.eps, "quadratic", time_limit=np.inf).witness
jacobians = [
    torch.autograd.functional.jacobian(deep, point)[0, :, 0, 0]
    for point in (x, witness)
]
steepest = [J[J.abs().sum((1, 2)).argmax()] for J in jacobians]

# %% tags=["hide-input"]
axes = figures.panels(4, height=2.1)
figures.pictures(axes[::2], [x[0], witness[0]])
for ax, row in zip(axes[1::2], steepest, strict=True):
    ax.imshow(
        row, "RdBu_r", vmin=-steepest[1].abs().max(), vmax=steepest[1].abs().max()
    )
    ax.set(title=f"norm {row.abs().sum():.0f}", xticks=[], yticks=[], frame_on=False)
axes[0].set_title("the input")
axes[2].set_title("the witness")
page.show(
    axes[0],
    """The centre of the box and the witness inside it, each beside the largest row of
    its Jacobian (red is positive and blue negative). They look alike, but the witness
    is steeper.""",
)

# %% [markdown]
# ## From above: branching
#
# The paper treats the second source of slack by cases. It picks an unstable neuron, and bounds the
# backward graph once with that derivative at 0 and once at 1. Every pattern falls under one of the
# two cases, so the larger of the two bounds is valid. It is also tighter than before, because the
# entries of $g_0$ now agree about one neuron. The case with the larger bound is then split again,
# and so on.
#
# Here is one such step on the small network. The first function is the last chapter's linear bound,
# written out for two hidden layers. It takes a partial pattern $d$, in which $\tfrac12$ stands for
# "unknown", so that $m = d$, and $r = \tfrac12$ just there.


# %%
def chord(L, U):
    P = (U.abs() - L.abs()) / (U - L + 1e-300)
    return P, L.abs() - P * L


def linear_bound(d):
    (m1, m2), (r1, r2) = d.chunk(2), ((d == 0.5) / 2).chunk(2)
    middle, half = m2 * W3[0], r2 * W3[0].abs()  # The box of a_2.
    P, Q = chord(middle @ W2 - half @ W2.abs(), middle @ W2 + half @ W2.abs())

    def upper(A):  # Of A a_1.
        B = (A * m1 + A.abs() * r1 * P) @ W2.T
        return A.abs() @ (r1 * Q) + B @ middle + B.abs() @ half

    P0, Q0 = chord(-upper(-W1.T), upper(W1.T))
    return (upper(W1 @ P0) + Q0.sum()).item()


def split(d):
    """Return the two cases of the neuron whose worse case has the least bound."""
    eye, unknown = torch.eye(len(d)).double(), (d == 0.5).nonzero()[:, 0]
    pairs = [(d - eye[j] / 2, d + eye[j] / 2) for j in unknown]
    return min(pairs, key=lambda pair: max(map(linear_bound, pair)))


root = base + span / 2
cases = torch.stack([root, *split(root)])
before, off, on = map(linear_bound, cases)

# %% tags=["remove-input"]
partial_patterns, first = cases[:, span != 0], torch.zeros(3, dtype=torch.long)
theirs = backward.bound_gradients(local, Clock(), "optimal", first, partial_patterns)
run.theorem(
    "plain-branching-agrees",
    "The package bounds the whole box and both cases as the plain code does.",
    measure="Largest relative difference among the three bounds",
    value=(theirs.norm / theirs.norm.new_tensor([before, off, on]) - 1).abs().max(),
    form="{:.0e}",
    holds=(0, 1e-6),
)
page.say(f"""
    The bound is {before:.3f} before the split, and the two cases have {off:.3f} and
    {on:.3f}. Trying every neuron costs too much on a real network, so the package takes
    the one that can add most to the norm, and bounds many cases at once.
""")

# %% [markdown]
# This is [branch and bound](../reference/glossary.md#branch-and-bound), which verifiers use in the
# same way on the forward graph {cite:p}`Bunel2018,Wang2021`. We keep the cases of all the outputs
# in one queue, with the largest bound at its head. No time then goes to an output that cannot be
# the steepest, and the head of the queue is a valid bound whenever we stop.
#
# Each split settles one neuron and doubles the cases. With 40 unstable neurons that can work, and
# with 4,000 it cannot. We need a bound that makes the entries agree about *all* derivatives at
# once.
#
# ## From above: a quadratic certificate
#
# As before, write a derivative's range as $m \pm r$. The product $a = d \odot g$ is then its
# midpoint value plus an unknown deviation:
#
# $$
# a = m \odot g + r \odot w, \qquad w_j^2 \le g_j^2 .
# $$
#
# The vector $w$ holds all that we do not know about the layer's derivatives. Two lines could only
# approximate this constraint, but a quadratic states it exactly. So we pass a quadratic form
# through the layers in place of a linear function. Its cross terms remember that different entries
# of $g_0$ depend on the same $w$. There are three steps.
#
# 1. **Turn the norm into a quadratic form.** For any positive weights $\lambda_j$, the
#    Cauchy-Schwarz inequality gives
#    $\|g_0\|_1^2 \le (\sum_j \lambda_j) (\sum_j g_{0j}^2 / \lambda_j)$. Since $g_0 = W_1^\top a_1$,
#    the last sum is a quadratic form $a_1^\top Q_1 a_1$.
# 2. **Remove one layer's derivatives.** For any $\mu_j \ge 0$, the term $\mu_j (g_j^2 - w_j^2)$ is
#    never negative, so we may add it to an upper bound. These are Lagrange multipliers. If they are
#    large enough, the sum is concave in $w$, and we can maximise it over *all* $w$ in closed form.
# 3. **Repeat.** What is left is a quadratic form in $g_1 = W_2^\top a_2$, and so one in $a_2$. At
#    the top there are no derivatives left, and the form is a number.
#
# The theorem records what these steps do to the matrix $Q$.
#
# ```{prf:theorem} Quadratic certificate
# :label: quadratic-certificate
# Choose positive numbers $\lambda$ for the inputs and $\mu$ for the unstable neurons. In each
# layer, let $M$, $R$ and $D$ be the diagonal matrices of $m$, $r$ and $\mu$, with $\mu = 0$ for a
# stable neuron. Starting from $Q_1 = W_1 \operatorname{diag}(\lambda)^{-1} W_1^\top$, define
#
# $$
# \begin{aligned}
# H_i &= D - R Q_i R, \\
# S_i &= M Q_i M + D \\
# &\quad + M Q_i R\, H_i^{-1} R Q_i M, \\
# Q_{i+1} &= W_{i+1} S_i W_{i+1}^\top ,
# \end{aligned}
# $$
#
# where $H_i$ and its inverse are taken on the unstable neurons only. If every $H_i$ is positive
# definite, then on the whole box, and for every output $k$,
#
# $$
# \|\nabla f_k\|_1^2 \le (Q_n)_{kk} \sum_j \lambda_j .
# $$
# ```
# ```{admonition} Proof
# :class: dropdown
# By the Cauchy-Schwarz inequality,
# $\|g_0\|_1^2 \le \sum_j \lambda_j \cdot \sum_j g_{0j}^2 / \lambda_j$. Since $g_0 = W_1^\top a_1$,
# the second factor is $a_1^\top Q_1 a_1$. Now take any layer, and drop its index. With $w = 0$ on
# stable neurons, $w^\top D w \le g^\top D g$, and so
#
# $$
# \begin{aligned}
# a^\top Q a &\le (M g + R w)^\top Q (M g + R w) \\
# &\quad - w^\top D w + g^\top D g \\
# &= g^\top (M Q M + D) g \\
# &\quad + 2 w^\top R Q M g - w^\top H w .
# \end{aligned}
# $$
#
# As $H$ is positive definite, the last two terms are largest at $w = H^{-1} R Q M g$, where they
# equal $g^\top M Q R H^{-1} R Q M g$. Substituting $g_i = W_{i+1}^\top a_{i+1}$ gives
# $a_i^\top Q_i a_i \le a_{i+1}^\top Q_{i+1} a_{i+1}$. At the top, $a_n$ is the $k$-th unit vector.
# ```
#
# Finding the best multipliers is a semidefinite programme, a relative of LipSDP
# {cite:p}`Fazlyab2019` and of diagonal scaling in robust control. We need no solver for it, because
# the theorem holds for *any* multipliers that make each $H_i$ positive definite. A cheap iteration
# proposes them, and a Cholesky factorisation of each $H_i$, which exists only for a positive
# definite matrix, proves that they are allowed.
#
# The code is folded below, because it is written for speed and is harder to read than the theorem.
# It first multiplies out the stable neurons, so that its matrices are only as large as the number
# of unstable ones. The same recursion bounds the $\ell_2$ constant: with all $\lambda_j = 1$ there
# is no need for step 1, and the constant's square is at most the largest eigenvalue of $Q_n$.

# %% tags=["remove-input", "hide-output"]
page.source(quadratic.certify)

# %% [markdown]
# ## The exact search
#
# For the third source of slack we branch again, with the certificate as the bound of each case.
# Sooner or later the head of the queue is a complete pattern. With all derivatives fixed, every
# pre-activation is a linear function of the input, so asking whether the pattern occurs is a linear
# programme. If it does not, we drop it. If it does, the programme returns an input that attains the
# largest bound in the queue. That input is a witness, and its norm *is* the constant.
#
# `method="auto"` runs the linear bound, the certificate and the search in turn. Here it races
# LipBaB and the paper's branching, on the paper's MLP.

# %%
mlp = train(setups.MNIST_NETWORKS["MLP"])
race = {
    m: lipschitz.bound(mlp, x, p.eps, m, time_limit=p.seconds)
    for m in ("lipbab", "bab", "auto")
}


# %% tags=["hide-input"]
def thinned(b):
    steps = np.array([*b.history, (b.seconds, b.lower, b.upper)])
    return steps[np.unique(np.geomspace(1, len(steps), 60).round().astype(int)) - 1]


run.keep("race", {method: thinned(b) for method, b in race.items()})
panels = run.both("race")
axes = figures.panels(len(panels), height=3.3)
for ax, (title, histories) in zip(axes, panels.items(), strict=True):
    for method, history in histories.items():
        seconds, lower, upper = np.array(history).T
        ax.step(seconds, upper, where="post", **STYLES[method])
    ax.step(seconds, lower, where="post", **STYLES["lower"])
    ax.set(
        title=title,
        xscale="log",
        xlabel="seconds",
        ylim=(0, 1.15 * histories["lipbab"][0][2]),
    )
axes[0].set_ylabel("bound on the constant")
axes[0].figure.legend(
    *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4
)
page.show(
    axes[0],
    """The upper bounds fall towards the attained norm (black). The red curve drops
    first to the linear bound and then to the certificate, and the search does the
    rest.""",
)
auto = race["auto"]
run.claim(
    "closes-the-gap",
    "On the paper's MLP, the search finds the exact constant within seconds.",
    source="This book",
    measure="Upper bound over attained norm at the time limit",
    value=auto.upper / auto.lower,
    form="{:.6f}",
    holds=(1, 1 + 1e-6),
    partly=(1, 1.1),
    expect={"quick": (1, 1.3), "full": (1, 2)},
)

# %% [markdown]
# ## Tightness against the box, the width and the depth
#
# Without branching, how far is each bound from the steepest input that we can find? We vary the box
# on a digit classifier with four hidden layers of 64 neurons. For width and depth we use the
# synthetic task in the authors' code. It gives random labels to 80 points of the cube
# $[0, 1]^{16}$, and every other point takes the label of the nearest of them. The box lies at the
# centre of the cube. Each point of a curve is one network and one box.


# %%
def compare(model, x, eps, seconds=np.inf):
    """Return the three upper bounds and the attained norm."""
    net = lipschitz.read(model, x)
    found = {
        m: lipschitz.bound(net, x, eps, m, time_limit=np.inf)
        for m in ("recurjac", "linear")
    }
    found["quadratic"] = lipschitz.bound(net, x, eps, "quadratic", time_limit=seconds)
    return {m: b.upper for m, b in found.items()} | {"lower": found["quadratic"].lower}


generator = torch.Generator().manual_seed(p.seed)
points, centres = torch.rand(7080, 16, generator=generator).split([7000, 80])
labels = torch.randint(10, (80,), generator=generator)[
    torch.cdist(points, centres).argmin(1)
]


def synthetic(hidden):
    model = setups.fitted(
        partial(models.mlp, (16,), hidden), points, labels, 10, p.seed
    )
    return compare(model, torch.full((1, 16), 0.5), p.eps)


sweeps = {
    "half-width ε": [(eps, compare(deep, x, eps)) for eps in p.epsilons],
    "width, with two hidden layers": [(w, synthetic([w, w])) for w in p.widths],
    "hidden layers, of width 32": [(n, synthetic([32] * n)) for n in p.depths],
}

# %% tags=["hide-input"]
BOUNDS = ["recurjac", "linear", "quadratic"]
run.keep("sweeps", sweeps)
for title, kept in run.both("sweeps").items():
    axes = figures.panels(3, height=2.9, sharey=True)
    for ax, (label, rows) in zip(axes, kept.items(), strict=True):
        at = [value for value, _ in rows]
        for method in BOUNDS:
            ax.plot(
                at,
                [row[method] / row["lower"] for _, row in rows],
                "o-",
                **STYLES[method],
            )
        ax.set(xlabel=label, xscale="log", yscale="log")
        ax.yaxis.set_major_formatter("{x:g}")
        if isinstance(at[0], int):
            ax.set_xticks(at, map(str, at))
            ax.set_xticks([], minor=True)
    axes[0].set_ylabel("bound over attained norm")
    axes[1].legend(loc="upper left")
    page.show(
        axes[0],
        f"""{title}. A ratio of 1 is exact. The methods agree on small boxes, and part
        as more derivatives become unknown.""",
    )
by_eps, _, by_depth = sweeps.values()
run.claim(
    "certificate-halves",
    "On a large box, the certificate is at least twice as tight as the linear bound.",
    source="This book",
    measure="Linear bound over the certificate, on the deep MLP at the largest ε",
    value=by_eps[-1][1]["linear"] / by_eps[-1][1]["quadratic"],
    form="{:.1f}×",
    holds=(2, np.inf),
    expect={"quick": (5, 8.5), "full": (6, 14)},
)

# %% [markdown]
# On a small box few derivatives are unknown, the linear bound is nearly exact, and the certificate
# has little to add. On a large one all derivatives are unknown, so the curves level off: from there
# on, each bound is a *global* Lipschitz constant. With depth, the errors of successive layers
# multiply.
#
# ## Convolutional networks
#
# Earlier methods handled only small MLPs. The paper's headline is that it scales to networks with
# four convolutions, on CIFAR-10 and Tiny-ImageNet, and that there it is "up to 20X" tighter than
# RecurJac. LipMIP and LipBaB cannot handle networks of this size. RecurJac's own program takes only
# MLPs, so the paper ran its relaxation in the new framework, as we do.
#
# The `full` profile trains the paper's four architectures, on part of the data and without
# augmentation. The `quick` profile makes narrow versions for the digits, and gives them a larger
# box. A name such as 4C2F means four convolutions and two fully connected layers.
#
# For Tiny-ImageNet, `full` trains on validation images other than the one whose box it bounds. The
# poster gives no $\varepsilon$ for these networks, and the ratio depends strongly on it and on the
# training, so this tests the claim at one setting only, and on one
# image for each network.
#
# What makes this affordable is that a neuron depends only on its receptive field. The engine
# bounds a few neighbouring neurons together, and touches only the entries that they reach.

# %%
cnns = {}
for dataset, count in zip(p.cnn_datasets, p.cnn_training_images, strict=True):
    if (
        dataset == "tiny-imagenet" and count < 7000
    ):  # A small run makes do with validation images.
        images, classes = data.load(dataset, "test", p.cnn_images + count)
        training_set = images[p.cnn_images :], classes[p.cnn_images :]
    else:
        training_set = data.load(dataset, "train", count)
    for convolutions in 2, 4:
        network = partial(setups.colour_cnn, dataset, convolutions, p.cnn_channels)
        model = setups.fitted(network, *training_set, p.cnn_epochs, p.seed)
        rows = [
            compare(model, image, p.cnn_eps, p.cnn_seconds)
            for image in setups.first_inputs(dataset, p.cnn_images)
        ]
        cnns[f"{dataset}\n{convolutions}C2F"] = pd.DataFrame(rows).mean().to_dict()

# %% tags=["hide-input"]
run.keep("cnns", cnns)
panels = run.both("cnns")
axes = figures.panels(
    len(panels), height=3.3, width_ratios=[len(rows) for rows in panels.values()]
)
for ax, (title, rows) in zip(axes, panels.items(), strict=True):
    best = [
        row | {"quadratic": min(row["quadratic"], row["linear"])}
        for row in rows.values()
    ]
    for i, method in enumerate([*BOUNDS, "lower"]):
        heights = [row[method] for row in best]
        bars = ax.bar(
            np.arange(len(rows)) + 0.22 * (i - 1.5), heights, 0.21, **STYLES[method]
        )
        ax.bar_label(
            bars, [f"{h:,.0f}" if h >= 10 else f"{h:.2g}" for h in heights], size=6.5
        )
    ax.set(title=title, yscale="log", xticks=range(len(rows)), xticklabels=list(rows))
    ax.set_ylim(bottom=min(row["lower"] for row in rows.values()) / 10 or None)
axes[0].set_ylabel("bound on the constant")
axes[0].figure.legend(
    *axes[0].get_legend_handles_labels(),
    loc="outside lower center",
    ncols=2 * len(panels),
)
page.show(
    axes[0],
    """The nearer a bar is to the black one, the tighter the bound. Note the logarithmic
    scale. Where the certificate does not fit the time limit, its bar is the linear
    bound.""",
)


def ratio(a, b):
    return (a + 1e-30) / (
        b + 1e-30
    )  # A network whose neurons are all off has the constant 0.


for title, rows in panels.items():
    gains = sorted(ratio(row["recurjac"], row["linear"]) for row in rows.values())
    page.say(f"""
        In {title.lower().replace("recorded", "the recorded")}, RecurJac's bound is from
        {gains[0]:.1f} to {gains[-1]:.1f} times the linear one, with a median of
        {np.median(gains):.1f} over the networks.
    """)
gain = max(ratio(row["recurjac"], row["linear"]) for row in cnns.values())
run.claim(
    "twenty-times-recurjac",
    "On CNNs for CIFAR-10 and Tiny-ImageNet, the bound is up to 20 times tighter "
    "than RecurJac.",
    source="Shi et al.",
    quote="Up to 20X tighter bounds than RecurJac.",
    where="the poster, under the results for CNNs",
    needs={"cnn_datasets": ("cifar10", "tiny-imagenet")},
    measure="Largest ratio of RecurJac's bound to the linear one",
    value=gain,
    form="{:.1f}×",
    holds=at_least(20),
    partly=(2, 20),
    paper="20×",
    expect={"quick": (2, 30), "full": (10, 150)},
)
everything = [row for rows in sweeps.values() for _, row in rows] + list(cnns.values())
run.theorem(
    "bounds-above-witnesses",
    "No bound in this chapter is below its witness.",
    measure="Smallest ratio of a bound to the attained norm",
    value=min(
        *(ratio(row[m], row["lower"]) for row in everything for m in BOUNDS),
        *(b.upper / auto.lower for b in race.values()),
    ),
    form="{:.3f}",
    holds=(1, np.inf),
)

# %% [markdown]
# ## Where it breaks

# %%
stuck = lipschitz.bound(deep, x, p.eps, "quadratic", time_limit=np.inf)

# %% tags=["remove-input"]
deepest = by_depth[-1][1]
page.say(f"""
    **The search is exponential.** The deep MLP has {sum(stuck.unstable)} unstable
    neurons at ε = {p.eps}, far too many to split. The certificate and the witness leave
    its constant between {stuck.lower:.0f} and {stuck.upper:.0f}, and the result says so
    with `exact={stuck.exact}`.

    **Few inputs mean few patterns.** The certificate allows every pattern of the
    unstable neurons. That costs little if the input has enough dimensions to switch the
    neurons independently. The synthetic task has only 16, and on its deepest network
    the certificate is {deepest["quadratic"] / deepest["lower"]:.1f} times the attained
    norm.

    **The certificate is cubic** in the number of unstable neurons, and needs one
    factorisation for each output. It is skipped when that would not fit the time or the
    memory.

    **Arithmetic is not exact.** Bounds are computed in float64 and raised by one part
    in $10^9$, but without directed rounding. They describe the network over the real
    numbers.
""")

# %% [markdown]
# ## What held

# %% tags=["remove-input"]
run.finish()

# %% [markdown]
# | | The paper | `full` |
# |---|---|---|
# | Training the colour CNNs | All images, augmented | 10,000 and 5,000 images, as they are |
# | Test inputs for each of them | An average over several | An average over ten |
# | Half-width of their boxes | Not on the poster | 1/255 |
#
# The `paper` profile trains on the whole data sets, and gives the race 60 seconds and each
# certificate 120. Its time limits add up to about an hour and a half, and it needs a GPU.
#
# ## Exercises
#
# ```{exercise}
# :label: branch-to-the-end
# Turn `split` into the whole of branch and bound, by always splitting the case with the largest
# bound. Where does it end on the small network?
# ```
#
# ```{solution} branch-to-the-end
# :class: dropdown
# It ends when the worst case is a complete pattern. That is the worst of all patterns, which is the
# dashed line of the first figure.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
queue = [root]
while ((d := queue.pop()) == 0.5).any():
    queue = sorted([*queue, *split(d)], key=linear_bound)
print(f"{linear_bound(d):.3f}, and the package has {on_small['bab'].upper:.3f}")

# %% [markdown]
# ```{exercise}
# :label: hadamard-layer
# Let $f(x) = \sum_j \operatorname{relu}(z_j)$ with $z = W x$, where $W$ is a $64 \times 64$ matrix
# of $\pm 1$ with orthogonal columns, and let all derivatives be unknown. What does the linear bound
# give? Show that the constant is at most $64^{3/2} = 512$.
# ```
#
# ```{solution} hadamard-layer
# :class: dropdown
# Each entry of $g_0 = W^\top d$ picks its own derivatives and reaches 32 or more, so the linear
# bound is above 2,000. But for one shared $d$,
# $\|g_0\|_1 \le 8 \|W^\top d\|_2 = 64 \|d\|_2 \le 512$. The certificate does better still, because
# it splits $d$ into $\tfrac12 \pm \tfrac12$.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
from scipy.linalg import hadamard

spread = nn.Sequential(
    nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 1, bias=False)
)
spread.load_state_dict(
    {"0.weight": torch.tensor(hadamard(64)), "2.weight": torch.ones(1, 64)}
)
for method in "linear", "quadratic":
    print(lipschitz.bound(spread, torch.zeros(1, 64), 1, method))

# %% [markdown]
# ```{exercise}
# :label: branching-stalls
# The function $\operatorname{relu}(x - 1) - \operatorname{relu}(-x - 1)$ has slope 1 or 0. What
# will the paper's branching return on $[-2, 2]$, however long it runs?
# ```
#
# ```{solution} branching-stalls
# :class: dropdown
# It returns 2, from the pattern with both neurons on. That needs $x > 1$ and $x < -1$ at once,
# which only the linear programme notices.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
shrink = models.mlp((1,), (2,), 1)
weights = [[1], [-1]], [-1, -1], [[1, -1]], [0]
shrink.load_state_dict(
    dict(zip(shrink.state_dict(), map(torch.tensor, weights), strict=True))
)
for method in "bab", "auto":
    print(lipschitz.bound(shrink, torch.zeros(1, 1), 2, method))

# %% [markdown]
# ```{exercise}
# :label: slopes-help
# For which boxes does slope optimisation tighten the linear bound of the deep MLP?
# ```
#
# ```{solution} slopes-help
# :class: dropdown
# It helps on boxes of middling size, and even there only a little. On a tiny box the forward bounds
# are already tight, and on a large one every neuron really is unstable.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
for eps in 0.001, 0.02, 0.3:
    plain, tuned = (
        lipschitz.bound(deep, x, eps, "linear", optimise=o) for o in (False, True)
    )
    counts = f"{sum(plain.unstable)} -> {sum(tuned.unstable)} unstable"
    print(f"eps = {eps}: {counts}, bound {plain.upper:.0f} -> {tuned.upper:.0f}")
