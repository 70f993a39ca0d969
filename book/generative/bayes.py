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
# # 2. Classifying by Bayes' rule
#
# An ordinary classifier learns what tells the classes apart, and nothing else. It may rely on any
# pixel that happens to help, and an attacker can push on all of those at once. A *generative*
# classifier learns what each class looks like, and asks which one best explains the whole input.
# Is that harder to fool?
#
# {cite:t}`Li2019` answer yes, if the generative model is good. You will learn
#
# - seven ways to join an input, its class and a hidden cause into one model;
# - how to apply Bayes' rule when the integral that it needs cannot be done;
# - which of the seven resist attacks, and for how long;
# - how much of that rests on one number, the variance of the likelihood.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # Or "full", or "paper".
changes = {}  # Your own values for the parameters below, such as {"eps": 0.05}.

# %% tags=["hide-input"]
import math

import numpy as np
import pandas as pd
import torch
from torch.distributions import Normal

from robnb import figures, generative, training
from robnb.book import estimates, notebook, page
from robnb.book.claims import above
from robnb.experiments import zoo

run = notebook.start("generative/bayes", profile, changes)
p = run.p

# %% [markdown]
# ## Two ways to classify
#
# A *discriminative* classifier models $p(y \mid x)$, the probability of the class $y$ given the
# input $x$. A generative one models the joint density $p(x, y)$, and applies Bayes' rule:
#
# $$
# p(y \mid x) = \frac{p(x, y)}{\sum_c p(x, c)} .
# $$
#
# The sum runs over all classes $c$. So the generative classifier picks the class under which the
# input is most likely, and it needs a model of the inputs to do so.
#
# Here is the smallest case in which the two differ. Two classes lie far apart along $x_1$, with a
# little overlap. They also differ very slightly along $x_2$, with no overlap at all. Logistic
# regression relies on $x_2$, because that cue is never wrong. The generative classifier models each
# class as a round Gaussian, with the same variance in every direction. Beside that variance the
# difference along $x_2$ is negligible, so it relies on $x_1$.

# %%
torch.manual_seed(p.seed)
side = torch.arange(400) % 2
centre, spread = torch.tensor([1, 0.1]), torch.tensor([0.6, 0.02])
points = (2 * side[:, None] - 1) * centre + spread * torch.randn(400, 2)

logistic = torch.nn.Linear(2, 2)
training.fit(logistic, points, side, training.Recipe(epochs=100, rate=0.3))
means = torch.stack([points[side == c].mean(0) for c in (0, 1)])


def generative_rule(x, noise):
    """Return log p(x, y), up to a constant, if each class has this `noise` along x2."""
    return -((x[:, None] - means) / torch.tensor([0.6, noise])).square().sum(2) / 2


# %% tags=["hide-input"]
def draw(noise):
    across, up = torch.linspace(-3, 3, 300), torch.linspace(-1, 1, 100)
    rules = {
        "Discriminative": logistic,
        "Generative": lambda x: generative_rule(x, noise),
    }
    axes = figures.panels(2, height=1.9, sharey=True)
    for ax, (name, rule) in zip(axes, rules.items(), strict=True):
        region = rule(torch.cartesian_prod(across, up)).argmax(1).view(300, 100).T
        ax.contourf(across, up, region, [-1, 0.5, 2], colors=["#fbe9c6", "#d3e9f7"])
        ax.scatter(*points.T, s=3, c=np.where(side, figures.BLUE, figures.RED))
        right = (rule(points).argmax(1) == side).double().mean()
        ax.set(
            title=f"{name}, {right:.0%} right", xlabel="$x_1$", xlim=(-3, 3), aspect=1
        )
        ax.grid(False)
    axes[0].set_ylabel("$x_2$")
    return axes[0]


page.slider(
    "assumed noise",
    [0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.6],
    draw,
    """The discriminative boundary is close to every point. The generative one makes a
    few mistakes, and keeps its distance from most points. Lower the noise that it
    assumes along x₂ to the true 0.02, and it becomes as accurate and as fragile as its
    rival.""",
    start=6,
)

# %% [markdown]
# Keep this picture in mind. The robustness on the right came from an *assumption*, that noise is
# large in every direction, and it was paid for in accuracy.
#
# ## Seven models
#
# The images of one digit do not form a round Gaussian, because they vary in slant, thickness and
# style. But they may do so once those are fixed. So we add a *latent variable* $z$, a vector that
# is never observed and that stands for all such hidden causes. A joint density of $x$, $y$ and $z$
# is a product of three factors, one for each variable given its *parents*. Li et al. compare seven
# choices of the parents.

# %% tags=["hide-input"]
axes = figures.panels(7, height=1.45)
place = {
    "z": np.array([0.5, 0.85]),
    "x": np.array([0.15, 0.2]),
    "y": np.array([0.85, 0.2]),
}
for ax, (name, parents) in zip(axes, generative.PARENTS.items(), strict=True):
    for child, of in parents.items():
        for parent in of:
            arrow = {
                "arrowstyle": "-|>",
                "shrinkA": 9,
                "shrinkB": 9,
                "color": figures.BLACK,
            }
            ax.annotate("", place[child], place[parent], arrowprops=arrow)
    for variable, at in place.items():
        circle = {"boxstyle": "circle", "fc": "white" if variable == "z" else "#dddddd"}
        ax.text(*at, f"${variable}$", ha="center", va="center", bbox=circle)
    ax.set_title(name, color=figures.COLOURS[name], weight="bold")
    ax.axis("off")
page.show(
    axes[0], "Each arrow runs from a parent to its child. Only z is never observed."
)

# %% [markdown]
# | Model | Its factors |
# |---|---|
# | GFZ | $p(z)\, p(y \mid z)\, p(x \mid z, y)$ |
# | GFY | $p(y)\, p(z \mid y)\, p(x \mid z, y)$ |
# | GBZ | $p(z)\, p(y \mid z)\, p(x \mid z)$ |
# | GBY | $p(y)\, p(z \mid y)\, p(x \mid z)$ |
# | DFZ | $p(z)\, p(x \mid z)\, p(y \mid z, x)$ |
# | DFX | $p(z \mid x)\, p(y \mid z, x)$ |
# | DBX | $p(z \mid x)\, p(y \mid z)$ |
#
# The first letter says whether the model is generative (G), so that the input comes last, or
# discriminative (D), so that the class is computed from the input. The paper calls the generative
# ones *deep Bayes* classifiers. The second letter says whether the graph is fully connected (F), or
# has $z$ as a bottleneck between $x$ and $y$ (B). The third names the variable without parents.
#
# Without parents, $z$ is standard normal and $y$ is uniform. Each factor with parents is a neural
# network. The one for $x$ is the *decoder*, and the *likelihood* $p(x \mid \cdot)$ is Gaussian
# around its output, with a variance of 0.5 in each pixel. DFX and DBX take $x$ as given, and so
# have no density for it at all.
#
# ## Bayes' rule by importance sampling
#
# Bayes' rule needs $p(x, y)$, so $z$ must be integrated out: $p(x, y) = \int p(x, y, z)\, dz$. With
# networks inside it, that integral has no formula. We could estimate it by drawing $z$ at random,
# but almost no $z$ explains a given digit, so nearly every draw would be wasted.
#
# The remedy is one more network, the *encoder*. It looks at $x$ and $y$, and returns a Gaussian
# $q(z \mid x, y)$ over the values of $z$ that are likely to explain them. One encoder serves all
# inputs, which is called *amortised* inference. We draw from it, and correct for having done so.
#
# ```{prf:theorem} Importance sampling, and the evidence lower bound
# :label: importance-sampling
# Draw $z$ from $q(z \mid x, y)$, and let $w = p(x, y, z) / q(z \mid x, y)$. Then
#
# $$
# \begin{aligned}
# \mathbb E\, w &= p(x, y), \\
# \mathbb E \log w &\le \log p(x, y).
# \end{aligned}
# $$
# ```
#
# For the equality, write out the mean: $\mathbb E\, w = \int q \cdot (p / q)\, dz$, in which $q$
# cancels. The inequality follows because the logarithm is concave, so that
# $\mathbb E \log w \le \log \mathbb E\, w$.
#
# Training uses the inequality. It raises the *evidence lower bound* $\mathbb E \log w$ at the true
# class, which fits the model and the encoder together, and it has no other loss. Prediction uses
# the equality, as an importance-weighted autoencoder does {cite:p}`Burda2016`. For each $c$ it
# draws $K = 10$ values $z_k$ from $q(z \mid x, c)$, and puts this estimate into Bayes' rule:
#
# $$
# p(x, c) \approx \frac1K \sum_{k=1}^K \frac{p(x, c, z_k)}{q(z_k \mid x, c)} .
# $$
#
# By the same concavity, the mean logarithm of this estimate is still below $\log p(x, c)$. It is
# the *importance-weighted bound*, and it tightens as $K$ grows. Here it is for GFY, whose three
# networks are `encode`, `prior` and `decode`. The first two return a mean and a log-deviation.


# %%
def log_w(net, x, c, noise):
    """Return log p(x, c, z) - log q(z | x, c), with a row for each draw of noise."""
    given = {"x": x, "y": torch.eye(10).to(x)[c].expand(len(x), 10)}
    mean, log_scale = net.encode(given)
    q = Normal(mean, log_scale.exp())
    z = q.loc + q.scale * noise
    mean, log_scale = net.prior(given)
    p_z = Normal(mean, log_scale.exp())
    p_x = Normal(net.decode(given | {"z": z}), math.sqrt(0.5))
    log_p = math.log(1 / 10) + p_z.log_prob(z).sum(-1) + p_x.log_prob(x).sum(-1)
    return log_p - q.log_prob(z).sum(-1)


def log_joint(net, x, K=10, shared=True):
    """Return the importance-weighted bound on log p(x, c), with a column for each c."""
    noise = torch.randn(1 if shared else 10, K, len(x), net.latent, device=x.device)
    w = [log_w(net, x, c, noise[0 if shared else c]) for c in range(10)]
    return torch.stack(w, -1).logsumexp(0) - math.log(K)


def bayes_rule(logs):
    return (logs - logs.logsumexp(1, keepdim=True)).exp()


# %% [markdown]
# The package's `LatentClassifier` does this for all seven graphs. It has no loop over the classes,
# and runs a network only once for whatever its inputs have in common. Given the same noise, it must
# give the same numbers.

# %%
(x, y), _ = zoo.test_halves(p.dataset, p.clean)
gfy = zoo.trained(p.dataset, "GFY", p.effort, p.seed)
with torch.no_grad():
    torch.manual_seed(p.seed)
    plain = log_joint(gfy, gfy.flatten(x[:8]))
    torch.manual_seed(p.seed)
    fast = gfy.log_joint(x[:8])
print("p(y | x):", bayes_rule(plain)[0].cpu().numpy().round(2), "for a", y[0].item())

# %% tags=["remove-input"]
run.theorem(
    "plain-bound",
    "The package's estimate of log p(x, y) equals the plain one.",
    measure="Largest relative difference, with room for a GPU's rounding",
    value=(fast / plain - 1).abs().max().item(),
    form="{:.0e}",
    holds=(0, 2e-4),
)

# %% [markdown]
# A draw of $z$ is the encoder's mean plus scaled noise, and there are three ways to choose that
# noise.
#
# - The *independent* estimator, which the authors' code uses, draws fresh noise for each class.
# - The *shared* estimator, our default, gives all the classes the same noise. Each estimate keeps
#   its distribution, but much of the luck cancels when we compare the classes.
# - The *mean* estimator uses no noise at all, and puts $z$ at the encoder's mean.
#
# We train the seven models and the paper's baseline, a Bayesian neural network (BNN). That is an
# ordinary classifier with a distribution over its weights, which we approximate by leaving dropout
# on and averaging ten passes {cite:p}`GalGhahramani2016`. In the code, `zoo` holds the recipes for
# all eight, and saves whatever is slow.

# %%
fits = {name: zoo.fitted(p.dataset, name, p.effort, p.seed) for name in zoo.NAMES}
models = {name: model for name, (model, _) in fits.items()}

clean = {"shared": {name: zoo.right(m, x, y, p.seed) for name, m in models.items()}}
for estimator in "independent", "mean":
    views = {name: models[name].using(estimator) for name in generative.PARENTS}
    clean[estimator] = {name: zoo.right(m, x, y, p.seed) for name, m in views.items()}

# %% tags=["hide-input"]
run.keep("losses", {name: losses for name, (_, losses) in fits.items()})
for label, result in run.both("losses").items():
    axes = figures.panels(2, height=2.5)
    for name, losses in result.items():
        ax = axes[name in ("DFX", "DBX", "BNN")]
        ax.plot(
            range(1, len(losses) + 1), losses, color=figures.COLOURS[name], label=name
        )
    for ax, title in zip(axes, ["With a density for x", "Without one"], strict=True):
        ax.set(title=title, xlabel="epoch", ylabel="training loss (nats)")
        ax.legend(ncols=2)
    page.show(axes[0], f"{label}. The losses level off, as the step size falls to 0.")

# %% tags=["remove-input"]
shares = {
    estimator: {name: hits.double().mean() for name, hits in row.items()}
    for estimator, row in clean.items()
}
run.keep("clean", dict(title=zoo.title(p.dataset), count=len(x), accuracy=shares))
for label, result in run.both("clean").items():
    page.table(
        pd.DataFrame(result["accuracy"], zoo.NAMES).T,
        f"""{label} ({result["title"]}): accuracy on {result["count"]:,} clean inputs,
        by estimator. GBZ must read the class from a noisy z, and it tends to trail.""",
        "{:.1%}",
    )
run.claim(
    "all-learn-mnist",
    "With the paper's networks, all eight classify at least 98% of MNIST.",
    source="This book",
    needs={"dataset": "mnist"},
    measure="Lowest accuracy",
    value=estimates.least(map(estimates.share, clean["shared"].values())),
    form="{:.1%}",
    holds=(0.98, 1),
    partly=(0.95, 0.98),
    expect={"quick": (0.87, 0.96), "full": (0.92, 0.98)},
)

# %% [markdown]
# ## Under attack
#
# These classifiers are random, and noise in the gradient is a classic way to *look* robust, as
# [chapter 1](../attacks/threats.ipynb) warned. So the attacker works on each latent model with the
# mean estimator, which `zoo.steady` selects. The result is then scored by the real classifier, with
# fresh draws.
#
# We run the paper's five attacks. Four of them are white-box attacks. SPSA sees only the outputs,
# and aims at the class that comes second in them. CW has no budget, so its curve shows the share of
# inputs for which it needs more than a given distance.


# %%
def attacked(model, attack, eps):
    n = p.few if attack in ("SPSA", "CW") else p.images
    return zoo.attacked(model, attack, x[:n], y[:n], eps, p.steps, p.seed, p.pairs)


def accuracy(model, inputs):
    return zoo.right(model, inputs, y, p.seed).double().mean().item()


curves = {attack: {} for attack in ("FGSM", "PGD", "MIM", "SPSA", "CW")}
lengths = np.linspace(0, 3, 31)
for name, model in models.items():
    for attack in "FGSM", "PGD", "MIM", "SPSA":
        found = [attacked(model, attack, eps) for eps in p.budgets]
        curves[attack][name] = [
            accuracy(model, f) for f in [x[: len(found[0])], *found]
        ]
    nearest = attacked(model, "CW", 0)
    distance = (nearest - x[: p.few]).flatten(1).norm(dim=1)
    failed = (distance == 0) & zoo.right(zoo.steady(model), nearest, y, p.seed)
    curves["CW"][name] = [((distance > r) | failed).double().mean() for r in lengths]

# %% tags=["hide-input"]
run.keep("curves", dict(budgets=[0, *p.budgets], counts=[p.images, p.few], of=curves))
for label, result in run.both("curves").items():
    axes = figures.panels(3, rows=2, height=4.9, sharey=True)
    for ax, title in zip(axes, curves, strict=False):
        for name in zoo.NAMES:
            style = {
                "color": figures.COLOURS[name],
                "ls": "-" if name in zoo.GENERATIVE else "--",
            }
            at = lengths if title == "CW" else result["budgets"]
            ax.plot(at, 100 * np.array(result["of"][title][name]), label=name, **style)
        ax.set(
            title=title,
            xlabel=r"$\ell_2$ distance" if title == "CW" else "budget ε in each pixel",
        )
    for ax in axes[::3]:
        ax.set(ylabel="accuracy (%)", ylim=(0, 102))
    axes[-1].axis("off")
    axes[-1].legend(*axes[0].get_legend_handles_labels(), loc="center", ncols=2)
    many, few = result["counts"]
    page.show(
        axes[0],
        f"""{label}. Solid curves are generative models, and a large enough budget
        defeats them too. CW's distances are to the boundaries of the noiseless models.
        Standard errors reach {50 / many**0.5:.0f} points in the top row ({many} inputs)
        and {50 / few**0.5:.0f} in the bottom row ({few} inputs).""",
    )

# %% [markdown]
# Do the same inputs fool different models? We attack each model with PGD, and *transfer* the result
# to all the others. In the table, the diagonal holds each model's accuracy under its own attack. A
# lower figure elsewhere in its column would be a sign of gradient masking.
#
# The last row is our own yardstick, and goes beyond the paper's attacks. It takes the worst of
# those eight and of MIM. On the inputs that are left, it aims MIM at each of the three likeliest
# wrong classes, through the model's *draws*, which is called expectation over transformation (EOT).
# The book's usual yardstick, `attacks.ensemble`, is a little stronger again, but on these models it
# costs some fifty times as much. Set the parameter `search` above 0 to add it.


# %%
def robust(model, more=()):
    found = [attacked(model, "PGD", p.eps), attacked(model, "MIM", p.eps), *more]
    n = p.images
    return zoo.robust(model, x[:n], y[:n], found, p.eps, p.steps, p.search, p.seed)


sources = {name: attacked(model, "PGD", p.eps) for name, model in models.items()}
matrix = [[accuracy(m, found) for m in models.values()] for found in sources.values()]
standing = {
    name: robust(model, [found for s, found in sources.items() if s != name])
    for name, model in models.items()
}

# %% tags=["remove-input"]
run.keep("transfer", [*matrix, [hits.double().mean() for hits in standing.values()]])
for label, rows in run.both("transfer").items():
    titles = [*(f"From {name}" for name in zoo.NAMES), "Robust accuracy"]
    page.table(
        pd.DataFrame(rows, titles, zoo.NAMES),
        f"{label}: each model's accuracy (columns) on the inputs made for each (rows).",
        "{:.0%}",
    )
run.claim(
    "generative-more-robust",
    "On MNIST, every generative classifier is more robust than each of the others.",
    source="Li et al.",
    quote="Generative classifiers are more robust on MNIST",
    where="slides, Observations",
    needs={"dataset": "mnist"},
    measure="Robust accuracy of the worst generative model minus that of the best other",
    value=100
    * estimates.least(
        estimates.difference(standing[name], standing[other])
        for name in zoo.GENERATIVE
        for other in zoo.NAMES
        if other not in zoo.GENERATIVE
    ),
    form="{:+.0f} points",
    holds=above(0),
    expect={"quick": (3, 40), "full": (5, 35)},
)
run.claim(
    "graph-matters",
    "The graphical model matters, and not just having a density for x.",
    source="Li et al.",
    quote="graphical model architecture does matter!",
    where="slides, Observations on MNIST",
    needs={"dataset": "mnist"},
    measure="GFZ's robust accuracy minus that of DFZ, which also has a decoder",
    value=100 * estimates.difference(standing["GFZ"], standing["DFZ"]),
    form="{:+.0f} points",
    holds=above(0),
    expect={"quick": (18, 60), "full": (10, 40)},
)

# %% [markdown]
# ## Where it breaks
#
# The example in the plane was robust because it assumed large noise. These models assume it too: a
# variance of 0.5 is enormous for pixels in $[0, 1]$, and it tells the model to ignore all but the
# coarse shape of a digit. We train GBZ again with a smaller variance. We also attack its mean
# estimator, as a classifier in its own right.

# %%
narrow = zoo.trained(p.dataset, "GBZ", p.effort, p.seed, p.variance)
variants = {
    "GBZ": models["GBZ"],
    f"With a variance of {p.variance}": narrow,
    "With the mean estimator": zoo.steady(models["GBZ"]),
}
survivors = [standing["GBZ"], *map(robust, list(variants.values())[1:])]

# %% tags=["remove-input"]
rows = {
    name: [accuracy(model, x), hits.double().mean()]
    for (name, model), hits in zip(variants.items(), survivors, strict=True)
}
run.keep("variants", rows)
for label, result in run.both("variants").items():
    table = pd.DataFrame(result, ["Clean", "Robust"]).T
    page.table(table, f"{label}: the accuracy of GBZ and of two variants.", "{:.0%}")
run.claim(
    "variance-decides",
    "Most of GBZ's robustness is lost with a small variance.",
    source="This book",
    measure="Share of the inputs on which GBZ is robust that are left",
    value=estimates.share(survivors[1][survivors[0]]) if survivors[0].any() else None,
    form="{:.0%}",
    holds=(0, 0.5),
    expect={"quick": (0, 0.3), "full": (0, 0.2)},
)

# %% [markdown]
# So the gain on digits does not come for free with Bayes' rule. It belongs to a model that is told
# to distrust fine detail, which suits digits, whose classes differ in coarse shape. It also needs
# the draws, and we have not established why. Averaging over $z$ may really steady the scores, or a
# random classifier may just be harder to attack. None of these figures is a certificate.
#
# ## Before and since
#
# The contest between the two kinds of classifier is an old one {cite:p}`NgJordan2001`. Variational
# autoencoders {cite:p}`KingmaWelling2014,Rezende2014` made a deep generative one practical, and
# {cite:t}`Schott2019` built a robust classifier of digits from one autoencoder for each class. The
# idea did not carry over to photographs {cite:p}`Fetaya2020`, as [chapter 4](fusion.ipynb) shows,
# until diffusion models gave far better densities. Those now classify by the same Bayes' rule, with
# a bound in place of $\log p(x, c)$ {cite:p}`Chen2024b`, and can be certified {cite:p}`Chen2024`.
#
# ## What held

# %% tags=["remove-input"]
run.finish()

# %% [markdown]
# The paper's claims are about MNIST, so they take their verdicts from the `full` profile, which
# carries on where it stopped. There the generative models lead by too much for a seed to decide
# it. They also fall short of 98% on clean digits, at least partly for want of training: in a
# separate run of 20 epochs, GFZ had 98.6% and GBZ 96.8% of 1,000 digits. The `paper` profile needs
# days on a GPU.
#
# | | The authors' code | `full` |
# |---|---|---|
# | Data and networks | All of MNIST, and ConvNets | The same; the BNN is our reconstruction |
# | Training | 100 epochs | 8, or 4 without a density for x; one seed |
# | Step size | Constant | It rises and falls |
# | Convolutions | float32 | bfloat16, on a processor that has it |
# | Prediction | Independent noise | Shared noise |
# | Attacks | On the cross-entropy | On the margin, without noise |
# | Their effort | 40 steps of PGD, 100 of MIM, 1,000 of CW | 20, 20 and 120; SPSA has 704 queries |
# | Transfer | Also from trained substitutes | Between the eight models |
#
# ## Exercises
#
# ```{exercise}
# :label: one-draw
# Classify with `log_joint` from a single draw of $z$, with shared and with independent noise. Then
# do the same for GBZ, with its method `using`. Which model minds the difference, and why?
# ```
#
# ```{solution} one-draw
# :class: dropdown
# GBZ does. With independent noise, each class gets its own lucky or unlucky draw. GFY's decoder
# sees the class, so a wrong class fits far worse, whatever the luck. GBZ's does not, so its classes
# have close scores, and the luck can decide.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
torch.manual_seed(p.seed)
for estimator in "shared", "independent":
    with torch.no_grad():
        logs = log_joint(gfy, gfy.flatten(x[:500]), 1, estimator == "shared")
    of_gfy = (logs.argmax(1).cpu() == y[:500]).double().mean()
    of_gbz = accuracy(models["GBZ"].using(estimator, 1), x[:500])
    print(f"{estimator}: GFY {of_gfy:.0%}, GBZ {of_gbz:.0%}")

# %% [markdown]
# ```{exercise}
# :label: order-of-averaging
# In `log_joint`, average the logarithms of $w$ in place of $w$ itself. How do the two estimates at
# the true class change as $K$ grows?
# ```
#
# ```{solution} order-of-averaging
# :class: dropdown
# The mean of $\log w$ estimates the evidence lower bound, whatever $K$ is. The logarithm of the
# mean starts there and rises towards $\log p(x, y)$. The gap is what the encoder gets wrong.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
torch.manual_seed(p.seed)
threes = gfy.flatten(x[y == 3][:20])
with torch.no_grad():
    w = log_w(gfy, threes, 3, torch.randn(100, len(threes), gfy.latent).to(threes))
for K in 1, 10, 100:
    groups = w.view(100 // K, K, len(threes))
    weighted = (groups.logsumexp(1) - math.log(K)).mean()
    print(f"K = {K}: mean of logs {groups.mean():.1f}, log of the mean {weighted:.1f}")
