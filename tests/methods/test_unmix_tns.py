"""UnMix-TNS against a plain version of its formulas."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from zoo import convnet, images

import tipi


@pytest.fixture
def model():
    model = convnet().double()
    for layer in (model[1], model[4]):
        for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
            tensor.data.uniform_(0.5, 2)
    return model


def components(adapter, folder):
    adapter.save(folder / "state")
    state = load_file(folder / "state")
    return state["method/means"].clone(), state["method/variances"].clone()


class Plain(nn.Module):
    def __init__(self, layer, means, variances, reference_batch):
        super().__init__()
        self.layer, self.means, self.variances = layer, means, variances
        self.reference_batch = reference_batch

    def forward(self, x):
        outputs, mean_moves, variance_moves = [], 0, 0
        for sample in x.movedim(1, -1):
            own_variance, own_mean = torch.var_mean(sample, (0, 1), correction=0)
            p = (torch.cosine_similarity(self.means, own_mean[None]) / 0.07).softmax(0)[:, None]
            means = (1 - p) * self.means + p * own_mean
            variances = (1 - p) * self.variances + p * own_variance
            variance = variances.mean(0) + means.square().mean(0) - means.mean(0).square()
            standard = (sample - means.mean(0)) / (variance + self.layer.eps).sqrt()
            outputs.append(standard * self.layer.weight + self.layer.bias)
            mean_moves += p * (own_mean - self.means) / len(x)
            variance_moves += p * (own_variance - self.variances) / len(x)
        momentum = 1 - 0.9 ** (len(x) / self.reference_batch)
        self.means = self.means + momentum * mean_moves
        self.variances = self.variances + momentum * variance_moves
        return torch.stack(outputs).movedim(-1, 1)


@pytest.mark.parametrize(("preset", "reference_batch"), [(None, 16), ("cifar10", 64)])
def test_it_follows_the_formulas(model, preset, reference_batch, tmp_path):
    adapter = tipi.adapt(model, "unmix-tns", preset=preset)
    adapter(images())
    means, variances = components(adapter, tmp_path)
    for index, *own in zip((1, 4), means.split(8, 1), variances.split(8, 1), strict=True):
        model[index] = Plain(model[index], *own, reference_batch)
    for seed, samples in enumerate([12, 1, 5, 12], 1):
        x = images(samples, seed=seed).double()
        expected = model(x)
        torch.testing.assert_close(adapter.predict(x), expected)
        torch.testing.assert_close(adapter(x), expected)


def test_the_first_mixture_has_the_sources_moments(tmp_path):
    layer = nn.BatchNorm1d(4000)
    layer.running_mean.fill_(3), layer.running_var.fill_(4)
    adapter = tipi.adapt(layer, "unmix-tns", components=4)
    adapter(torch.arange(8000.0).view(2, 4000))  # vectors do not move the components
    means, variances = components(adapter, tmp_path)
    assert variances.unique().tolist() == [2]
    assert means.mean() == pytest.approx(3, abs=0.1)
    assert means.var(0, correction=0).mean() == pytest.approx(2, abs=0.2)


def test_one_component_normalises_each_sample_by_itself():
    x = images()
    answers = tipi.adapt(nn.BatchNorm2d(3), "unmix-tns", components=1)(x)
    torch.testing.assert_close(answers, nn.functional.instance_norm(x))


def test_vectors_keep_the_source_statistics():
    layer, x = nn.BatchNorm1d(8).eval(), images()[:, 0, 0]
    layer.running_mean.fill_(3), layer.running_var.fill_(4)
    torch.testing.assert_close(tipi.adapt(layer, "unmix-tns")(x), layer(x))


def test_an_export_is_refused_with_the_cause(model):
    with pytest.raises(tipi.TipiError, match=r"statistics of its own.*written as weights"):
        tipi.adapt(model, "unmix-tns").export(per_sample=True)
