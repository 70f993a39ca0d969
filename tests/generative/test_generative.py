import numpy as np
import pytest
import torch
from scipy import spatial, stats
from torch import nn

from robnb import attacks, data, training
from robnb.generative import PARENTS, Detector, DropoutClassifier, LatentClassifier, fit
from robnb.generative.baselines import literal_log_joint
from robnb.generative.classifier import start_at
from robnb.generative.detection import KINDS
from robnb.generative.dropout import _drop
from robnb.generative.networks import Doubling

EACH = pytest.mark.parametrize("name", PARENTS)


def small(name, shape=(2,), **options):
    torch.manual_seed(0)
    options = {"latent": 1, "hidden": 8} | options
    return LatentClassifier(name, shape, 3, **options).double().requires_grad_(False)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = LatentClassifier("GFY", hidden=64, latent=16, samples=2)
    fit(model, *data.load("digits", count=2000), epochs=12)
    return model


@EACH
@pytest.mark.parametrize("channels", [(), (4, 4, 4)])
def test_it_is_the_literal_estimator(name, channels, device):
    model = small(name, (2, 7, 12), latent=3, channels=channels).to(device)
    x = torch.rand(4, 2, 7, 12, dtype=torch.float64, device=device)
    torch.manual_seed(1)
    noise = x.new_zeros(5, 4, 3, 3).normal_()
    torch.manual_seed(1)
    found = model.using("independent", 5).log_joint(x)
    torch.testing.assert_close(found, literal_log_joint(model, x, noise))
    torch.testing.assert_close(
        model.using("mean").log_joint(x), literal_log_joint(model, x, 0 * noise)
    )


@EACH
def test_the_estimate_converges_to_the_integral_and_the_bound_is_below(name):
    model, x = small(name), torch.rand(1, 2, dtype=torch.float64)
    z = torch.linspace(-12, 12, 4001, dtype=torch.float64)[:, None]
    for label, estimate in enumerate(model.using("shared", 100_000).log_joint(x)[0]):
        values = {"x": x.expand(len(z), 2), "y": torch.eye(3).double()[[label] * len(z)], "z": z}
        mean, log_scale = model.prior(values)
        density = stats.norm.pdf(z, mean, log_scale.exp())[:, 0]
        density *= (
            model.factors["y"](values).softmax(1)[:, label].numpy() if PARENTS[name]["y"] else 1 / 3
        )
        if model.has_density:
            density *= stats.norm.pdf(x, model.decode(values), 0.5**0.5).prod(1)
        truth = np.log(np.trapezoid(density, z[:, 0]))
        assert estimate == pytest.approx(truth, abs=0.02)
        mean, log_scale = model.encode(values)
        q = stats.norm.pdf(z, mean, log_scale.exp())[:, 0]
        bound = np.trapezoid(q * np.log((density + 1e-300) / (q + 1e-300)), z[:, 0])
        assert model.elbo(values).mean() == pytest.approx(bound, abs=0.02)
        assert bound < truth


@pytest.mark.parametrize("name", [*PARENTS, "dropout"])
def test_each_learns_two_blobs(name, device):
    torch.manual_seed(0)
    y = torch.arange(600) % 2
    x = (0.25 + 0.5 * y[:, None] + 0.1 * torch.randn(600, 30)).clamp(0, 1)
    if name == "dropout":
        training.fit(
            model := DropoutClassifier((30,), 2, hidden=64).to(device), x, y, training.Recipe(30)
        )
    else:
        model = LatentClassifier(name, (30,), 2, hidden=32, latent=2, variance=0.05).to(device)
        fit(model, x.numpy(), y.numpy())
    first, second = (model(x.to(device)) for _ in range(2))
    assert (first.argmax(1).cpu() == y).float().mean() > 0.98
    torch.testing.assert_close(first.exp().sum(1).cpu(), torch.ones(600))
    assert not first.equal(second)  # It is still random in evaluation mode.


def test_a_view_shares_the_weights_and_leaves_the_model_alone():
    model = small("GBZ")
    view, x = model.using("mean"), torch.rand(2, 2)
    assert view(x).equal(view(x.numpy()))
    assert (model.estimator, view.encoder) == ("shared", model.encoder)


@pytest.mark.parametrize("kind", KINDS)
def test_false_positives_on_fresh_data(trained, kind):
    x, y = (part[2000:] for part in data.load("digits"))
    detector = Detector(trained, kind).fit(x, y)
    assert 0.02 <= detector.rejects(data.load("digits", "test")[0]).float().mean() <= 0.08
    if kind in ("marginal", "logit"):
        assert detector.rejects(torch.rand(50, 1, 28, 28)).all()


def test_scores_and_thresholds_match_their_definitions():
    torch.manual_seed(0)
    logs = torch.randn(400, 3, dtype=torch.float64) + torch.tensor([0, 0, -2.5])
    p, label = logs.softmax(1).numpy(), logs.argmax(1).numpy()
    usual = np.array([p[label == c].mean(0) for c in range(3)])[label]
    tv = np.array([spatial.distance.cityblock(*pair) / 2 for pair in zip(usual, p, strict=True)])
    assert 0 < (label == 2).sum() < 19
    for kind, scores in ("kl", stats.entropy(usual, p, axis=1)), ("tv", tv):
        detector = Detector(nn.Identity(), kind).fit(logs)
        np.testing.assert_allclose(detector.score(logs, logs.argmax(1)), scores, atol=1e-8)
        groups = [np.sort(scores[label == 0]), np.sort(scores[label == 1]), np.sort(scores)]
        expected = [group[int(np.ceil(0.95 * (len(group) + 1))) - 1] for group in groups]
        np.testing.assert_allclose(detector.thresholds, expected, atol=1e-8)
    paper = Detector(nn.Identity(), "tv").fit(logs, torch.arange(400) % 3, rule="paper")
    np.testing.assert_allclose(paper.usual[1], p[1::3].mean(0), atol=1e-8)


def test_an_adaptive_attack_gets_past_a_detector(trained):
    x, y = data.load("digits", "test")
    detector = Detector(trained, "logit").fit(x[50:])
    plain, adaptive = (
        attacks.pgd(trained, x[:50], y[:50], 0.3, objective=objective)
        for objective in (attacks.margin, attacks.Evading(detector.excess))
    )
    label, rejected = detector.judge(adaptive)
    assert ((label != y[:50]) & ~rejected).float().mean() > 0.8
    assert trained.log_joint(adaptive).amax(1).mean() > trained.log_joint(plain).amax(1).mean()


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: LatentClassifier("GBX"), "GFZ, GFY"),
        (lambda: small("GBZ").using("best"), "estimator"),
        (lambda: small("GBZ")(torch.rand(2)), "batch of shape"),
        (lambda: fit(small("GBZ"), torch.rand(2, 2), [0, 3]), "from 0 to 2"),
        (lambda: fit(small("GBZ"), torch.full((2, 2), 255.0), [0, 1]), "bounded=False"),
        (lambda: Detector(small("DBX"), "logit"), "no density"),
        (lambda: Detector(small("GBZ"), fpr=5), "fpr"),
        (lambda: Detector(small("GBZ")).fit(torch.rand(18, 2)), "19 inputs"),
        (lambda: Detector(small("GBZ")).rejects(torch.rand(1, 2)), "call fit"),
    ],
)
def test_bad_arguments_are_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()


@pytest.mark.parametrize("rate", [0, 0.3, 0.9])
def test_dropout_keeps_the_right_share_and_the_mean(rate, device):
    torch.manual_seed(0)
    dropped = _drop(torch.ones(999, 333, device=device), rate)
    assert (dropped == 0).double().mean().item() == pytest.approx(rate, abs=0.004)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("after", [(1, 28, 28), (3, 32, 16), (2, 7, 8), (1, 6, 4), (8, 7, 14)])
def test_doubling_is_the_transposed_convolution(after, device):
    torch.manual_seed(0)
    layer = Doubling(5, after).double().to(device)
    nn.init.normal_(layer.bias)
    x = torch.randn(3, 5, -(-after[1] // 2), -(-after[2] // 2)).to(layer.bias).requires_grad_()
    found, expected = layer(x), nn.ConvTranspose2d.forward(layer, x)
    assert found.shape == (3, *after)
    torch.testing.assert_close(found, expected)
    wanted = x, layer.weight, layer.bias
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), wanted) for y in (found, expected))
    )


@EACH
@pytest.mark.parametrize("count", [5, 3000])  # The larger is cut into several parts.
def test_chosen_classes_get_the_scores_that_they_have_among_all(name, count):
    model = small(name, (400,)).using("mean")
    x, among = torch.rand(count, 400), torch.randint(3, (count, 2))
    torch.testing.assert_close(model.log_joint(x, among), model.log_joint(x).gather(1, among))


@pytest.mark.parametrize("among", [[0, 1], [[0, 1]], [[], []]])
def test_chosen_classes_need_a_row_for_each_input(among):
    with pytest.raises(ValueError, match="among"):
        small("GBZ").log_joint(torch.rand(2, 2), torch.tensor(among).long())


def test_bfloat16_changes_the_scores_by_rounding_only():
    exact, fast = (
        small("DFZ", (1, 28, 28), channels=(16, 16), bfloat16=half).float().using("mean")
        for half in (False, True)
    )
    x = torch.rand(300, 1, 28, 28)
    torch.testing.assert_close(fast.log_joint(x), exact.log_joint(x), rtol=2e-3, atol=0)


def test_a_convolutional_decoder_starts_at_the_brightness_of_the_data_and_only_once():
    model, (x, y) = small("GBZ", (1, 28, 28), channels=(4, 4)), data.load("digits", count=20)
    drawn = {"z": torch.randn(9, 1).double()}
    fit(model.requires_grad_(), x, y % 3, epochs=1)
    assert model.decode(drawn).mean().item() == pytest.approx(x.mean().item(), abs=0.03)
    before = model.decode(drawn)
    assert torch.equal(start_at(model, 0.9).decode(drawn), before)


@pytest.mark.parametrize("kind", KINDS)
def test_calibrating_on_scores_is_fitting_on_their_inputs(kind):
    model, x = small("GFY").using("mean"), torch.rand(200, 2)
    fitted = Detector(model, kind).fit(x)
    calibrated = Detector(model, kind).calibrate(model.log_joint(x))
    torch.testing.assert_close(calibrated.thresholds, fitted.thresholds)
