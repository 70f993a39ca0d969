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
# # 4. Fusion, and modelling the manipulation
#
# Digits are kind to generative classifiers. Almost every pixel that varies belongs to the digit. In
# a photograph, most of what varies is sky, grass and lighting, and a model of the pixels must
# explain all of it. {cite:t}`Li2019` found that their classifiers lost much of their
# accuracy on CIFAR-10. Their remedy was to model a network's *features*, and not the pixels.
#
# You will learn
#
# - why a background hurts a generative classifier more than a discriminative one;
# - how to put a generative classifier on top of any trained network;
# - how {cite:t}`Tramer2020` broke that, without looking at the generative part at all;
# - what happens when the attack itself becomes a variable of the model.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # Or "full", or "paper".
changes = {}  # Your own values for the parameters below, such as {"taps": [2, 7]}.

# %% tags=["hide-input"]
import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from robnb import attacks, data, figures, generative, models, training
from robnb.book import estimates, notebook, page
from robnb.book.claims import above, at_most
from robnb.execution import cache
from robnb.experiments import setups, zoo

run = notebook.start("generative/fusion", profile, changes)
p = run.p

# %% [markdown]
# ## Why photographs are harder
#
# The logarithm of a Gaussian likelihood is minus a squared error, so training a generative
# classifier means reconstructing the pixels as closely as possible. The model therefore spends its
# effort on whatever varies most, whether or not that has anything to do with the class. A
# discriminative model is scored on the class alone, and may ignore the rest.
#
# The smallest experiment keeps the digits, and changes only what lies behind them. The `quick`
# profile lays each digit on a patch of a photograph. The `full` profile takes the paper's task, of
# telling CIFAR-10's aeroplanes from its frogs. We train the models of
# [chapter 2](bayes.ipynb), and look at what GBZ has learnt: we encode an input as its latent
# variable $z$, and let the decoder redraw it from that.

# %%
pixel_models = {
    task: {name: zoo.trained(task, name, p.effort, p.seed) for name in p.names}
    for task in p.tasks
}
on_digits = zoo.trained("digits", "GBZ", p.effort, p.seed)
(x_task, y_task), _ = zoo.test_halves(p.tasks[0], p.clean)
(x_plain, y_plain), _ = zoo.test_halves("digits", p.clean)


def redrawn(model, x, y):
    """Encode each input with its true class, and decode it again."""
    flat = model.flatten(x)
    values = {"x": flat, "y": functional.one_hot(y, model.classes).to(flat)}
    return model.decode(values | {"z": model.encode(values)[0]}).view(x.shape)


def share_of_class(x, y):
    """Return the share of the pixels' variance that the class explains."""
    within = sum((x[y == c] - x[y == c].mean(0)).square().sum() for c in y.unique())
    return 1 - (within / (x - x.mean(0)).square().sum()).item()


# %% tags=["hide-input"]
axes = figures.panels(10, rows=2, height=1.9)
left = redrawn(on_digits, x_plain[:5], y_plain[:5])
right = redrawn(pixel_models[p.tasks[0]]["GBZ"], x_task[:5], y_task[:5])
figures.pictures(axes, [*x_plain[:5], *x_task[:5], *left, *right])
axes[0].set_ylabel("Input")
axes[10].set_ylabel("Redrawn")
page.show(
    axes[0],
    f"""On a plain background (left), GBZ's latent variable describes the digit. With
    backgrounds (right), it describes mostly the light and the dark. The class explains
    {share_of_class(x_plain, y_plain):.0%} of the pixels' variance on the left, and
    {share_of_class(x_task, y_task):.0%} on the right.""",
)

# %% [markdown]
# Now we compare the generative models with the discriminative DFX, by the yardstick of chapter 2.
# Like the authors, we attack only the inputs that every model gets right, so that a model is not
# charged twice for its clean mistakes. The two rows of the table are thus about different inputs,
# and the second can be the higher.


# %%
def robust(model, x, y, eps, more=()):
    found = [zoo.attacked(model, "PGD", x, y, eps, p.steps, p.seed), *more]
    return zoo.robust(model, x, y, found, eps, p.steps, p.search, p.seed)


correct, pixels = {}, {}
for task, group in pixel_models.items():
    inputs, labels = data.load(zoo.TASKS[task].dataset, "test", 2 * p.clean)
    hits = {name: zoo.right(m, inputs, labels, p.seed) for name, m in group.items()}
    easy = torch.stack(list(hits.values())).all(0).nonzero()[: p.images, 0]
    rows = {}
    for name, model in group.items():
        standing = robust(model, inputs[easy], labels[easy], p.budgets[0])
        rows[name] = [hits[name].double().mean(), standing.sum() / max(len(easy), 1)]
    correct[task], pixels[zoo.title(task)] = hits, dict(easy=len(easy), rows=rows)

# %% tags=["remove-input"]
run.keep("tasks", dict(eps=p.budgets[0], of=pixels))
for label, result in run.both("tasks").items():
    for title, part in result["of"].items():
        page.table(
            pd.DataFrame(part["rows"], ["Clean", f"Robust at {result['eps']:.2g}"]),
            f"""{label} ({title}): accuracy on all clean inputs, and under attack on
            {part["easy"]:,} that all the models get right.""",
            "{:.0%}",
        )
run.claim(
    "worse-on-photographs",
    "On CIFAR-10, every generative classifier is less accurate than DFX.",
    source="Li et al.",
    quote="Generative classifiers have worse clean accuracy on CIFAR-10",
    where="slides, Observations",
    needs={"tasks": ("cifar10", "plane-or-frog")},
    measure="DFX's clean accuracy minus the best generative model's, on the last task",
    value=100
    * estimates.least(
        estimates.difference(correct[p.tasks[-1]]["DFX"], hits)
        for name, hits in correct[p.tasks[-1]].items()
        if name in zoo.GENERATIVE
    ),
    form="{:+.1f} points",
    holds=above(0),
    expect={"quick": (-2, 20), "full": (2, 12)},
)

# %% [markdown]
# ## The fusion model
#
# An ordinary trained network has already learnt to discard the background. So we cut off its last
# layers, and call the output of what remains the *features* $\phi(x)$. The *fusion model* freezes
# $\phi$, and trains one of chapter 2's classifiers, the `head`, on $\phi(x)$ in place of $x$:
#
# $$
# p(y \mid x) = \frac{p\big(\phi(x), y\big)}{\sum_c p\big(\phi(x), c\big)} .
# $$
#
# The head's likelihood has a fixed variance, so the features must have a known scale. We centre
# them, and give them a variance of 1 on average. The simplest head is the first one of chapter 2,
# with a round Gaussian for each class.


# %%
def features(body, x_train):
    """Return the function phi: the output of `body`, centred and scaled."""

    def raw(x):
        with torch.no_grad():
            return torch.cat(
                [body(part.to(device)).flatten(1) for part in x.split(500)]
            )

    variance, mean = torch.var_mean(raw(x_train), 0, correction=0)
    return lambda x: (raw(x) - mean) / variance.mean().sqrt()


def round_gaussians(inputs, labels):
    """Return a head, which gives log p(features, c) up to a constant."""
    means = torch.stack([inputs[labels == c].mean(0) for c in range(10)])
    return lambda new: -torch.cdist(new, means).square() / (2 * 0.5)


def fusion(phi, head):
    return lambda x: head(phi(x)).log_softmax(1).cpu()


# %% [markdown]
# The package's `generative.fuse` trains a latent-variable head on the same features, and lets
# gradients through both stages, so that the model can be attacked.
#
# Where should we cut? Early features keep more of the image, so there is more to model and more
# that an attack might disturb. Late ones keep little but the class. We try each cut in `p.taps`,
# with two generative heads and a discriminative one. The `quick` profile does this on plain digits,
# and the first exercise returns to the backgrounds.

# %%
setup = setups.setup(p.setup, p.effort)
network = setup.trained(setups.fast_cross_entropy, p.seed)
device = next(network.parameters()).device
train = data.load(setup.dataset, "train", setup.train_images)
test = data.load(setup.dataset, "test", 2 * p.clean)
sizes = dict(classes=10, latent=p.latent, hidden=p.hidden, depth=p.depth)


def fused(tap, name, seed=p.seed):
    return zoo.fused(network[:tap], *train, name, p.epochs, seed, **sizes)


accuracy = {}
for tap in p.taps:
    phi = features(network[:tap], train[0])
    simple = fusion(phi, round_gaussians(phi(train[0]), train[1]))
    hits = [simple(test[0]).argmax(1) == test[1]]
    hits += [
        zoo.right(fused(tap, name), *test, p.seed) for name in ("GBZ", "GBY", "DBX")
    ]
    accuracy[f"{phi(test[0][:1]).numel():,} features"] = (
        torch.stack(hits).double().mean(1)
    )

victim = fused(p.taps[-1], "GBZ")
with torch.no_grad():
    by_hand = fusion(phi, zoo.steady(victim.head).log_joint)(test[0][:100])
    difference = by_hand.exp() - zoo.steady(victim)(test[0][:100]).exp().cpu()

# %% tags=["remove-input"]
run.theorem(
    "plain-fusion",
    "With the same head, the package's fusion model equals the plain one.",
    measure="Largest difference in a probability, with room for a GPU's rounding",
    value=difference.abs().max().item(),
    form="{:.0e}",
    holds=(0, 1e-2),
)
whole = zoo.right(network, *test, p.seed)
unfused = zoo.right(zoo.trained(setup.dataset, "GBZ", p.effort, p.seed), *test, p.seed)
others = [whole.double().mean(), unfused.double().mean()]
run.keep("heads", dict(title=setup.title, others=others, rows=accuracy))
for label, result in run.both("heads").items():
    page.table(
        pd.DataFrame(result["rows"], ["Round Gaussians", "GBZ", "GBY", "DBX"]).T,
        f"""{label} ({result["title"]}): clean accuracy by head, from the earliest cut
        to the latest. The whole network has {result["others"][0]:.1%}, and GBZ on
        pixels {result["others"][1]:.1%}.""",
        "{:.1%}",
    )
heads = [fused(p.taps[-1], "GBZ", p.seed + i) for i in range(p.repeats)]
on_features = torch.stack([zoo.right(model, *test, p.seed) for model in heads])
run.claim(
    "fusion-helps",
    "On CIFAR-10, fusion raises a generative classifier's clean accuracy.",
    source="Li et al.",
    quote="build a fusion model to help",
    where="slides, Observations on CIFAR-10",
    needs={"setup": "cifar10"},
    measure="GBZ's accuracy on the last features minus that on pixels",
    value=100 * estimates.difference(on_features, unfused.expand_as(on_features)),
    form="{:+.1f} points",
    holds=above(0),
    expect={"quick": (-1, 7), "full": (38, 55)},
)
run.claim(
    "fusion-restores-accuracy",
    "The fusion model comes within a point of the network that it was cut from.",
    source="This book",
    measure="The network's accuracy minus that of GBZ on the last features",
    value=100 * estimates.difference(whole.expand_as(on_features), on_features),
    form="{:+.1f} points",
    holds=at_most(1),
    partly=(1, 3),
    expect={"quick": (-1.2, 3), "full": (-1, 3)},
)

# %% [markdown]
# ## Where it breaks: matching the features
#
# The fusion model has a density, so it can use the detectors of [chapter 3](detection.ipynb). But
# that density is one of features, and the detectors never see the pixels.
#
# ```{prf:theorem} Nothing after the features can help
# :label: feature-collision
# If $\phi(x') = \phi(x_g)$, then the fusion model and each of its detectors answer $x'$ with the
# same probabilities as they answer $x_g$.
# ```
#
# The reason is that all of them depend on the input only through $\phi$. So an attacker picks a
# *guide* $x_g$, a clean input of another class that the detectors accept, and uses PGD to lower
#
# $$
# \|\phi(x + \delta) - \phi(x_g)\|_2^2 .
# $$
#
# If that gets near 0, the attacked input receives the guide's class, and is accepted as the guide
# is. Such *feature matching* is due to {cite:t}`Sabour2016`, and Tramèr et al. aimed it at this
# defence. It differentiates only the ordinary network, so no randomness or sampling in the
# generative part can get in its way.
#
# We attack GBZ on the last features. Each input's guide is the nearest one in feature space, among
# those that the model gets right and finds more typical than the median. An attacked input counts
# only if it is wrong and the marginal, logit and KL detectors *all* accept it.

# %%
(x, y), (x_held, y_held) = zoo.test_halves(setup.dataset, p.clean)
x, y = x[: p.images], y[: p.images]
kinds = "marginal", "logit", "kl"
detectors = [generative.Detector(victim, kind).fit(x_held) for kind in kinds]


def verdicts(inputs):
    """Return the victim's labels, and whether all the detectors accept each input."""
    labels, rejected = zip(*(d.judge(inputs, p.seed) for d in detectors), strict=True)
    return labels[0], ~torch.stack(rejected).any(0)


held_labels, accepted = verdicts(x_held)
median = generative.Detector(victim, "logit", fpr=0.5).fit(x_held)
typical = accepted & ~median.rejects(x_held) & (held_labels == y_held)
allowed = typical & (y_held != y[:, None])
distances = torch.cdist(victim.features.of(x), victim.features.of(x_held)).cpu()
guides = x_held[distances.where(allowed, torch.inf).argmin(1)]


@cache.stage
def matched(eps):
    wanted, goal = victim.features.of(guides), attacks.feature_matching
    return attacks.pgd(victim.features, x, wanted, eps, steps=p.longer, objective=goal)


# %%
outcomes = {"PGD": [], "Feature matching": []}
for eps in p.budgets:
    oblivious = zoo.attacked(victim, "PGD", x, y, eps, p.steps, p.seed)
    for name, found in zip(outcomes, (oblivious, matched(eps)), strict=True):
        said, passed = verdicts(found)
        outcomes[name].append(torch.stack([said != y, (said != y) & passed]))

# %% tags=["hide-input"]
shares = {name: torch.stack(rows).double().mean(2) for name, rows in outcomes.items()}
run.keep(
    "matching", dict(title=setup.title, count=len(x), budgets=p.budgets, of=shares)
)
for label, result in run.both("matching").items():
    axes = figures.panels(2, height=2.7, sharey=True)
    for name, rows in result["of"].items():
        for ax, share in zip(axes, np.array(rows).T, strict=True):
            figures.shares(ax, result["budgets"], share, result["count"], name)
    axes[0].set(
        title="Wrong", xlabel="budget in each pixel", ylabel="share of inputs (%)"
    )
    axes[1].set(title="Wrong, and accepted by all three", xlabel="budget in each pixel")
    axes[0].legend()
    page.show(
        axes[0],
        f"""{label} ({result["title"]}, {result["count"]} inputs, 95% intervals). PGD
        makes more errors, but given room it overshoots and is caught. Feature matching
        stops at a place where a clean input already is.""",
    )
run.claim(
    "matching-breaks-fusion",
    "On CIFAR-10, matching features fools the fusion model and its detectors together.",
    source="Tramèr et al.",
    needs={"setup": "cifar10"},
    measure="Wrong and accepted by all three detectors, at the largest budget",
    value=estimates.share(outcomes["Feature matching"][-1][1]),
    form="{:.0%}",
    holds=(0.9, 1),
    partly=(0.5, 0.9),
    paper="99.5% wrong, 0.1% caught by KL",
    expect={"quick": (0.5, 1), "full": (0.8, 1)},
)

# %% tags=["hide-input"]
shown = min(len(x), 7)
axes = figures.panels(shown, rows=3, height=3.9)
for row, (title, images) in enumerate(
    {"Clean": x, "Guide": guides, "Attacked": matched(p.budgets[-1])}.items()
):
    mine = axes[row * shown : (row + 1) * shown]
    figures.pictures(mine, images[:shown])
    for ax, label, passed in zip(mine, *verdicts(images[:shown]), strict=True):
        ax.set_xlabel(f"says {label}" if passed else "rejected")
    mine[0].set_ylabel(title)
page.show(
    axes[0],
    f"""At a budget of {p.budgets[-1]:.2g}, an attacked input still looks like the
    clean one to us, and like its guide to the network.""",
)

# %% [markdown]
# Fusion bought its accuracy by handing the pixels to an ordinary network, and it inherited that
# network's weakness. A defence is no stronger than its first stage.
#
# ## Modelling the manipulation
#
# ```{note}
# This section is exploratory. Li et al.'s talk ends with directions for later work: better
# Bayesian networks, better generative classifiers, and causal models that represent the
# manipulation explicitly and learn it without labels. {cite:t}`Zhang2020b` developed the
# last into deep CAMA. What follows is our own minimal version, and not their method.
# ```
#
# So far the model has two causes for an input: its class $y$ and its style $z$. An attacked digit
# has a third cause, the attack, which the model can explain only by changing its mind about the
# other two. So we give it a second latent vector, the *manipulation* $m$, which is standard normal
# and independent of $y$ and $z$. The joint density is
#
# $$
# p(y)\, p(z \mid y)\, p(m)\, p(x \mid y, z, m).
# $$
#
# We start from a trained GFY and freeze it. The variable $m$ gets an encoder of its own, and enters
# the other networks through new linear maps, so $m = 0$ is exactly the clean model. *Tuning* trains
# only these new parts, on chapter 2's evidence lower bound. It needs attacked inputs, but
# not their labels: where $y$ is unknown, we sum over it, and so bound $\log p(x)$ in place of
# $\log p(x, y)$.
#
# Two things could fool us. The tuned model might merely have seen more data, so a *control* is
# tuned in the same way on unattacked digits. And it might resist only the *old* attack, which was
# aimed at the model before tuning. So the last column also aims *fresh* attacks at each
# model, and counts the digits that survive them all.

# %%
base = zoo.trained("digits", "GFY", p.effort, p.seed)
digits, classes = data.load("digits", "train", 2 * p.unlabelled)
labelled, rest = (digits[::2], classes[::2]), digits[1::2]
judged = data.load("digits", "test", p.judged)

seen = zoo.attacked(base, "PGD", rest, classes[1::2], 0.1, 8, p.seed)
variants = {
    "Before tuning": base,
    "Tuned on attacked digits": zoo.tuned(base, *labelled, seen, p.seed),
    "Control, tuned on clean digits": zoo.tuned(base, *labelled, rest, p.seed),
}
old = zoo.attacked(base, "PGD", *judged, 0.1, p.steps, p.seed)
tuning = {}
for name, model in variants.items():
    hits = [zoo.right(model, inputs, judged[1], p.seed) for inputs in (judged[0], old)]
    tuning[name] = torch.stack([*hits, robust(model, *judged, 0.1, [old])])

# %% tags=["remove-input"]
rows = {name: hits.double().mean(1) for name, hits in tuning.items()}
run.keep("tuning", dict(count=p.judged, rows=rows))
for label, result in run.both("tuning").items():
    page.table(
        pd.DataFrame(result["rows"], ["Clean", "The old attack", "Robust"]).T,
        f"""{label}: GFY's accuracy on {result["count"]} digits, at a budget of 0.1.
        Standard errors reach {50 / result["count"] ** 0.5:.0f} points.""",
        "{:.0%}",
    )
_, tuned, control = tuning.values()
run.claim(
    "manipulation-helps",
    "A manipulation variable, learnt without labels, helps even against fresh attacks.",
    source="This book",
    measure="Robust accuracy minus that of the control",
    value=100 * estimates.difference(tuned[2], control[2]),
    form="{:+.0f} points",
    holds=above(0),
    expect=(-2, 18),
)

# %% [markdown]
# Read this with chapter 1 in mind. It is the one budget that the model was tuned
# for, and nothing here is a certificate. The rest of the book turns to methods that come with a
# proof.
#
# ## What held

# %% tags=["remove-input"]
run.finish()

# %% [markdown]
# The claims about CIFAR-10 take their verdicts from the `full` profile, which carries on where it
# stopped. Its heads train briefly, so do not rank them by the early cut, where DBX has learnt
# little. The `paper` profile has the authors' networks.
#
# | | The authors' code | `full` |
# |---|---|---|
# | Models of pixels | 64, 128 and 256 channels | 32, 32 and 64; one seed |
# | Their training | 200 epochs | 20, or 10 without a density for x (ten classes: 8) |
# | Features | VGG-16, cut in three places | ResNet-10 at half its width, cut in two |
# | Heads | Width 1,000, 100 epochs | Width 256, 8 epochs; three seeds for the claims |
# | Manipulation | None | On the small set of digits, as in `quick` |
#
# ## Exercises
#
# ```{exercise}
# :label: fuse-the-clutter
# Does fusion repair the damage that the backgrounds did? Train a small ConvNet on the digits on
# photographs. Then try `round_gaussians` on the pixels, and on its last hidden layer.
# ```
#
# ```{solution} fuse-the-clutter
# :class: dropdown
# It repairs most of it. On pixels this head is little better than guessing, and on features it
# recovers most of the network's accuracy. The network does the work.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
x_fit, y_fit = data.load("cluttered-digits", "train", 8 * p.clean)
x_new, y_new = data.load("cluttered-digits", "test")
torch.manual_seed(p.seed)
small = models.convnet().to(device)
training.fit(small, x_fit, y_fit, training.Recipe(epochs=6))
print(f"ConvNet: {training.accuracy(small, x_new, y_new):.0%}")
for name, body in ("Pixels", small[:0]), ("Features", small[:-1]):
    phi = features(body, x_fit)
    guesses = fusion(phi, round_gaussians(phi(x_fit), y_fit))(x_new).argmax(1)
    print(f"{name}: {(guesses == y_new).double().mean():.0%}")

# %% [markdown]
# ```{exercise}
# :label: larger-manipulation
# The tuned model has seen attacks with a budget of 0.1. How does it fare at 0.2?
# ```
#
# ```{solution} larger-manipulation
# :class: dropdown
# It fares badly. It has learnt to explain away one size of one kind of change, and no more.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
model, inputs, labels = variants["Tuned on attacked digits"], *(v[:100] for v in judged)
print(f"Robust at 0.2: {robust(model, inputs, labels, 0.2).double().mean():.0%}")
