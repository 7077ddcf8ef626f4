"""Saving and loading, under every method."""

import errno
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from zoo import (
    ALL,
    LEARNERS,
    assert_same_future,
    changed,
    convnet,
    eager,
    images,
    play,
    stream,
    weights,
)

import tipi
from tipi.core import storage
from tipi.methods import Source

every_method = pytest.mark.parametrize("method", ALL)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.safetensors"


def history():
    """It ends in lone samples, which some methods hold back."""
    return [*stream(5), images(1, seed=7), images(1, seed=8)]


def used(method, model=None, **options):
    adapter = eager(convnet() if model is None else model, method, **options)
    play(adapter, history())
    return adapter


def loaded(file, method, model=None, **options):
    adapter = eager(convnet() if model is None else model, method, **options)
    adapter.load(file)
    return adapter


def rewrite(file, **changes):
    with safe_open(file, "pt") as opened:
        header = json.loads(opened.metadata()["tipi-state"]) | changes
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"tipi-state": json.dumps(header)})


@every_method
@pytest.mark.parametrize("options", [{}, {"seed": 3, "reset_every": 9}])
def test_an_exact_state_resumes_bit_for_bit(method, options, file):
    adapter = used(method, **options)
    adapter.save(str(file), exact=True)
    twin = eager(convnet(), method, **options)
    play(twin, [images(seed=50), images(1, seed=51)])  # which loading must wipe out
    with torch.inference_mode():
        twin.load(file)
    assert twin.status() == adapter.status()
    lone = [images(1, seed=seed) for seed in range(20, 26)]
    assert torch.equal(play(twin, lone), play(adapter, lone))
    assert_same_future(twin, adapter)


@every_method
def test_a_default_state_predicts_alike_and_goes_on(method, file):
    adapter = used(method)
    adapter.save(file)
    twin = loaded(file, method)
    assert twin.status() == adapter.status()
    assert torch.equal(twin.predict(images(seed=9)), adapter.predict(images(seed=9)))
    assert play(twin, history()).isfinite().all()
    assert not any("non-finite" in reason for reason in twin.status().skipped)
    twin.reset()
    assert_same_future(twin, eager(convnet(), method))


@every_method
def test_a_state_dict_holds_what_a_saved_file_does(method, file):
    adapter = used(method)
    adapter.save(file)
    torch.save(nn.Sequential(adapter).state_dict(), file.with_suffix(".pt"))
    untrained = convnet()
    nn.init.normal_(untrained[0].weight), nn.init.normal_(untrained[1].weight)
    twin = eager(untrained, method)
    sibling, before = twin.fork(), weights(twin)
    nn.Sequential(twin).load_state_dict(torch.load(file.with_suffix(".pt")))
    assert twin.status() == adapter.status()
    assert torch.equal(twin.predict(images()), adapter.predict(images()))
    assert_same_future(twin, loaded(file, method))
    assert not changed(sibling, before)
    twin.reset()
    assert_same_future(twin, eager(convnet(), method))


def test_another_methods_state_dict_is_refused():
    with pytest.raises(tipi.TipiError, match="not of sar"):
        eager(convnet(), "sar").load_state_dict(used("tent").state_dict())


@every_method
def test_no_input_is_written_by_default(method, file):
    used(method).save(file)
    written = file.read_bytes()
    assert not any(row[0, 0].numpy().tobytes() in written for x in history() for row in x)
    assert not any(
        re.match("method/(held|buffer($|/rows|/previous)|features)", name)
        for name in load_file(file)
    )


def test_only_an_exact_state_holds_roids_window(file):
    used("roid").save(file, exact=True)
    assert history()[-1].numpy().tobytes() in file.read_bytes()


def test_t3a_keeps_its_prototypes_but_not_each_samples_features(file):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 3)), torch.randn(60, 16)
    adapter = tipi.adapt(model, "t3a")
    adapter(x)
    features = [row.numpy().tobytes() for row in nn.functional.normalize(x)]
    adapter.save(file, exact=True)
    assert any(row in file.read_bytes() for row in features)
    adapter.save(file)
    assert not any(row in file.read_bytes() for row in features)

    twin = tipi.adapt(model, "t3a", supports=100)
    twin.load(file)
    roomy = tipi.adapt(model, "t3a", supports=100)
    adapter.save(file, exact=True)
    roomy.load(file)
    torch.testing.assert_close(twin(x + 1), roomy(x + 1))


@every_method
def test_the_file_holds_only_what_changed(method, file):
    adapter = eager(convnet(), method)
    fresh = weights(adapter)
    adapter.save(file, exact=True)
    assert not load_file(file)
    play(adapter, history())
    adapter.save(file)
    saved = {name[6:] for name in load_file(file) if name.startswith("model/")}
    assert saved == changed(adapter, fresh)


def other_weights(name):
    def spoil(file, method):
        model = convnet()
        model.state_dict()[name].view(-1)[0] += 0.001
        used(method, model).save(file)

    return spoil


def flip_a_bit(file, method):
    written = bytearray(file.read_bytes())
    written[-2] ^= 1
    file.write_bytes(written)


SPOILED = {
    "frozen weights": (other_weights("0.weight"), "another model"),
    "norm weights": (other_weights("1.weight"), "another model"),
    "statistics": (other_weights("4.running_var"), "another model"),
    "method": (lambda f, m: used("tent" if m == "sar" else "sar").save(f), "method (tent|sar), n"),
    "truncated": (lambda f, m: f.write_bytes(f.read_bytes()[:-5]), "truncated"),
    "empty": (lambda f, m: f.write_bytes(b""), "truncated"),
    "one bit": (flip_a_bit, "damaged"),
    "a web page": (lambda f, m: f.write_text("<html>Not found</html>"), "not a saved state"),
    "a checkpoint": (lambda f, m: save_file(convnet().state_dict(), f), "not a saved state"),
    "newer": (lambda f, m: rewrite(f, version=3), "version 3.*upgrade"),
}


@every_method
def test_a_wrong_file_is_refused_and_changes_nothing(method, file):
    adapter = used(method)
    twin = adapter.fork()
    for spoil, cause in SPOILED.values():
        adapter.save(file)
        spoil(file, method)
        with pytest.raises(tipi.TipiError, match=cause):
            adapter.load(file)
    with pytest.raises(FileNotFoundError, match="absent"):
        adapter.load(file.with_name("absent"))
    assert adapter.status() == twin.status()
    assert_same_future(adapter, twin)


@every_method
def test_weights_survive_a_new_revision_and_memory_restarts(method, file):
    adapter = used(method)
    adapter.save(file, exact=True)
    rewrite(file, revision=0)
    twin = loaded(file, method)
    assert not changed(twin, weights(adapter))
    assert twin.status().samples == 42
    twin.save(file, exact=True)
    assert all(name.startswith(("model/", "counts/")) for name in load_file(file))
    assert play(twin, history()).isfinite().all()


@pytest.mark.parametrize("method", ["tent", "sar", "roid"])
def test_weights_that_are_frozen_here_load_into_this_fork_alone(method, file):
    adapter = used(method, parameters="features")
    adapter.save(file)
    parent = eager(convnet(), method)
    fresh, fork = weights(parent), parent.fork()
    fork.load(file)
    assert not changed(fork, weights(adapter))
    assert not changed(parent, fresh)

    child = fork.fork()
    fork.save(file)
    assert not changed(loaded(file, method), weights(adapter))
    assert play(fork).isfinite().all()
    fork.reset()
    assert not changed(fork, fresh)
    assert not changed(child, weights(adapter))


def test_the_settings_are_those_of_the_adapter_that_loads(file):
    used("eata").save(file)
    plain, anchored = loaded(file, "eata"), loaded(file, "eata", source_data=stream())
    assert not torch.equal(play(plain), play(anchored))
    still = loaded(file, "eata", rate=0, optimizer="adam")
    before = weights(still)
    play(still)
    assert "1.weight" not in changed(still, before)


@every_method
def test_a_state_follows_the_adapter_to_another_type_or_layout(method, file):
    adapter = used(method)
    adapter.save(file, exact=True)
    twin = eager(convnet(), method).double().to(memory_format=torch.contiguous_format)
    twin.load(file)
    assert_same_future(twin, adapter.double())
    loaded(file, method, convnet().to(memory_format=torch.channels_last))


def test_buffers_that_the_model_resizes(file):
    model = convnet()
    model[2] = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    adapter = used("tent", model)
    adapter.save(file)
    assert_same_future(loaded(file, "tent", model), adapter)


def test_memory_of_any_layout_and_type(file):
    @dataclass(frozen=True, kw_only=True)
    class Hoarder(Source):
        def adapt(self, step):
            x = step.x
            step.memory.update(a=x, b=x, c=x.mT, d=x[:0], e=x.sum() > 0, f=x.bfloat16())
            return super().adapt(step)

    adapter, twin = (tipi.adapt(convnet(), Hoarder()) for _ in range(2))
    adapter(images())
    adapter.save(file)
    twin.load(file)
    torch.testing.assert_close(twin._state.method, adapter._state.method)


@pytest.mark.parametrize("failing", ["write", "fsync"])
def test_a_full_disk_leaves_the_earlier_file(failing, file, monkeypatch):
    adapter = used("tent")
    adapter.save(file)
    earlier = file.read_bytes()
    play(adapter)

    def full(target, data=None):
        if data:
            with target.open("wb") as draft:
                draft.write(data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(*((os, "fsync") if failing == "fsync" else (Path, "write_bytes")), full)
    with pytest.raises(OSError, match="No space"):
        adapter.save(file)
    assert file.read_bytes() == earlier
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("method", LEARNERS[:2])
def test_the_frozen_weights_are_hashed_once_for_all_forks(method, file, monkeypatch):
    hashed, digest = [], storage._digest
    monkeypatch.setattr(storage, "_digest", lambda t: hashed.extend(t) or digest(t))
    adapter = used(method)
    forks = [adapter.fork(), adapter.fork()]
    assert not hashed
    for each in (*forks, adapter, forks[0].fork()):
        each.save(file)
        each.load(file)
    assert hashed.count("0.weight") == 1


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/deploy.md").read_text("utf-8")
    names = {"model": convnet(), "stream": stream(8)}
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python\n")[1].split("```")[0], names)
    assert names["adapter"].status().samples == 64
    torch.testing.assert_close(names["plain"](images()), names["adapter"].predict(images()))
