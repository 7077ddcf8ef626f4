"""CoTTA against three separate models and torch's own optimisers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from zoo import convnet, images, stream

import tipi
from tipi.methods import cotta
from tipi.methods.augmentations import augment

NESTEROV = partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True)
ADAM = partial(torch.optim.Adam, lr=0.001)


def student(adapter):
    return adapter.state_dict()["state.now/method/student"]


@pytest.mark.parametrize(
    ("preset", "build", "symmetric"), [(None, NESTEROV, True), ("cifar10", ADAM, False)]
)
def test_it_follows_its_formulas(preset, build, symmetric, monkeypatch):
    shifts = iter([1, 2, 3] * 6)
    monkeypatch.setattr(cotta, "augment", lambda x, *_, strong: x.roll(next(shifts), 3))
    model, batches = convnet().double(), [x.double() for x in stream(6, 12)]
    source, teacher, pupil = (copy.deepcopy(model).train() for _ in range(3))
    optimizer = build(pupil.parameters())
    confidences = torch.stack([source(x).softmax(1).amax(1).mean() for x in batches]).detach()
    gate = confidences.quantile(0.5).item()  # half of the batches are averaged over views
    settings = {"confidence_gate": gate, "views": 3, "teacher_momentum": 0.3}
    adapter = tipi.adapt(model, "cotta", preset=preset, restore_probability=0, **settings)

    for x, confidence in zip(batches, confidences, strict=True):
        views = [x.roll(shift, 3) for shift in (1, 2, 3)] if confidence < gate else [x]
        target = torch.stack([teacher(view) for view in views]).mean(0).detach()
        logits = pupil(x)
        loss = nn.functional.cross_entropy(logits, target.softmax(1))
        if symmetric:
            loss = (loss + nn.functional.cross_entropy(target, logits.softmax(1))) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), pupil.parameters(), strict=True):
            slow.data = 0.7 * slow.data + 0.3 * fast.data
        torch.testing.assert_close(adapter(x), target)
    torch.testing.assert_close(adapter.predict(x), teacher(x))


def test_a_share_of_the_student_returns_to_the_source_after_the_teacher_has_moved():
    settings = {"confidence_gate": 1.1, "views": 1, "optimizer": "adam", "teacher_momentum": 0.5}
    kept, restored = (
        tipi.adapt(convnet(), "cotta", restore_probability=p, **settings) for p in (0, 0.25)
    )
    source = student(kept)
    kept(images()), restored(images())
    returned = student(restored) != student(kept)
    assert torch.equal(student(restored)[returned], source[returned])
    assert returned.sum() / (student(kept) != source).sum() == pytest.approx(0.25, abs=0.07)
    assert torch.equal(restored.predict(images()), kept.predict(images()))


def test_only_the_strong_augmentation_adds_noise():
    grey, generator = torch.full((4, 1, 32, 32), 0.5), torch.Generator().manual_seed(0)
    plain, strong = (augment(grey, None, generator, strong=flag) for flag in (False, True))
    assert plain.std() < 1e-5
    assert strong.std() == pytest.approx(0.005, rel=0.1)
