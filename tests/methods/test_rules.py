"""Each method against a slow, obvious version of its formulas, on torch's own optimisers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, kl_divergence
from zoo import CLASSES, changed, convnet, images, play, stream, weights

import tipi
from tipi.methods import deyo, roid, transformations

LN_C = math.log(CLASSES)
BATCHES = [x.double() for x in stream(4, 12)]


@pytest.fixture
def model():
    model = convnet().double()
    model[8].weight.data *= 4  # so that some predictions are confident and some are not
    return model


class Obvious:
    """A copy of the model in training mode, whose affine parameters learn."""

    def __init__(self, model, optimizer=torch.optim.SGD, **settings):
        self.model = copy.deepcopy(model).train()
        self.affine = [*self.model[1].parameters(), *self.model[4].parameters()]
        self.source = [p.detach().clone() for p in self.affine]
        self.optimizer = optimizer(self.affine, **settings)

    def aside(self, x):
        """A pass that leaves the running statistics alone."""
        buffers = {name: b.clone() for name, b in self.model.named_buffers()}
        return torch.func.functional_call(self.model, buffers, x)

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def answer(self, x):
        logits = self.model.eval()(x)
        self.model.train()
        return logits


def entropy(logits):
    return Categorical(logits=logits).entropy()


def reverse_kl(logits, clean):
    return kl_divergence(Categorical(logits=logits), Categorical(logits=clean.detach()))


def assert_follows(adapter, rule):
    for x in BATCHES:
        torch.testing.assert_close(adapter(x), rule(x).detach())
    assert adapter.status().updates > 1


def test_tent_twice(model):
    plain = Obvious(model, torch.optim.Adam, lr=0.001)

    def rule(x):
        for _ in range(2):
            logits = plain.model(x)
            plain.descend(entropy(logits).mean())
        return logits

    assert_follows(tipi.adapt(model, "tent", preset="cifar10", steps=2), rule)


@pytest.mark.parametrize("steps", [1, 2])
def test_tipi_by_default(model, steps, monkeypatch):
    start = images(12, seed=9).double().sigmoid()
    monkeypatch.setattr(transformations, "uniform", lambda x, generator: start)
    plain, radius = Obvious(model, lr=0.00025 / 64 * 12, momentum=0.9), 2 / 255

    def rule(x):
        for _ in range(steps):
            clean = plain.model(x)
            noise = ((2 * start - 1) * radius).requires_grad_()
            (slope,) = torch.autograd.grad(reverse_kl(plain.aside(x + noise), clean).mean(), noise)
            noise = (noise.detach() + radius * slope.sign()).clamp(-radius, radius)
            plain.descend((reverse_kl(plain.aside(x + noise), clean) + entropy(clean)).mean())
        return plain.answer(x)

    assert_follows(tipi.adapt(model, "tipi", steps=steps), rule)


@pytest.mark.parametrize(
    ("preset", "rate", "weight"),
    [("cifar10", 0.001 / 200, 0), ("cifar100", 0.001 / 200, 5), ("digits", 0.001 / 128, 1)],
)
def test_tipi_presets_for_small_images(model, preset, rate, weight):
    plain, std = Obvious(model, torch.optim.Adam, lr=rate * 12), 0.25

    def rule(x):
        x = x.clone().requires_grad_()
        clean = plain.model(x)
        (slope,) = torch.autograd.grad(entropy(clean).sum(), x, retain_graph=True)
        perturbed = plain.aside(x.detach() + 2 / 255 / std * slope.sign())
        plain.descend((reverse_kl(perturbed, clean) + weight * entropy(clean)).mean())
        return plain.answer(x)

    assert_follows(tipi.adapt(model, "tipi", preset=preset, normalization=(0.5, std)), rule)


@pytest.mark.parametrize(("samples", "own"), [(64, False), (65, True)])
def test_cifar_presets_answer_large_batches_with_their_own_statistics(model, samples, own):
    x = images(samples).double()
    answer = tipi.adapt(model, "tipi", preset="cifar10", rate_per_sample=0)(x)
    assert torch.allclose(answer, tipi.adapt(model, "bn")(x)) == own


@pytest.mark.parametrize("method", ["eata", "tipi-eata"])
def test_eata_with_its_fisher_term(model, method):
    plain, recent = Obvious(model, lr=0.12, momentum=0.9), []
    clean = [images(6, seed=seed).double() for seed in (20, 21)]
    squares = []
    for x in clean:
        logits = plain.aside(x)
        loss = nn.functional.cross_entropy(logits, logits.argmax(1))
        squares.append([g**2 for g in torch.autograd.grad(loss, plain.affine)])
    fisher = [(a + b) / 2 for a, b in zip(*squares, strict=True)]

    def rule(x):
        logits = plain.model(x)
        p, losses = logits.softmax(1).detach(), entropy(logits)
        kept = losses < 0.4 * LN_C
        if recent:
            kept &= torch.cosine_similarity(p, recent[-1][None]) < 0.99
        if kept.any():
            recent.append(0.9 * recent[-1] + 0.1 * p[kept].mean(0) if recent else p[kept].mean(0))
            share = (0.4 * LN_C - losses).exp().detach()
            if method == "tipi-eata":
                losses = losses + reverse_kl(plain.aside(x.flip(3)), logits)
            terms = zip(fisher, plain.affine, plain.source, strict=True)
            anchor = sum((f * (now - then) ** 2).sum() for f, now, then in terms)
            plain.descend((share * losses)[kept].mean() + 5 * anchor)
        return logits if method == "eata" else plain.answer(x)

    options = {"cosine_margin": 0.99, "fisher_weight": 5}
    if method == "eata":
        options |= {"rate": 0.12}
    else:
        options |= {"rate_per_sample": 0.01, "transformations": lambda x: x.flip(3)}
    loader = [(clean[0], torch.zeros(6)), {"labels": torch.zeros(6), "pixel_values": clean[1]}]
    adapter = tipi.adapt(model, method, source_data=loader, **options)
    assert_follows(adapter, rule)
    assert set(adapter.status().skipped) == {"uncertain", "redundant"}


def test_sar(model):
    plain = Obvious(model, lr=0.00025 * 12 / 32, momentum=0.9)

    def rule(x):
        logits = plain.model(x)
        kept = entropy(logits) < 0.6 * LN_C
        slopes = torch.autograd.grad(entropy(logits)[kept].mean(), plain.affine)
        norm = torch.cat(slopes).norm()
        for p, slope in zip(plain.affine, slopes, strict=True):
            p.data += 0.05 * slope / norm
        second = entropy(plain.model(x))[kept]
        plain.optimizer.zero_grad()
        second[second < 0.6 * LN_C].mean().backward()
        for p, slope in zip(plain.affine, slopes, strict=True):
            p.data -= 0.05 * slope / norm
        plain.optimizer.step()
        return logits

    assert_follows(tipi.adapt(model, "sar", entropy_margin=0.6), rule)


def test_sar_returns_to_the_source_when_it_collapses(model):
    def weights_moved(collapse_entropy):
        adapter = tipi.adapt(model, "sar", entropy_margin=1, collapse_entropy=collapse_entropy)
        before = weights(adapter)
        play(adapter, BATCHES)
        return "1.weight" in changed(adapter, before)

    assert weights_moved(0.2)
    assert not weights_moved(math.log(1000))  # the scaled threshold is then ln C


@pytest.mark.parametrize(("preset", "margin"), [(None, 0.3), ("imagenet", 0.2)])
def test_deyo(model, preset, margin, monkeypatch):
    monkeypatch.setattr(deyo, "shuffle_tiles", lambda x, generator: x.flip(1))
    plain = Obvious(model, lr=0.1, momentum=0.9)

    def rule(x):
        logits = plain.model(x)
        sure = entropy(logits) < 0.7 * LN_C
        losses, (top, label) = entropy(logits)[sure], logits[sure].softmax(1).max(1)
        drop = top - plain.model(x[sure].flip(1)).softmax(1)[range(len(label)), label]
        share = ((0.4 * LN_C - losses).exp() + drop.exp()).detach()
        if (drop > margin).any():
            plain.descend((share * losses)[drop > margin].mean())
        return logits

    assert_follows(tipi.adapt(model, "deyo", preset=preset, rate=0.1, entropy_margin=0.7), rule)


def test_roid(model, monkeypatch):
    monkeypatch.setattr(roid, "augment", lambda x, normalization, generator: x.flip(3))
    plain = Obvious(model, lr=0.01, momentum=0.9, nesterov=True)
    recent = torch.full((CLASSES,), 1 / CLASSES, dtype=torch.float64)

    def stretch(v):
        return (v - v.min()) / (v.max() - v.min())

    def rule(x):
        logits = plain.model(x)
        p = logits.softmax(1)
        diversity = stretch(1 - torch.cosine_similarity(p, recent[None])).detach()
        share = (3 * diversity * stretch(-entropy(logits))).exp().detach()
        kept, prior = diversity >= diversity.mean(), p.mean(0).detach()
        recent.copy_(0.9 * recent + 0.1 * prior)

        q, other = p[kept].clamp(max=0.99), plain.model(x[kept].flip(3)).softmax(1)
        losses = -(q * (q / (1 - q) + 1e-5).log()).sum(1)
        losses = losses - (p[kept] * other.log() + other * p[kept].log()).sum(1) / 2
        plain.descend((share[kept] * losses).sum() / 12)
        for now, then in zip(plain.affine, plain.source, strict=True):
            now.data = 0.99 * now.data + 0.01 * then
        smoothing = (1 / CLASSES) / prior.max()
        return logits * (prior + smoothing) / (1 + smoothing * CLASSES)

    assert_follows(tipi.adapt(model, "roid", rate=0.01), rule)


def test_roid_learns_from_a_window_of_lone_samples_as_from_a_batch(model, monkeypatch):
    monkeypatch.setattr(roid, "augment", lambda x, normalization, generator: x.flip(3))
    lone, batched = (tipi.adapt(model, "roid", rate=0.1, window=12) for _ in range(2))
    play(lone, torch.cat(BATCHES).split(1))
    play(batched, BATCHES)
    assert lone.status().updates == len(BATCHES)
    torch.testing.assert_close(lone.predict(BATCHES[0]), batched.predict(BATCHES[0]))


def test_t3a(model):
    head, trunk = model[8], model[:8]
    store = list(head.weight)

    def rule(x):
        store.extend(trunk(x))
        prototypes = torch.zeros_like(head.weight)
        for label in range(CLASSES):
            own = [z for z in store if head(z).argmax() == label]
            for z in sorted(own, key=lambda z: entropy(head(z)))[:3]:
                prototypes[label] += z / z.norm()
        return trunk(x) @ nn.functional.normalize(prototypes).T

    assert_follows(tipi.adapt(model, "t3a", supports=3), rule)
