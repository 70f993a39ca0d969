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
# # 5. Condensed data under attack
#
# Adversarial training runs an attack inside every step, so it costs several times as much as
# standard training. *Dataset condensation* promises a way out. It replaces thousands of images by
# a few synthetic ones, optimised so that a network trained on them is accurate. Can we train on
# those, adversarially, and get a robust network for a fraction of the price?
#
# {cite:t}`ChenSelvan2024` warn that nothing guarantees it. You will learn
#
# - why a set can be perfect for accuracy and useless for robustness;
# - how distribution matching and gradient matching make their images;
# - how to tell that those images are not a sample of the data;
# - how they fare under attack, beside a random subset and the paper's own proposal.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # Or "full", or "paper".
changes = {}  # Your own values for the parameters below, such as {"k": 50}.

# %% tags=["hide-input"]
from functools import partial

import numpy as np
import pandas as pd
import torch

from robnb import covering, data, figures, models
from robnb.book import estimates, notebook, page
from robnb.book.claims import above, at_most, below
from robnb.experiments import covering_setups as setups
from robnb.experiments import planar

run = notebook.start("covering/condensed", profile, changes)
p = run.p

# %% [markdown]
# ## Two points that teach the wrong lesson
#
# A point is classified *correctly* if it lies on the right side of the boundary, and *robustly* if
# the whole ball of radius $\varepsilon$ around it does. Standard training asks for the first, and
# adversarial training for the second. A small set can teach the one without the other.
#
# Here are two classes in the plane. Either coordinate tells them apart without error, $x_1$ by a
# wide gap and $x_2$ by a narrow one. So two synthetic points, one above the other, are a perfect
# condensed set: the line between them classifies all the data. We train a linear classifier against
# attacks of length $\varepsilon = 0.3$, on all the data and then on those two points.

# %%
torch.manual_seed(p.seed)
labels = torch.arange(200) % 2
spread = torch.tensor([0.8, 0.25]) * torch.rand(200, 2) + torch.tensor([0.6, 0.03])
plane = (spread * (2 * labels[:, None] - 1)).double()
pair = torch.tensor([[0.0, -0.6], [0.0, 0.6]]).double(), torch.tensor([0, 1])

lines = {
    "All data": planar.linear(plane, labels, 0.3),
    "Two points": planar.linear(*pair, 0.3),
}


def safe_within(model, radius):
    """Say for each point whether no attack of that length can change its class."""
    return covering.worst_logits(model, plane, labels, radius).argmax(1) == labels


# %% tags=["hide-input"]
axes = figures.panels(2, height=2.7)
for ax, (title, model) in zip(axes, lines.items(), strict=True):
    planar.draw_plane(ax, plane, labels, model)
    clean, robust = (safe_within(model, radius).double().mean() for radius in (0, 0.3))
    ax.set(title=f"{title}: {clean:.0%} clean, {robust:.0%} robust")
    ax.set(xlim=(-1.6, 1.6), ylim=(-1, 1), xlabel="$x_1$")
axes[0].set_ylabel("$x_2$")
planar.draw_balls(axes[1], *pair, 0.3)
page.show(
    axes[0],
    """Both lines classify the data perfectly, and both came from adversarial training.
    The right one is robust around the synthetic points (crosses), and nowhere that the
    data lie.""",
)

# %% [markdown]
# ## Generalisation is not enough
#
# To say what went wrong, we need the terms of learning theory. Let $\mathcal D$ be the distribution
# of the data, $\ell$ a loss, and $\mathcal H$ the set of models that training can choose from. The
# *risk* of a model $f$ is its mean loss on new data, and its *adversarial risk* is its mean loss
# under the best attack:
#
# $$
# \begin{aligned}
# L(f) &= \mathbb E_{(x, y) \sim \mathcal D}\, \ell(f(x), y), \\
# L^{\text{adv}}(f, \varepsilon) &= \mathbb E_{(x, y) \sim \mathcal D}
# \max_{\|\delta\| \le \varepsilon} \ell(f(x + \delta), y).
# \end{aligned}
# $$
#
# We would like $f^*$, the model in $\mathcal H$ with the least risk, but we do not know
# $\mathcal D$. Training has only a finite set $S$, and returns the model $f_S$ with the least
# *empirical risk*
#
# $$
# \hat L(f, S) = \frac{1}{|S|} \sum_{(x, y) \in S} \ell(f(x), y).
# $$
#
# This works if the set is an *i.i.d. sample* $S_n$, which means $n$ independent draws from
# $\mathcal D$. By the law of large numbers, $\hat L(f, S_n)$ then tends to $L(f)$. Provided that it
# does so uniformly over $\mathcal H$, the minimiser of the one nearly minimises the other, and
# $L(f_{S_n})$ falls to $L(f^*)$ in probability. The worst loss in a ball is just another loss, so
# by the same argument adversarial training on a sample reaches the least adversarial risk.
#
# Condensation does not draw its set. The ideal condensed set is the one of its size that teaches
# the most accurate model,
#
# $$ T_n = \arg\min_{|S| = n} L(f_S). $$
#
# It is at least as good as a sample, so $L(f^*) \le L(f_{T_n}) \le L(f_{S_n})$, and its risk is
# squeezed to the best too. But nothing squeezes its adversarial risk. The set was chosen by looking
# at $L$ alone, and since it is not a sample, the law of large numbers does not apply to it. Chen's
# talk on the paper draws this conclusion:
#
# | Training set | The risk tends to the best | The adversarial risk tends to the best |
# |---|---|---|
# | A sample $S_n$ | yes | yes |
# | A condensed set $T_n$ | yes | not guaranteed |
# | A [covering](coverings.ipynb) | yes | yes, if trained with a larger budget |
#
# The two points above prove the middle row.
#
# ```{prf:proposition} Condensation need not keep robustness
# :label: condensation-gap
# There is a distribution, and for every $n \ge 2$ a set of $n$ points, on which standard and
# adversarial training of a linear classifier both give error 0 and adversarial error 1, although
# some linear classifier has adversarial error 0.
# ```
#
# ```{admonition} Proof
# :class: dropdown
# With labels $y = \pm 1$, let $y x_1$ be uniform on $[0.6, 1.4]$ and $y x_2$ on $[0.03, 0.28]$, and
# let $\varepsilon = 0.3$. The sign of $x_1$ has adversarial error 0. Now take copies of the points
# $(0, 0.6 y)$, with both labels present, and learn the line with the widest margin, either from the
# points or from their balls. By symmetry it is $x_2 = 0$ in both cases. That line makes no error,
# so the set is an ideal condensed set. Yet every input lies within 0.28 of it.
# ```

# %% tags=["remove-input"]
run.claim(
    "no-guarantee",
    "A condensed set that is perfect for accuracy need not give robustness.",
    source="Chen and Selvan",
    quote="Robustness is NOT guaranteed",
    where="slides, Generalization is NOT Enough",
    measure="Robust accuracy from all the points minus that from the two, in the plane",
    value=100 * estimates.difference(*(safe_within(m, 0.3) for m in lines.values())),
    form="{:+.0f} points",
    holds=above(0),
    expect=(95, 100),
)

# %% [markdown]
# That is a worst case, which we built by hand. Do real methods fall into it?
#
# ## Two ways to condense
#
# Nobody can solve for $T_n$, since every candidate would need a training run. Real methods optimise
# the pixels of $k$ synthetic images for each class, so that they *resemble* the data as a network
# sees them. Let $X_c$ be a batch of real images of class $c$, and $\tilde X_c$ the synthetic ones.
#
# **Distribution matching (DM)** {cite:p}`ZhaoBilen2023` asks that the two have the same mean
# features. At each step it draws a fresh, untrained network, takes the input of its last layer as
# the features $\phi$, and moves the synthetic pixels down the gradient of
#
# $$
# \sum_c \big\| \operatorname{mean} \phi(\tilde X_c) - \operatorname{mean} \phi(X_c) \big\|^2.
# $$
#
# In the code, both sets have the axes (class, image).


# %%
def plain_dm(real, start, networks, rate, low=-torch.inf, high=torch.inf):
    """Move the synthetic images from `start`, by one step for each of the networks."""
    synthetic = start.clone().requires_grad_()
    optimiser = torch.optim.SGD([synthetic], rate, momentum=0.5)
    for network in networks:
        phi = network[:-1]
        loss = sum(
            (phi(mine).mean(0) - phi(theirs).mean(0)).square().sum()
            for mine, theirs in zip(synthetic, real, strict=True)
        )
        (synthetic.grad,) = torch.autograd.grad(loss, synthetic)
        optimiser.step()
        synthetic.detach().clamp_(low, high)
    return synthetic.detach()


# %% [markdown]
# The package's version standardises the pixels, draws a fresh batch of real images for each step,
# and embeds all the classes in one pass. To compare the two, we take standardised digits, so few
# that one batch holds them all, and give both the same networks and the same start.

# %%
digits, classes = covering.random_subset(*data.load("digits"), 40, p.seed)
deviation, mean = torch.std_mean(digits, correction=0)
digits = (digits - mean) / deviation
torch.manual_seed(p.seed)
networks = [models.mlp() for _ in range(20)]


def by_package(steps, rate):
    images, _ = covering.distribution_matching(
        digits, classes, 3, iter(networks).__next__, networks=steps, rate=rate,
        batch_size=40, bounds=None, device="cpu",
    )  # fmt: skip
    return images.unflatten(0, (10, 3))


real, start = digits.unflatten(0, (10, 40)), by_package(1, 1e-12)
plain, fast = plain_dm(real, start, networks, 1.0), by_package(20, 1.0)

# %% tags=["remove-input"]
run.theorem(
    "plain-matching",
    "The package's distribution matching makes the same images as the plain one.",
    measure="Their distance, as a share of the distance that the images moved",
    value=((fast - plain).norm() / (plain - start).norm()).item(),
    form="{:.0e}",
    holds=(0, 0.02),
)

# %% [markdown]
# **Gradient matching (GM)** {cite:p}`Zhao2021` asks that a training step on $\tilde X_c$ go the
# same way as one on $X_c$. Write $g_u(S)$ for the gradient of the loss on a set $S$ with respect to
# the weights of one neuron $u$. The method lowers the angles between these gradients:
#
# $$
# \sum_c \sum_u \big( 1 - \cos \angle(g_u(\tilde X_c),\, g_u(X_c)) \big).
# $$
#
# To move the pixels, it must differentiate a gradient, which makes a step more expensive. Between
# steps it trains the network on the synthetic set, so that the match holds along a whole training
# run.
#
# A comparison means little unless these rivals are at their best. So each tries several step sizes
# in a short pilot run, and keeps the one whose images teach the most accurate network on
# *validation* images. No score below comes from those images. It then runs four times as long,
# which also shows how much more work would bring.

# %%
experiments, seeds = setups.experiments(p), range(p.seed, p.seed + p.repeats)


def taught(e, small):
    return e.right(e.trained(small, 0.0, p.seed)[0], validation=True)


condensed, pilots = {}, {}
for e, dm, gm in zip(experiments, p.dm, p.gm, strict=True):
    for kind, count in ("DM", dm), ("GM", gm):
        make = partial(e.condensed, kind, p.k, real=p.real, seed=p.seed)
        tried = {m: taught(e, make(-(-count // 4), m)) for m in p.multiples}
        best = max(tried, key=lambda multiple: tried[multiple].sum())
        condensed[e.title, kind] = make(count, best)
        pilots[e.title, kind] = best, tried[best], taught(e, condensed[e.title, kind])

# %% tags=["remove-input"]
table = {
    f"{kind} ({title})": [best, short.double().mean(), long.double().mean()]
    for (title, kind), (best, short, long) in pilots.items()
}
run.keep("pilots", table)
forms = {"Step size": "{:g}×", "Pilot run": "{:.1%}", "Whole run": "{:.1%}"}
for label, result in run.both("pilots").items():
    page.table(
        pd.DataFrame(result, list(forms)).T,
        f"""{label}: the chosen multiple of the published step size, and the accuracy on
        validation images. With a wide ConvNet on MNIST, GM's authors report 97.4% for
        10 images a class and 98.8% for 50.""",
        forms,
    )
run.claim(
    "condensers-level-off",
    "Both condensers have levelled off: four times the work adds two points at most.",
    source="This book",
    measure="Largest gain in accuracy from the pilot run to the whole run",
    value=100
    * estimates.greatest(estimates.difference(b, a) for _, a, b in pilots.values()),
    form="{:+.1f} points",
    holds=at_most(2),
    expect={"quick": (-2, 7), "full": (0, 8)},
)

# %% [markdown]
# The paper's own proposal is a *covering*. It keeps $k$ real images of each class, chosen so that
# every other image of the class is as close as possible to one of them. In a *weighted covering*,
# each kept image counts in the loss as often as the images that it stands for. The
# [next chapter](coverings.ipynb) explains both. Here we only compare them with DM, GM and a random
# subset of the same size.


# %%
def small_set(e, kind, seed=p.seed):
    return condensed.get((e.title, kind)) or e.real_set(kind, p.k, seed)


# %% tags=["hide-input"]
first, KINDS = experiments[0], ["Random", "Covering", "DM", "GM"]
axes = figures.panels(10, rows=4, height=3.3)
for row, kind in enumerate(KINDS):
    small = small_set(first, kind)
    images = [small["x"][small["y"] == label][0] for label in range(10)]
    figures.pictures(axes[10 * row : 10 * row + 10], images)
    axes[10 * row].set_ylabel(kind)
page.show(
    axes[0],
    f"""The first image of each class in four small sets ({first.title}). The top two
    rows are real. The condensed images began as real ones, and have gained the ghosts
    of other strokes and a haze on the background.""",
)

# %% [markdown]
# ## They are not a sample
#
# Chen's talk asks whether $T_n$ could pass for i.i.d. draws from $\mathcal D$. We can test that.
# Take any statistic, compute it on many random subsets of the same size, and see whether the
# condensed set falls among them. We use two: the share of pixels that are exactly black, and the
# distance from the mean of each class in the set to its mean in the data. If the condensed set were
# a sample, it would be the most extreme of 200 sets only one time in 200, and that chance is the
# test's p-value.

# %%
x, y = first.train


def class_means(images, labels):
    return torch.stack(
        [images[labels == label].flatten(1).mean(0) for label in range(10)]
    )


def statistics(images, labels):
    error = (class_means(images, labels) - truth).norm(dim=1).mean()
    return 100 * (images < 1 / 510).double().mean().item(), error.item()


truth = class_means(x, y)
samples = np.array(
    [statistics(*covering.random_subset(x, y, p.k, 1000 + i)) for i in range(199)]
)
made = {kind: small_set(first, kind) for kind in KINDS[1:]}
observed = {kind: statistics(small["x"], small["y"]) for kind, small in made.items()}

# %% tags=["hide-input"]
(ax,) = figures.panels(height=2.8)
ax.scatter(*samples.T, s=6, color=figures.GREY, lw=0, label="199 random subsets")
for (kind, point), marker in zip(observed.items(), "PD^", strict=True):
    ax.scatter(*point, s=45, color=setups.SETS[kind], marker=marker, label=kind)
ax.set(xlabel="black pixels (%)", ylabel=r"$\ell_2$ error of the class means")
ax.legend(frameon=True, loc="upper center")
page.show(
    ax,
    "A sample would fall in the grey cloud. DM and GM lie far from it.",
)
run.claim(
    "too-good-for-a-sample",
    "DM's class means are too accurate for an i.i.d. sample.",
    source="This book",
    measure="The p-value of a Monte Carlo test on their error",
    value=(1 + (samples[:, 1] <= observed["DM"][1]).sum()) / 200,
    form="{:.3f}",
    holds=(0, 0.01),
)

# %% [markdown]
# The black pixels only show the haze that any optimisation leaves on the background. The means show
# something deeper. A sample of $k$ images misses the true mean by an amount that shrinks like
# $1 / \sqrt k$, and DM is built to do better than that. A set can be too good to be a sample.
#
# ## The experiment
#
# Every small set trains the same network for the same number of steps, once in the standard way and
# once against PGD. All the data get a few times as many. We then measure its *clean* accuracy, and
# its *robust* accuracy under `attacks.ensemble`, or for a ConvNet under the cheaper PGD. The attack
# is in $\ell_2$, the norm of the coverings, on raw pixels.
#
# A small set may gain from training against a larger budget than the attacker's, and the theory of
# coverings says that theirs should. So every set tries the same budgets, and keeps the one with the
# best robust accuracy on the validation images.


# %%
def trained(e, kind, radius, seed=p.seed):
    longer = p.longer if kind == "All data" else 1
    return e.trained(small_set(e, kind, seed), radius, seed, longer)


validated, hits, rows = {}, {}, []
for e, widest in zip(experiments, p.widest, strict=True):
    budgets = [stretch * e.eps for stretch in sorted({*p.stretches, widest})]
    for kind in setups.SETS:
        tried = {r: e.robust(trained(e, kind, r)[0], True).sum() for r in budgets}
        budget = max(tried, key=tried.get)
        validated[e.title, kind] = tried[budget], trained(e, kind, budget)[1]
        for training, radius in ("standard", 0.0), ("adversarial", budget):
            nets = [trained(e, kind, radius, seed)[0] for seed in seeds]
            found = torch.stack([torch.stack([e.right(m), e.robust(m)]) for m in nets])
            hits[e.title, kind, training] = found  # The axes are (seed, score, image).
            rows += [
                [e.title, kind, training, radius, *f] for f in found.double().mean(2)
            ]

# %% tags=["hide-input"]
COLUMNS = ["experiment", "set", "training", "budget", "clean", "robust"]
losses = {e.title: {} for e in experiments}
for (title, kind), (_, epochs) in validated.items():
    pieces = np.array_split(epochs, min(len(epochs), 15))
    losses[title][kind] = [piece.mean() for piece in pieces]
run.keep("results", dict(k=p.k, repeats=p.repeats, rows=rows, losses=losses))
for label, result in run.both("results").items():
    frame = pd.DataFrame(result["rows"], columns=COLUMNS)
    for title, scores in frame.groupby("experiment", sort=False):
        left, right = figures.panels(2, height=2.9)
        for (kind, colour), marker in zip(setups.SETS.items(), "osPXD^", strict=True):
            curve = result["losses"][title][kind]
            left.plot(np.arange(1, len(curve) + 1) / len(curve), curve, color=colour)
            part = scores[(scores.set == kind) & (scores.training == "adversarial")]
            style = dict(color=colour, marker=marker, label=kind)
            right.scatter(100 * part.clean, 100 * part.robust, **style)
        left.set(xlabel="share of the training", ylabel="adversarial loss", xlim=(0, 1))
        right.set(xlabel="clean accuracy (%)", ylabel="robust accuracy (%)")
        right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        about = f"{label} ({title}, {result['k']} images a class)."
        page.show(
            left,
            f"""{about} Adversarial training, each set at its own budget. Left: how far
            the loss has levelled off. Right: each mark is one seed.""",
        )
        cells = {kind: {} for kind in setups.SETS}
        for (training, kind), part in scores.groupby(["training", "set"], sort=False):
            for name, values in (100 * part[["clean", "robust"]]).items():
                error = f" ± {values.std():.1f}" if len(values) > 1 else ""
                column = f"{training.capitalize()}: {name}"
                cells[kind][column] = f"{values.mean():.1f}{error}"
            if training == "adversarial":
                cells[kind]["Training budget"] = f"{part.budget.max():g}"
        page.table(
            pd.DataFrame(cells).T,
            f"""{about} Accuracy in percent, with the standard deviation over
            {result["repeats"]} seeds. A seed changes the network and the random subset,
            but not the condensed images or the covering.""",
            "{}",
        )


# %% tags=["remove-input"]
def pooled(kinds, training="adversarial", score=1, among=experiments):
    """Return the hits of the kind that validates best, over the experiments."""
    chosen = [
        (e.title, max(kinds, key=lambda kind: validated[e.title, kind][0]), training)
        for e in among
    ]
    return torch.cat([hits[key][:, score] for key in chosen], 1)


def lead(first, second, e):
    both = (pooled(kinds, among=[e]) for kinds in (first, second))
    return f"{100 * estimates.difference(*both):+.1f}"


COVERINGS, NAMED = ["Covering", "Weighted covering"], {"names": ("mnist", "cifar10")}
contests = {
    "Condensed over all data": (["DM", "GM"], ["All data"]),
    "Covering over DM": (COVERINGS, ["DM"]),
    "Covering over random": (COVERINGS, ["Random"]),
}
leads = {
    e.title: {name: lead(*sides, e) for name, sides in contests.items()}
    for e in experiments
}
run.keep("leads", leads)
for label, result in run.both("leads").items():
    page.table(
        pd.DataFrame(result).T,
        f"""{label}: the lead in robust accuracy after adversarial training, in points,
        with 95% intervals over images and seeds. The claims pool the rows.""",
    )
for e in experiments:
    gap = e.centres(p.k)["gap"].item()
    quality = f"within {gap:.1%} of the least" if gap else "proved to be the least"
    page.say(f"For {e.title}, the covering's radius is {quality} in every class.")
run.claim(
    "condensation-teaches",
    "Condensed images teach more than as many real ones.",
    source="This book",
    measure="DM's clean accuracy minus a random subset's, after standard training",
    value=100
    * estimates.difference(*(pooled([k], "standard", 0) for k in ("DM", "Random"))),
    form="{:+.1f} points",
    holds=above(0),
    expect={"quick": (1, 14), "full": (0, 6)},
)
run.claim(
    "robustness-lost",
    "Adversarial training on a condensed set falls short of that on all the data.",
    source="Chen and Selvan",
    quote="the compressed datasets obtained from DC methods are not effective in "
    "transferring adversarial robustness to models",
    where="abstract",
    needs=NAMED,
    measure="Robust accuracy of the better of DM and GM minus that of all the data",
    value=100 * estimates.difference(pooled(["DM", "GM"]), pooled(["All data"])),
    form="{:+.1f} points",
    holds=below(0),
    expect={"quick": (-24, -4), "full": (-17, -7)},
)
run.claim(
    "covering-beats-dm",
    "Under adversarial training, a covering does better than distribution matching.",
    source="Chen and Selvan",
    quote="more effective than DC methods when applying adversarial training over MFC",
    where="abstract",
    needs=NAMED,
    measure="Robust accuracy of the better covering minus that of DM",
    value=100 * estimates.difference(pooled(COVERINGS), pooled(["DM"])),
    form="{:+.1f} points",
    holds=above(0),
    expect={"quick": (-14, 4), "full": (-8, 0)},
)

# %% [markdown]
# ## Where it breaks
#
# The warning is sound: there is no guarantee, and the condensed sets are less robust than all the
# data. But so is every set of this size, and a missing guarantee is not a failure. The covering
# trails them too, clearly so with the ConvNet, and it is no better than a random subset. A covering
# must reach the strangest images of each class, and it spends its few centres on them. Condensation
# spends them on the typical ones. One variant does draw level: on CIFAR-10 with the MLP, the
# [next chapter](coverings.ipynb) gives each centre a budget that grows with its own radius. That is
# the best of five settings on test images, so it flatters the covering.
#
# The `quick` profile has a small MLP and ten images a class, so only `full` gives a verdict on the
# paper. Even there the budgets are our own, since the talk, the abstract and the code from which we
# worked do not fix them, and for CIFAR-10's MLP most chose the largest that we offered. The
# condensers are not at their best either. Most chose the largest step size, and on CIFAR-10 GM was
# still improving. Better ones would widen their lead over the covering, and might narrow their
# distance from all the data. On CIFAR-10 the adversarial losses were also still falling when the
# training ended. All the data had only two epochs, so that row is probably too low.
#
# Note too what a small set saves. It saves storage, but a training step on it costs as much as any
# other, so it saves time only if it lets you stop sooner.
#
# ## Before and since
#
# {cite:t}`Wang2018` made the first synthetic training sets, by differentiating through training
# itself. Gradient and distribution matching are far cheaper stand-ins for that, and matching whole
# training trajectories {cite:p}`Cazenavette2022` is more accurate. All of these aim at clean
# accuracy. {cite:t}`Tsilivis2022` put robustness into the objective, and ask whether the data alone
# can carry it.
#
# ## What held

# %% tags=["remove-input"]
run.finish()

# %% [markdown]
# The `full` profile starts from all of MNIST and CIFAR-10, and carries on where it stopped.
#
# | | The published code | `full` |
# |---|---|---|
# | Networks | MLP, and a ConvNet of 128 channels | The same MLP; 32 channels, and 16 on CIFAR-10 |
# | DM | 20,000 networks, with augmentation | 2,000 MLPs or 600 ConvNets, without |
# | GM | 1,000 networks, from noise | 24 MLPs or 8 ConvNets, from real images |
# | Synthetic pixels | Any value | In $[0, 1]$ |
# | Training | SGD, and PGD with 20 or 40 steps | Adam, and PGD with 3 |
# | Epochs | 100 | 60 on a small set, and 2 on all the data |
# | The attack that scores | PGD | The ensemble for an MLP, and PGD for a ConvNet |
#
# ## Exercises
#
# ```{exercise}
# :label: unclamped-pixels
# The published methods let pixels take any value, as `plain_dm` does by default. How many leave
# $[0, 1]$, and what does that mean for an attack that is clipped to $[0, 1]$? Then add the limits.
# ```
#
# ```{solution} unclamped-pixels
# :class: dropdown
# A large share leaves it, because most pixels of a digit start on the edge of the range. Clipping
# would move such an image by more than the budget allows, so `covering.fit` refuses it unless it is
# given `bounds=None`. The network is then hardened around points that are not images.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
for limits in (), (-mean / deviation, (1 - mean) / deviation):
    pixels = mean + deviation * plain_dm(real, start, networks, 10.0, *limits)
    outside = ((pixels < -1 / 510) | (pixels > 1 + 1 / 510)).double().mean()
    print(f"{outside:.0%} outside, from {pixels.min():.2f} to {pixels.max():.2f}")

# %% [markdown]
# ```{exercise}
# :label: means-in-the-plane
# Run `plain_dm` on the two classes in the plane, starting from the two points of the first figure.
# Does it stay in their trap?
# ```
#
# ```{solution} means-in-the-plane
# :class: dropdown
# No. It moves each point to about the mean of its class, and so finds the wide gap. Resembling the
# data is a stronger demand than teaching an accurate model, which is why real methods do better
# than the worst ideal one.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
torch.manual_seed(p.seed)
by_class = torch.stack([plane[labels == c] for c in (0, 1)])
small_nets = (models.mlp((2,)).double() for _ in range(50))
moved = plain_dm(by_class, pair[0][:, None], small_nets, 0.02)[:, 0]
safe = safe_within(planar.linear(moved, pair[1], 0.3), 0.3)
print(f"Points {moved.numpy().round(2).tolist()}: {safe.double().mean():.0%} robust")
