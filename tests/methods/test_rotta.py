"""RoTTA against two separate models with their own BatchNorm, and a list for each class."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from zoo import CLASSES, convnet, eager, images, play

import tipi
from tipi.methods import rotta


class RobustBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean = 0.95 * mean + 0.05 * x.mean((0, 2, 3))
            variance = 0.95 * variance + 0.05 * x.var((0, 2, 3), correction=0)
            self.running_mean, self.running_var = mean.detach(), variance.detach()
        x = (x.movedim(1, -1) - mean) / (variance + self.eps).sqrt()
        return (x * self.weight + self.bias).movedim(-1, 1)


def spread_over_classes(norm, x):
    model = convnet(norm).double()
    model[8].weight.data *= 10
    model[8].bias.data -= model(x).mean(0).detach()
    return model


@pytest.mark.parametrize(("batch", "capacity"), [(1, 7), (5, 10), (30, 7)])
def test_it_follows_its_formulas(batch, capacity, monkeypatch):
    monkeypatch.setattr(rotta, "augment", lambda x, *_, strong: x.flip(3))
    inputs = images(90).double()
    settings = {"rate": 0.01, "capacity": capacity, "period": 12, "teacher_momentum": 0.3}
    adapter = tipi.adapt(spread_over_classes(nn.BatchNorm2d, inputs), "rotta", **settings)
    teacher = spread_over_classes(RobustBatchNorm, inputs)
    student = copy.deepcopy(teacher).train()
    optimizer = torch.optim.Adam([*student[1].parameters(), *student[4].parameters()], 0.01)
    memory, seen, outcomes = [[] for _ in range(CLASSES)], 0, set()

    def score(item):
        return 1 / (1 + math.exp(-item["age"] / capacity)) + item["entropy"] / math.log(CLASSES)

    def remember(new, own):
        sizes = [len(each) for each in memory]
        if len(own) < capacity / CLASSES and sum(sizes) < capacity:
            own.append(new)
            return
        full = len(own) >= capacity / CLASSES
        lists = [own] if full else [each for each in memory if len(each) == max(sizes)]
        worst = max(lists, key=lambda each: max(map(score, each)))
        worst.sort(key=score)
        outcomes.add((full, replaces := score(worst[-1]) > score(new)))
        if replaces:
            worst.pop()
            own.append(new)

    def rehearse(items):
        x = torch.stack([item["image"] for item in items])
        ages = torch.tensor([item["age"] for item in items]).double() / capacity
        target = teacher.train()(x).softmax(1).detach()
        losses = nn.functional.cross_entropy(student(x.flip(3)), target, reduction="none")
        optimizer.zero_grad()
        (losses / (1 + ages.exp())).mean().backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.data = 0.7 * slow.data + 0.3 * fast.data

    for x in inputs.split(batch):
        logits = teacher.eval()(x).detach()
        for image, row in zip(x, logits, strict=True):
            new = {"image": image, "entropy": Categorical(logits=row).entropy().item(), "age": 0}
            remember(new, memory[row.argmax()])
            for item in (items := [item for each in memory for item in each]):
                item["age"] += 1
            if (seen := seen + 1) % 12 == 0:
                rehearse(items)
        torch.testing.assert_close(adapter(x), logits)
    torch.testing.assert_close(adapter.export()(inputs), teacher.eval()(inputs))
    assert adapter.status().updates == 7
    assert adapter.status().drift > 0
    assert outcomes >= {(True, True), (True, False)} | ({(False, True)} if capacity == 7 else set())


def test_only_an_exact_save_holds_the_memory(tmp_path):
    adapter, file, x = eager(convnet(), "rotta"), tmp_path / "state", images(1)
    adapter(x)
    adapter.save(file, exact=True)
    assert x.numpy().tobytes() in file.read_bytes()
    adapter.save(file)
    assert x.numpy().tobytes() not in file.read_bytes()
    adapter.load(file)
    play(adapter, [images(5, seed=1)])
    assert adapter.status().updates == 1  # the sixth sample ends the period, as it would have
