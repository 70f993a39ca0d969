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
# # 15. The defences on one yardstick
#
# Each paper in this book measures its defence in its own way: with its own data, its own norm, and
# either attacks or certificates. So none of them can tell you which defence to use. Here they all
# get the same digits, the same number of training steps and the same threat, and we measure each
# from both sides. You will learn
#
# - how adversarial training, certified training, a covering, a generative classifier and smoothing
#   compare;
# - how to attack a smoothed classifier, and so to test its certificate;
# - whether a generative classifier is a good thing to smooth;
# - which defence to choose, and when.
#
# All of this goes beyond the four papers.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # Or "full", or "paper".
changes = {}  # Your own values for the parameters below, such as {"sigma": 0.25}.

# %% tags=["hide-input"]
import math
import time

import numpy as np
import pandas as pd
import torch

from robnb import (
    attacks,
    data,
    figures,
    generative,
    lipschitz,
    models,
    smoothing,
    training,
    verification,
)
from robnb.book import estimates, notebook, page
from robnb.book.claims import above, at_least
from robnb.core.devices import default_device
from robnb.execution import cache
from robnb.experiments import covering_setups, setups
from robnb.generative.classifier import variational_loss

run = notebook.start("practice/defences", profile, changes)
p = run.p
device = default_device()

# %% [markdown]
# ## The yardstick
#
# The attacker may make any change of $\ell_2$ length $\varepsilon$ that keeps the pixels in
# $[0, 1]$. We use $\ell_2$ because it is the one norm in which all the defences have something to
# say. For each test input we want the distance to the nearest mistake, and we bracket it:
#
# $$
# \begin{aligned}
# \text{certified radius} &\le \text{true distance} \\
# &\le \text{attack distance}.
# \end{aligned}
# $$
#
# Both ends are 0 for an input that is already wrong. The share of inputs whose certified radius
# reaches $\varepsilon$ is then a lower bound on robust accuracy, and the share whose attack needs
# more than $\varepsilon$ is an upper bound.
#
# ## The contestants
#
# There are seven. All but the generative classifiers are the same MLP, with one hidden layer of 128
# neurons.
#
# | Defence | What is trained | Chapter |
# |---|---|---|
# | Standard | The cross-entropy, with no defence | |
# | Adversarial | The cross-entropy at PGD's worst point | [1](../attacks/threats.ipynb) |
# | Certified | A mix of that and a bound on it | [14](../verification/training.ipynb) |
# | Covering | As adversarial, on a weighted covering | [6](../covering/coverings.ipynb) |
# | Generative | GFZ, which predicts at its encoder's mean | [2](../generative/bayes.ipynb) |
# | Smoothed | The cross-entropy under noise, and then it votes | [10](../smoothing/esg.ipynb) |
# | Smoothed generative | Nothing more: the same GFZ votes | |
#
# The network on the covering is trained against the plain budget $\varepsilon$, although the theory
# asks us to add the covering's radius. Chapter 6 proved that no model's loss is then much below
# that of guessing. That alone does not say that the best such model guesses, but the networks that
# it trained in that way did collapse.

# %% tags=["hide-input"]
x_train, y_train = data.load(p.dataset, "train", p.training_images)
shape, seeds = tuple(x_train.shape[1:]), range(p.seed, p.seed + p.repeats)
noise = smoothing.Gaussian(math.prod(shape), p.sigma)


def trained(model, inputs, labels, loss, seed):
    """Train for the common number of steps, on batches of 100."""
    epochs = math.ceil(p.updates / max(len(inputs) // 100, 1))
    recipe = training.Recipe(epochs, rate=1e-2, mixed_precision=False)
    model.load_state_dict(setups.fit_copy(model, inputs, labels, recipe, loss, seed)[0])
    return model.to(device).eval()


def mlp(loss, seed, inputs=x_train, labels=y_train):
    torch.manual_seed(seed)
    return trained(models.mlp(shape), inputs, labels, loss, seed)


def on_covering(seed):
    c = covering_setups.centres(x_train, y_train, p.k, p.seconds)
    loss = covering_setups.generalised_loss(c["y"], p.eps, c["weights"], steps=3)
    return mlp(loss, seed, c["x"], torch.arange(len(c["y"])))


def gfz(seed):
    torch.manual_seed(seed)
    model = generative.LatentClassifier("GFZ", shape)
    return trained(model, x_train, y_train, variational_loss, seed).using("mean")


# %%
losses = {
    "Standard": training.cross_entropy,
    "Adversarial": attacks.AdversarialLoss(p.eps, norm=2, steps=3),
    "Certified": verification.CertifiedLoss(p.eps, norm=2),
    "Smoothed": smoothing.NoisyLoss(noise),
}
nets = {name: [mlp(loss, seed) for seed in seeds] for name, loss in losses.items()}
nets["Covering"] = [on_covering(seed) for seed in seeds]
nets["Generative"] = nets["Smoothed generative"] = [gfz(seed) for seed in seeds]

# %% [markdown]
# ## From both sides
#
# We call the first four networks *plain*. Their upper end is the smallest change that the ensemble
# of chapter 1 finds. Their lower end starts at the radius from one pass of bounds. The verifier of
# [chapter 13](../verification/deciding.ipynb) then raises it in steps of 0.1, until it first fails
# within a fixed amount of work. The generative classifier gets the same attack, and no certificate.

# %%
x, y = data.load(p.dataset, "test", p.images)
FAR = 5.0  # No attack goes further.


@cache.stage
def attack_distance(model):
    found = attacks.smallest_distance(
        model, x, y, FAR, 2, tolerance=0.03, effort=p.search
    )
    return found.distance


@cache.stage
def proved_radius(model):
    going = attacks.margins(model, x, y) <= 0
    radius = lipschitz.certified_radius(model, x, FAR, 2, (0, 1)).double() * going
    for eps in np.arange(1, 10 * FAR) / 10:
        rows = (going & (radius < eps)).nonzero()[:, 0]
        if len(rows):
            going[rows] = verification.verify(
                model, x[rows], y[rows], eps, 2, time_limit=math.inf, budget=p.work
            ).holds
            radius[rows[going[rows]]] = eps
    return radius


# %% [markdown]
# A smoothed classifier needs more care, because a vote has no gradient. An attack on the network
# beneath would be aimed at the wrong classifier, and an attack on the votes would find nothing,
# which is the gradient masking of chapter 1. So, like {cite:t}`Salman2019`, we attack a *soft*
# vote. That is the mean of the network's class probabilities $\pi$ over a few noisy copies,
#
# $$ \log \frac1m \sum_{i=1}^m \pi(x + z_i), $$
#
# which is close to the real vote and has a gradient. A fresh, real vote then judges the result. An
# attack counts only if that vote is confident of a wrong class, so an abstention, which `predict`
# returns as -1, is not a success. We bisect on each input's budget.


# %%
class SoftVote(torch.nn.Module):
    def __init__(self, base, m):
        super().__init__()
        self.base, self.m = base, m

    def forward(self, x):
        copies = torch.distributions.Normal(x, p.sigma).rsample([self.m])
        log_pi = self.base(copies.flatten(0, 1)).log_softmax(1)
        return log_pi.unflatten(0, (self.m, len(x))).logsumexp(0) - math.log(self.m)


@cache.stage
def fools(model, eps, bounds=(0, 1)):
    """Attack the smoothed `model`, and say for each input whether that worked."""
    found = attacks.pgd(SoftVote(model, p.copies), x, y, eps, 2, bounds, p.steps)
    vote = smoothing.predict(model, found, noise, p.votes, seed=p.seed)
    return (vote != y) & (vote != -1)


def smoothed_ends(model):
    log = setups.certified(model, x, y, noise, n=p.n, seed=p.seed)
    radius = low = torch.tensor((log.radius * log.correct).to_numpy())
    wrong = torch.tensor(((log.correct == 0) & (log.predict != -1)).to_numpy())
    high = torch.where(wrong, 0, torch.inf).double()
    for _ in range(p.rounds):
        eps = (low + high.minimum(2 * radius + 1.5)) / 2
        fooled = fools(model, eps)
        low, high = low.where(fooled, eps), high.where(~fooled, eps.minimum(high))
    return radius, high


# %% [markdown]
# The package has this as `smoothing.SoftVote`, for any of its noises. We check that the two agree,
# and then measure every contestant.

# %% tags=["remove-input"]
torch.manual_seed(p.seed)
with torch.no_grad():
    by_hand, packaged = (
        vote(x[:5].to(device)).exp()
        for vote in (
            SoftVote(nets["Smoothed"][0], 4000),
            smoothing.SoftVote(nets["Smoothed"][0], noise, 4000),
        )
    )
run.claim(
    "plain-soft-vote",
    "The package's soft vote agrees with the plain one, up to sampling error.",
    source="This book",
    measure="Largest difference in a probability, over 4,000 copies of five inputs",
    value=(by_hand - packaged).abs().max().item(),
    form="{:.3f}",
    holds=(0, 0.04),
)

# %%
PLAIN = ["Standard", "Adversarial", "Certified", "Covering"]


def ends(name, model):
    if name.startswith("Smoothed"):
        return smoothed_ends(model)
    radius = proved_radius(model) if name in PLAIN else torch.zeros(len(x)).double()
    return radius, attack_distance(model)


lower, upper = {}, {}  # Each has a row for each seed.
for name in [*PLAIN, "Generative", "Smoothed", "Smoothed generative"]:
    both = zip(*(ends(name, model) for model in nets[name]), strict=True)
    lower[name], upper[name] = map(torch.stack, both)

# %% tags=["hide-input", "front-page"]
budgets = np.arange(71) / 20
COLOURS = {"Certified": figures.ORANGE} | figures.COLOURS


def at(name, eps):
    """Say which inputs are certified at a budget, and which are not broken."""
    return (lower[name] >= eps) & (lower[name] > 0), upper[name] > eps


curves = {
    name: np.array([torch.stack(at(name, e)).double().mean((1, 2)) for e in budgets]).T
    for name in lower
}
run.keep("curves", dict(dataset=p.dataset, count=len(x), of=curves))
for label, result in run.both("curves").items():
    axes = figures.panels(4, rows=2, height=4.2, sharex=True, sharey=True)
    for ax, (name, shares) in zip(axes, result["of"].items(), strict=False):
        (low, high), colour = 100 * np.array(shares), COLOURS[name]
        ax.fill_between(budgets, low, color=colour, alpha=0.55, lw=0, label="certified")
        ax.fill_between(budgets, low, high, color="#e6e6e6", lw=0, label="unknown")
        ax.plot(budgets, high, color=colour, label="not broken")
        ax.set(title=name, xlim=(0, budgets[-1]), ylim=(0, 100))
    axes[-1].axis("off")
    axes[-1].legend(*axes[0].get_legend_handles_labels(), loc="center")
    axes[0].figure.supxlabel(r"$\ell_2$ budget ε", size=9.5)
    axes[0].figure.supylabel("share of test inputs (%)", size=9.5)
    page.show(
        axes[0],
        f"""{label} ({result["dataset"]}). Robust accuracy lies in each grey gap.
        Smoothing's certificates end at a cliff, which is the most that its votes can
        prove. With {result["count"]} inputs, standard errors reach
        {50 / result["count"] ** 0.5:.0f} points.""",
    )

# %% [markdown]
# Compare the two middle panels of the top row. Adversarial training resists attacks, but leaves a
# wide gap that the verifier cannot close. Certified training gives up a little clean accuracy, and
# leaves almost none.
#
# The ranking depends on the budget, and on whether you want a proof. Move the slider to see it.


# %% tags=["hide-input"]
def draw(eps):
    (ax,) = figures.panels(height=2.8)
    for name in reversed(lower):
        low, high = (100 * hits.double().mean() for hits in at(name, eps))
        ax.barh(name, high, color="#e6e6e6", ec=COLOURS[name])
        ax.barh(name, low, color=COLOURS[name])
    ax.set(xlim=(0, 100), xlabel="certified (filled) and not broken (outlined), in %")
    return ax


page.slider(
    "ε",
    [0.2, 0.5, 0.8, 1, 1.2, 1.5, 2],
    draw,
    "The same results at one budget. Proofs give out before the attacks succeed.",
    start=3,
)

# %% tags=["remove-input"]
x_all, y_all = data.load(p.dataset, "test", 5 * p.images)
rows = {}
for name in lower:
    start, model = time.perf_counter(), nets[name][0]
    if name.startswith("Smoothed"):
        clean = (smoothing.predict(model, x_all, noise, 100) == y_all).double().mean()
    else:
        clean = training.accuracy(model, x_all, y_all)
    milliseconds = 1000 * (time.perf_counter() - start) / len(x_all)
    rows[name] = [
        clean,
        *(hits.double().mean() for hits in at(name, p.eps)),
        milliseconds,
    ]
about = dict(eps=p.eps, device=notebook.hardware(), count=len(x_all))
run.keep("table", dict(rows=rows, **about))
columns = dict.fromkeys(["Clean", "Certified", "Not broken"], "{:.0%}")
columns["Prediction (ms)"] = "{:.3f}"
for label, result in run.both("table").items():
    page.table(
        pd.DataFrame(result["rows"], list(columns)).T,
        f"""{label}, at ε = {result["eps"]:g}. Clean accuracy is on {result["count"]:,}
        inputs, and there a smoothed classifier takes 100 votes and an abstention is a
        mistake. An attack that only forces one has not broken it, so the third column
        can exceed the first. Times are for each input, on {result["device"]}.""",
        columns,
    )
certified, unbroken = ({name: at(name, p.eps)[i] for name in lower} for i in (0, 1))
run.claim(
    "every-defence-helps",
    "Under attack, every defence does better than standard training.",
    source="This book",
    measure="Smallest gain in the share that is not broken, at the budget of training",
    value=100
    * estimates.least(
        estimates.difference(unbroken[name], unbroken["Standard"])
        for name in list(lower)[1:]
    ),
    form="{:+.0f} points",
    holds=above(0),
    expect={"quick": (10, 48), "full": (4, 30)},
)
run.claim(
    "training-for-proofs-helps",
    "Certified training lets the verifier prove more than adversarial training does.",
    source="This book",
    measure="Gain in the certified share, at that budget",
    value=100 * estimates.difference(certified["Certified"], certified["Adversarial"]),
    form="{:+.0f} points",
    holds=above(0),
    expect={"quick": (15, 48), "full": (30, 55)},
)
run.claim(
    "smoothing-proves-most",
    "Smoothing certifies more than the verifier does on any of the plain networks.",
    source="This book",
    measure="Smallest gain in the certified share, at that budget",
    value=100
    * estimates.least(
        estimates.difference(certified["Smoothed"], certified[name]) for name in PLAIN
    ),
    form="{:+.0f} points",
    holds=above(0),
    expect={"quick": (-45, -12), "full": (-22, -3)},
)

# %% [markdown]
# ## Can an attack get inside a certificate?
#
# It must not, and that is the sharpest test that this book has of its own code. For the plain
# networks we already have both numbers, and neither was found with the help of the other. For the
# smoothed ones, we give the attacker each input's whole certified radius as its budget. A smoothing
# certificate does not rely on pixels staying in $[0, 1]$, so we free the attacker from that limit
# too. And since an attack that never succeeds would test nothing, we also try it at 1.5 times the
# radius.


# %%
def broken(name, stretch):
    radius = lower[name][0]
    return (fools(nets[name][0], stretch * radius, None) & (radius > 0)).sum().item()


inside = broken("Smoothed", 1) + broken("Smoothed generative", 1)
print(
    f"Broken inside the radius: {inside}, and at 1.5 times: {broken('Smoothed', 1.5)}"
)

# %% tags=["remove-input"]
run.theorem(
    "no-attack-inside-a-bound",
    "No attack lands inside a network's certificate.",
    measure="Largest certified radius over the distance of the attack on the same input",
    value=max((lower[name] / upper[name]).nan_to_num(0).max() for name in PLAIN),
    form="{:.3f}",
    holds=(0, 1),
)
run.claim(
    "no-attack-inside-a-vote",
    "No attack lands inside a smoothing certificate.",
    source="This book",
    measure="Certificates that were broken, although one in 1,000 is allowed to fail",
    value=inside,
    form="{:.0f}",
    holds=(0, 0),
)

# %% [markdown]
# ## A smoothed generative classifier
#
# Smoothing needs a base classifier that is right under heavy noise, which usually means training on
# noise. {cite:t}`Chen2024` showed that a generative classifier can be that base: theirs are
# diffusion models, which apply Bayes' rule to noisy images. We ask the same of a far smaller model.
# GFZ has never seen noise, but its likelihood *assumes* noise with a variance of 0.5 in each pixel.
# The fair comparison is with the standard network, which has never seen noise either.

# %%
logs = [setups.certified(m, x, y, noise, n=p.n, seed=p.seed) for m in nets["Standard"]]
radii = {
    "Standard network": np.array([log.radius * log.correct for log in logs]),
    "GFZ": lower["Smoothed generative"].numpy(),
    "Network trained on noise": lower["Smoothed"].numpy(),
}

# %% tags=["remove-input"]
run.keep("bases", {name: f"{estimates.mean(r):.2f}" for name, r in radii.items()})
page.table(
    pd.DataFrame(run.both("bases")),
    "Average certified radius by base classifier, with 95% intervals.",
)
without, with_gfz, with_noise = radii.values()
run.claim(
    "generative-smooths-well",
    "A generative classifier can be smoothed without training it on noise.",
    source="This book",
    measure="Share that it closes of the gap between the two networks",
    value=estimates.ratio(with_gfz - without, with_noise - without)
    if with_noise.mean() > without.mean()
    else None,
    form="{:.0%}",
    holds=at_least(0.75),
    partly=(0.25, 0.75),
    expect={"quick": (0.65, 1.05), "full": (0.25, 0.55)},
)

# %% [markdown]
# The assumption that made GFZ robust in chapter 2 also does some of the work of training on noise.
# On a few thousand digits it does most of it, but on all of MNIST less than half. And each of its
# votes costs many times the arithmetic of the MLP's, so this is a finding about generative
# classifiers more than a recipe.

# %% [markdown]
# ## Where it breaks
#
# **Digits are easy.** On photographs, generative classifiers lose their accuracy
# ([chapter 4](../generative/fusion.ipynb)), and bounds on large networks prove almost nothing.
# Smoothing and adversarial training are the two that are known to scale.
#
# **The upper curves are only as good as the attack.** The attack on smoothing is one run of PGD on
# noisy gradients, and it must win a confident vote, so those two curves are the most optimistic.
#
# **Each defence has one setting here.** A larger $\sigma$ or a larger training budget would trade
# clean accuracy for reach. GFZ predicts without its draws, so that each input has one distance, and
# chapter 2 found that form the easier one to attack. Smoothing would prove more with more votes,
# and the verifier with more work. And a network of one hidden layer is the verifier's best case,
# while smoothing does not mind the size.
#
# ## Which to use when
#
# | If you need | Use | And accept |
# |---|---|---|
# | To resist attacks, with fast predictions | Adversarial training | No proof, and slow training |
# | A proof in $\ell_2$, for a large network | Smoothing | Hundreds of passes a prediction |
# | A proof without chance, or in $\ell_\infty$ | Certified training, verified | A small network |
# | A proof of monotonicity | Bounds on the Jacobian | A small network |
# | To store little data | A small set, trained adversarially | Lower accuracy of both kinds |
# | A bound on the loss over all your data | A covering | That it needs few dimensions |
# | Some robustness without knowing the attack | A generative classifier | Simple images only |
#
# Whatever you choose, measure it from both sides. The [next chapter](audit.ipynb) does that for
# your own model, in one command.
#
# ## What held

# %% tags=["remove-input"]
run.finish()

# %% [markdown]
# The `full` profile trains on all of MNIST with three seeds, and measures 1,000 test digits. The
# `paper` profile has no paper to follow. It trains ten times as long, and measures all 10,000 test
# digits with more effort on both sides. Both carry on where they stopped.
#
# ## Exercises
#
# ```{exercise}
# :label: attack-the-base
# Attack the network beneath the smoothed classifier at a budget of 1.5, and then take the vote. Is
# that as strong as the attack through `SoftVote`?
# ```
#
# ```{solution} attack-the-base
# :class: dropdown
# Here it is about as strong, because a shallow network that was trained on noise is already close
# to its smoothed version. Do not count on that for a deep one.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
base = nets["Smoothed"][0]
for name, target in ("Base network", base), ("Soft vote", SoftVote(base, p.copies)):
    found = attacks.pgd(target, x, y, 1.5, 2, steps=p.steps)
    kept = smoothing.predict(base, found, noise, p.votes) == y
    print(f"{name}: {kept.double().mean():.0%} right")

# %% [markdown]
# ```{exercise}
# :label: other-norm
# An $\ell_2$ radius $R$ also certifies $R / \sqrt d$ in $\ell_\infty$. Does smoothing beat the
# bounds on the adversarially trained network in that norm?
# ```
#
# ```{solution} other-norm
# :class: dropdown
# No. With 784 pixels we must divide its radius by 28. The bounds treat the box directly, and know
# that pixels cannot fall below 0.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
hardened = nets["Adversarial"][0]
in_box = lipschitz.certified_radius(hardened, x, 0.5, bounds=(0, 1))
print(f"Smoothing: {lower['Smoothed'][0].median() / math.sqrt(noise.d):.3f}")
print(f"Bounds: {(in_box * (upper['Adversarial'][0] > 0)).median():.3f}")
