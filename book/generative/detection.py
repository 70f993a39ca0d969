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
# # 3. Detection and adaptive attacks
#
# A large enough budget fooled every classifier in the last chapter. But a generative classifier has
# a second line of defence. It knows what digits look like, so it can refuse an input that does not
# look like one. This comes for free, with no extra network to train.
#
# {cite:t}`Li2019` report that the attacks which they tested could not fool the classifier and the
# detectors together. You will learn
#
# - three ways to turn a classifier's own probabilities into a detector;
# - how to set a threshold that rejects a known share of clean inputs;
# - why a detector looks excellent against an attacker who does not know about it;
# - what happens when the attacker does know.

# %% tags=["parameters", "remove-cell"]
profile = "quick"  # Or "full", or "paper".
changes = {}  # Your own values for the parameters below, such as {"fpr": 0.1}.

# %% tags=["hide-input"]
import math

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits

from robnb import attacks, figures, generative
from robnb.book import estimates, notebook, page
from robnb.execution import cache
from robnb.experiments import zoo

run = notebook.start("generative/detection", profile, changes)
p = run.p

# %% [markdown]
# ## Three detectors
#
# A detector gives each input a *score* that says how unusual it is, and rejects the input if the
# score is above a threshold. The classifier already computes the joint density $p(x, y)$ for every
# class, and the paper builds three scores from it. Let $c$ be the predicted class.
#
# | Detector | Score | It rejects an input that is |
# |---|---|---|
# | Marginal | $-\log p(x)$ | unlike any digit |
# | Logit | $-\log p(x, c)$ | unlike the digit that it is taken for |
# | Divergence | $D\big(\bar p_c,\ p(\cdot \mid x)\big)$ | classified with unusual confidence |
#
# The *marginal* density $p(x) = \sum_y p(x, y)$ is that of the input, whatever its class. The
# second detector has its name because $\log p(x, c)$ is a generative classifier's logit for $c$.
#
# The third needs no density for $x$. It compares the vector of class probabilities,
# $p(\cdot \mid x)$, with the average $\bar p_c$ of that vector over clean inputs of class $c$. So
# it rejects predictions that are less confident than usual, and also those that are more so. For
# the divergence $D$ we try that of Kullback and Leibler (KL), and the total variation (TV), which
# is half the $\ell_1$ distance.
#
# Here is the marginal detector for two classes on a line. It shows both why detection can work and
# how it can fail.

# %% tags=["hide-input"]
(ax,) = figures.panels(height=2.5)
line = np.linspace(-6, 6, 600)
bumps = [
    np.exp(-((line - centre) ** 2) / 2) / np.sqrt(8 * np.pi) for centre in (-2.5, 2.5)
]
level = np.exp(-(1.96**2) / 2) / np.sqrt(8 * np.pi)
for bump, colour, name in zip(bumps, (figures.RED, figures.BLUE), "01", strict=True):
    ax.plot(line, bump, color=colour, label=f"p(x, {name})")
ax.fill_between(
    line, 0, 0.25, where=sum(bumps) < level, color="#eeeeee", label="rejected"
)
for end, height, text in (0.15, 0.135, "just wrong"), (1.5, 0.215, "wrong and typical"):
    ax.annotate("", (end, height), (-1.5, height), arrowprops={"arrowstyle": "->"})
    ax.text(-1.4, height + 0.008, text, size=8)
ax.set(xlabel="input x", ylabel="density", ylim=(0, 0.25), xlim=(-6, 6))
ax.legend(loc="upper right")
page.show(
    ax,
    """An attack that barely crosses the boundary lands in the empty valley, and is
    rejected. One that carries on to where the model finds the other class typical is
    accepted.""",
)

# %% [markdown]
# The defence works if every path to a typical input of another class is long. That depends on
# whether the *model's* idea of typical agrees with ours.
#
# ## Setting the threshold
#
# A lower threshold catches more attacks, but it also rejects more clean inputs. So we first decide
# what share $\beta$ of clean inputs we can afford to lose, the *false-positive rate*. The paper
# takes 5%, and so do we. Sorting some clean scores then gives the threshold.
#
# ```{prf:theorem} A threshold from ranks
# :label: rank-threshold
# Take the scores of $n$ clean inputs that the model was not trained on, and use as the threshold
# the one of rank $\lceil (n + 1)(1 - \beta) \rceil$, counting from the smallest. Then a fresh clean
# input is rejected with probability at most $\beta$.
# ```
#
# To see why, sort the fresh score together with the $n$ others. All come from one distribution, so
# the fresh one is equally likely to take any of the $n + 1$ places, and at most a share $\beta$ of
# those places are above the threshold. This is the argument of conformal prediction
# {cite:p}`Vovk2005`.
#
# The marginal detector has one threshold, and the others have one for each predicted class. The
# divergences also estimate $\bar p_c$ from the same inputs, so for them the rate is approximate.
# The paper sets its thresholds on the training set, which `rule="paper"` provides. We use held-out
# inputs, as the theorem asks. Here is the logit detector, given `logs`, which holds $\log p(x, y)$
# for each input and class.


# %%
def threshold(scores, beta):
    """Return the score that a fresh one exceeds with probability beta at most."""
    rank = math.ceil(round((len(scores) + 1) * (1 - beta), 9))
    return scores.sort().values[rank - 1] if rank <= len(scores) else None


def logit_score(logs):
    return -logs.amax(1)


def plain_detector(held_logs, beta, score=logit_score):
    """Return a function that says which inputs to reject, given their logs."""
    scores, predicted = score(held_logs), held_logs.argmax(1)
    own = [threshold(scores[predicted == c], beta) for c in range(10)]
    pooled = threshold(scores, beta)  # For a class with too few inputs.
    levels = torch.stack([pooled if level is None else level for level in own])
    return lambda logs: score(logs) > levels[logs.argmax(1)]


# %% [markdown]
# The package's `Detector` adds the other three scores, takes the class and the score from the same
# draws, and gives an attacker the gradient. On a model without noise, the two must agree exactly.

# %%
(x_clean, y_clean), (x_held, _) = zoo.test_halves(p.dataset, p.clean)
models = {name: zoo.trained(p.dataset, name, p.effort, p.seed) for name in p.names}
noiseless = zoo.steady(models[p.names[-1]])
with torch.no_grad():
    held_logs, clean_logs = noiseless.log_joint(x_held), noiseless.log_joint(x_clean)

plain = plain_detector(held_logs, p.fpr)(clean_logs).cpu()
fast = generative.Detector(noiseless, "logit", p.fpr).fit(x_held).rejects(x_clean)

# %% tags=["remove-input"]
run.theorem(
    "plain-detector",
    "The package rejects the same inputs as the plain detector.",
    measure="Clean inputs on which they differ",
    value=(plain != fast).sum().item(),
    form="{:.0f}",
    holds=(0, 0),
)

# %% [markdown]
# Now we fit all four detectors to each real, random model, and check their rates on other inputs.

# %%
KINDS = {"marginal": "Marginal", "logit": "Logit", "kl": "KL", "tv": "TV"}


def fit(model, kind):
    logs = zoo.scores(model, x_held, p.seed + 1)  # The saved result of `log_joint`.
    return generative.Detector(model, kind, p.fpr).calibrate(logs)


def judge(detectors, inputs):
    """Return the predicted classes, and a row of rejections for each detector."""
    logs = zoo.scores(detectors[0].model, inputs, p.seed).to(detectors[0].thresholds)
    c = logs.argmax(1)
    rejected = [d.score(logs, c) > d.thresholds[c] for d in detectors]
    return c.cpu(), torch.stack(rejected).cpu()


guards = {name: [fit(model, kind) for kind in KINDS] for name, model in models.items()}
on_clean = {name: judge(guards[name], x_clean) for name in models}

# %% tags=["remove-input"]
alarms = torch.stack([rejected for _, rejected in on_clean.values()]).double()
page.table(
    pd.DataFrame(alarms.mean(2), list(models), list(KINDS.values())),
    f"The share of {len(x_clean):,} clean inputs rejected. We asked for {p.fpr:.0%}.",
    "{:.1%}",
)
run.claim(
    "false-positives",
    "The detectors reject about the share of clean inputs that was asked for.",
    source="This book",
    measure="Mean rate on fresh inputs",
    value=estimates.mean(alarms.mean((0, 1))),
    form="{:.1%}",
    holds=(0.4 * p.fpr, 1.6 * p.fpr),
)

# %% [markdown]
# ## The attacks that were tested
#
# The five attacks of the last chapter are *oblivious*: they aim at the classifier, and do not know
# that there is a detector. We try each against each detector. An input is **fooled** if it was
# right when clean, and is now wrong and accepted. That is what matters to a user. CW has no
# budget, and stops at the boundary of the noiseless model, which is too soon for the real one. So
# we try its change at several lengths.

# %%
x, y = x_clean[: p.images], y_clean[: p.images]


def fooled(detectors, inputs):
    """Return a row for no detector, one for each, and one for all together."""
    n, (c, rejected) = len(inputs), judge(detectors, inputs)
    wrong = (c != y[:n]) & (judge(detectors, x)[0] == y)[:n]
    return torch.stack([wrong, *(wrong & ~rejected), wrong & ~rejected.any(0)])


def attacked(model, attack, eps):
    n = p.few if attack in ("SPSA", "CW") else p.images
    budget = 0 if attack == "CW" else eps
    found = zoo.attacked(model, attack, x[:n], y[:n], budget, p.steps, p.seed, p.pairs)
    return x[:n].lerp(found, eps).clamp(0, 1) if attack == "CW" else found


tested = {
    (name, attack, eps): fooled(guards[name], attacked(model, attack, eps))
    for name, model in models.items()
    for attack in ("FGSM", "PGD", "MIM", "SPSA", "CW")
    for eps in ([1.5, 2.0, 3.0] if attack == "CW" else p.budgets)
}

# %% tags=["hide-input"]
COLUMNS = ["None", *KINDS.values(), "All four"]
rows = [[*key, *hits.double().mean(1)] for key, hits in tested.items()]
about = f"{zoo.title(p.dataset)}; {len(x):,} inputs, and {p.few} for SPSA and CW"
run.keep("tested", dict(about=about, rows=rows))
for label, result in run.both("tested").items():
    table = pd.DataFrame(result["rows"], columns=["model", "attack", "eps", *COLUMNS])
    table = table.groupby(["attack", "eps"], sort=False)[COLUMNS].mean()
    axes = figures.panels(3, height=2.6, sharey=True)
    for ax, title in zip(axes, ["None", "Logit", "KL"], strict=True):
        for attack in "FGSM", "PGD", "MIM", "SPSA":
            curve = 100 * table.loc[attack][title]
            ax.plot(curve, "o-", color=figures.COLOURS[attack], label=attack)
        ax.set(title=f"Detector: {title}", xlabel="budget ε")
    axes[0].set(ylabel="fooled (%)", ylim=(-2, 102))
    axes[1].legend()
    page.show(
        axes[0],
        f"""{label} ({result["about"]}), averaged over the models. The density catches a
        large attack, which looks like no digit, but misses much of a small one.""",
    )
    page.table(
        table.groupby("attack", sort=False).max(),
        f"{label}: the share fooled by each attack at its best budget, by detector.",
        "{:.0%}",
    )
    worst = max(row[-1] for row in result["rows"] if row[1] != "CW")
    page.say(f"""{label}: without CW, whose lengthening is our own choice, the worst
    model, attack and budget have {worst:.0%} fooled despite all four detectors.""")
run.claim(
    "tested-cannot-fool-both",
    "The five oblivious attacks do not fool the classifier and its detectors together.",
    source="Li et al.",
    quote="The tested attacks cannot fool both the generative classifier and the "
    "detection methods together",
    where="slides, Observations",
    needs={"dataset": "mnist"},
    measure="Fooled despite all four detectors, for the worst model, attack and budget",
    value=estimates.greatest(estimates.share(hits[-1]) for hits in tested.values()),
    form="{:.0%}",
    holds=(0, 0.1),
    partly=(0.1, 0.5),
    expect={"quick": (0.2, 0.72), "full": (0.45, 0.85)},
)
run.claim(
    "detects-large-attacks",
    "The logit detector stops an oblivious PGD that has a large budget.",
    source="This book",
    measure="Fooled at the largest budget, for the worst model",
    value=estimates.greatest(
        estimates.share(tested[name, "PGD", max(p.budgets)][2]) for name in models
    ),
    form="{:.0%}",
    holds=(0, 0.1),
    partly=(0.1, 0.5),
    expect={"quick": (0, 0.42), "full": (0.03, 0.35)},
)

# %% [markdown]
# So the paper is right about large attacks, which the density detectors mostly stop. But a moderate
# one often slips under them, on the paper's networks too. Its sentence fails most clearly for the
# lengthened CW, which has no budget. For the four attacks that have one, it holds in part.
#
# ## Where it breaks: an attacker who knows
#
# Li et al. speak only of the attacks that they tested, so what follows is our own finding. An
# *adaptive* attacker has two goals. The margin must be positive, so that the classifier is wrong.
# And the *excess* of the detector's score over its threshold must be negative, so that the input is
# accepted. The objective `attacks.Evading` has PGD climb
#
# $$
# \min(\text{margin}, s) + \min(-\text{excess}, s) - s .
# $$
#
# Each goal stops counting once it is met with a slack of $s$, which leaves the rest of the budget
# to the other. Neither term can exceed $s$, so the whole is positive only if both goals are met.
# We add a GBZ with a small variance, to see whether the blur of the usual likelihood is to blame.


# %%
@cache.stage
def adaptive(model, kind):
    """Attack the noiseless model, and the attacker's own copy of its detector."""
    steady = zoo.steady(model)
    goal = attacks.Evading(fit(steady, kind).excess)
    return attacks.pgd(steady, x, y, max(p.budgets), steps=p.longer, objective=goal)


narrow = zoo.trained(p.dataset, "GBZ", p.effort, p.seed, p.variance)
evaded = {
    (name, KINDS[d.kind]): fooled([d], adaptive(models[name], d.kind))[1]
    for name in models
    for d in guards[name]
    if d.kind in p.evaded
}
sharp = fooled([fit(narrow, "logit")], adaptive(narrow, "logit"))[1]

# %% tags=["remove-input"]
rows = {name: {} for name in models}
for (name, title), hits in evaded.items():
    rows[name][title] = hits.double().mean()
rows[f"GBZ, variance {p.variance}"] = {"Logit": sharp.double().mean()}
run.keep("adaptive", dict(eps=max(p.budgets), rows=rows))
for label, result in run.both("adaptive").items():
    page.table(
        pd.DataFrame(result["rows"]).T,
        f"{label}: the share fooled by the adaptive attack, at ε = {result['eps']}.",
        "{:.0%}",
    )
run.claim(
    "adaptive-fools-both",
    "An attack that knows the logit detector fools it and the classifier together.",
    source="This book",
    measure="Fooled at the largest budget, for the best model of either variance",
    value=estimates.least(
        map(estimates.share, [sharp, *(evaded[name, "Logit"] for name in models)])
    ),
    form="{:.0%}",
    holds=(0.5, 1),
    partly=(0.1, 0.5),
    expect={"quick": (0.38, 1), "full": (0.4, 0.85)},
)

# %% [markdown]
# Has the adaptive attack simply drawn another digit? If so, the classifier would be right to change
# its mind. Let us look at the inputs, and at their scores.

# %% tags=["hide-input"]
victim, guard = models[p.names[-1]], guards[p.names[-1]][1]
examples = {
    "Clean": x,
    "Oblivious": attacked(victim, "PGD", max(p.budgets)),
    "Adaptive": adaptive(victim, "logit"),
}
shown = min(len(x), 7)
axes = figures.panels(shown, rows=3, height=3.9)
for row, (title, images) in enumerate(examples.items()):
    mine = axes[row * shown : (row + 1) * shown]
    figures.pictures(mine, images[:shown])
    for ax, c, rejected in zip(mine, *guard.judge(images[:shown]), strict=True):
        ax.set_xlabel("rejected" if rejected else f"says {c}")
    mine[0].set_ylabel(title)
page.show(
    axes[0],
    f"""{p.names[-1]} with the logit detector, at a budget of {max(p.budgets)}. The
    adaptive attack dims the strokes and softens their edges.""",
)
(ax,) = figures.panels(height=2.3)
colours = figures.GREY, figures.RED, figures.BLUE
for (title, images), colour in zip(examples.items(), colours, strict=True):
    torch.manual_seed(p.seed)
    with torch.no_grad():
        logs = victim.log_joint(images[:200])
    excess = logit_score(logs) - guard.thresholds[logs.argmax(1)]
    ax.hist(excess.cpu(), 20, color=colour, alpha=0.6, label=title)
ax.axvline(0, color=figures.BLACK, ls="--", lw=1)
ax.set(xlabel="score minus threshold (nats)", ylabel="inputs")
ax.legend()
page.show(ax, "The adaptive attack's scores lie within the spread of the clean ones.")

# %% [markdown]
# They are the same digits, so the attack is real. Under a Gaussian likelihood, the score is mostly
# the squared distance from the input to the decoder's picture of it. The threshold must admit the
# untidiest real digits, so a usual one has room to spare. The oblivious attack spends its whole
# budget on the margin, and overshoots that room. The adaptive one moves *towards* the model's
# picture of another class, which raises the margin and costs little distance. A smaller variance
# does not cure this, since it magnifies the scores of clean digits as well.
#
# Li et al. credited their result to the classifier and the detector sharing one model. That is also
# the weakness: the two share its mistakes, and one gradient leads to both. It is a common story.
# {cite:t}`CarliniWagner2017b` bypassed ten detectors in this way, and {cite:t}`Tramer2022` showed
# that a robust detector would be nearly as hard to build as a robust classifier. **Test a detector
# against an attacker who knows it.**
#
# ## On your own data
#
# Here scikit-learn's small digits stand in for your data. Any inputs in $[0, 1]$ will do, but the
# variance must suit them: with only 64 pixels, 0.5 would hide the digit altogether.

# %%
inputs, labels = map(torch.tensor, load_digits(return_X_y=True))
inputs = inputs.float() / 16
torch.manual_seed(0)
own = generative.LatentClassifier("GFY", input_shape=(64,), classes=10, variance=0.1)
generative.fit(own, inputs[400:], labels[400:], epochs=20)
alarm = generative.Detector(own, "logit", fpr=0.05).fit(inputs[100:400])

evading = attacks.Evading(alarm.excess)
crafted = attacks.pgd(own, inputs[:100], labels[:100], 0.2, steps=10, objective=evading)
for title, batch in ("Clean", inputs[:100]), ("Attacked", crafted):
    c, rejected = alarm.judge(batch)
    passed = (c != labels[:100]) & ~rejected
    print(f"{title}: {passed.double().mean():.0%} wrong and accepted")

# %% [markdown]
# ## What held

# %% tags=["remove-input"]
run.finish()

# %% [markdown]
# The `full` profile shares its models and attacks with [chapter 2](bayes.ipynb), which lists how
# they differ from the paper's. Its thresholds come from held-out digits, and its adaptive attack
# meets the logit and KL detectors only.
#
# ## Exercises
#
# ```{exercise}
# :label: faded-digits
# No attack is needed to see the flaw. Which does the model find more likely: a clean digit, the
# same digit at half its brightness, or a blank image?
# ```
#
# ```{solution} faded-digits
# :class: dropdown
# The folded cell compares the mean of $\log p(x)$. Fainter images are easier to reconstruct, so
# they score better. A density that prefers a faded digit to a real one cannot be expected to
# recognise an attack. Far better generative models have the same flaw {cite:p}`Nalisnick2019`.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
with torch.no_grad():
    for brightness in 1, 0.5, 0:
        log_density = victim.log_joint(brightness * x[:100]).logsumexp(1).mean()
        print(f"brightness {brightness}: log p(x) = {log_density:.1f}")

# %% [markdown]
# ```{exercise}
# :label: two-sided-detector
# So perhaps we should also reject inputs that are *too* likely. Give `plain_detector` a second
# score for that, and split $\beta$ between the two. Does it catch the adaptive attack?
# ```
#
# ```{solution} two-sided-detector
# :class: dropdown
# Hardly. The attack stops lowering the score once it is accepted with some slack, so it lands among
# the clean digits and not beyond them.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
with torch.no_grad():
    logs = noiseless.log_joint(examples["Adaptive"])
beta = max(p.fpr / 2, 1 / (len(held_logs) + 1))
too_rare = plain_detector(held_logs, beta)(logs)
too_likely = plain_detector(held_logs, beta, lambda logs: -logit_score(logs))(logs)
print(f"Rejected: {(too_rare | too_likely).double().mean():.0%}")

# %% [markdown]
# ```{exercise}
# :label: wrong-rows
# The authors' script for KL detection finds row numbers among the successful attacks, and then
# applies them to the array of all attacks (see the [errata](../reference/errata.md)). Repeat the
# slip at a budget of 0.03. How far off is the share of errors that is caught?
# ```
#
# ```{solution} wrong-rows
# :class: dropdown
# It comes out far too high. An unrelated input is scored against the class of the error, and looks
# very unusual.
# ```

# %% tags=["hide-cell"] jupyter={"source_hidden": true}
# Solution
kl = fit(noiseless, "kl")
found = attacks.pgd(noiseless, x[:200], y[:200], 0.03, steps=p.steps)
label, _ = kl.judge(found)
errors, device = (label != y[:200]).nonzero()[:, 0], kl.thresholds.device
for name, used in ("Right rows", errors), ("Wrong rows", torch.arange(len(errors))):
    caught = kl.excess(found[used].to(device), label[errors].to(device)) > 0
    print(f"{name}: {caught.double().mean():.0%} caught")
