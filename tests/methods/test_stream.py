"""The default method, on handwritten digits and a small model trained on them."""

from itertools import product

import pytest
import torch
from digits import CLEAN, DARK, HAZY, LABELS, accuracy, recovered, trained
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import Wrapped, changed, convnet, eager, images, play, weights

import tipi
from tipi.demo import digits as demo
from tipi.methods.stream import learning
from tipi.methods.stream.blending import Blending

SHIFTS = {
    "hazy": HAZY,
    "dark": DARK,
    "bright": CLEAN + 0.3,
    "noisy": CLEAN + 0.25 * torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0)),
}
ACCIDENTS = {
    "out-of-range input": 255 * DARK[:64],
    "blank input": torch.zeros(200, 1, 8, 8),
    "repeated input": DARK[299].expand(200, 1, 8, 8),
}


SEEDS = range(6)


@pytest.fixture(scope="module")
def model():
    return trained(0)


@settings(max_examples=8)
@given(cuts=st.lists(st.integers(0, 400), max_size=12).map(sorted))
def test_answers_do_not_depend_on_how_the_stream_is_cut(model, cuts):
    x = torch.cat(
        [CLEAN[:40], DARK[:150], 255 * DARK[:5], DARK[150].expand(5, 1, 8, 8), DARK[200:300]]
    )
    x = torch.cat([x, HAZY[:100]])  # which falls back
    whole, cut = (tipi.adapt(model).double() for _ in range(2))
    torch.testing.assert_close(play(cut, x.tensor_split(cuts)), whole(x))
    assert cut.status().updates == whole.status().updates > 4
    assert cut.status().skipped == whole.status().skipped


def test_one_at_a_time_is_as_good_as_all_at_once(model):
    lone, whole = (tipi.adapt(model).double() for _ in range(2))
    torch.testing.assert_close(play(lone, DARK[:150].split(1)), whole(DARK[:150]))


def test_an_answer_rests_on_earlier_samples_only(model):
    other = torch.cat([DARK[:100], CLEAN[100:200]])
    torch.testing.assert_close(tipi.adapt(model)(DARK[:200])[:100], tipi.adapt(model)(other)[:100])


def test_a_clean_stream_gets_the_models_own_answers(model):
    adapter = tipi.adapt(model)
    torch.testing.assert_close(adapter(CLEAN), model(CLEAN))
    assert (adapter.status().mode, adapter.status().updates) == ("holding", 0)


@pytest.mark.parametrize("x", [CLEAN, 0.9 * CLEAN + 0.03, HAZY], ids=["clean", "mild", "hazy"])
@pytest.mark.parametrize(
    "rows",
    [LABELS.argsort(stable=True), torch.isin(LABELS, torch.tensor([3, 8])).nonzero()[:, 0]],
    ids=["sorted", "two classes"],
)
def test_no_harm(model, x, rows):
    x, labels = x[rows], LABELS[rows]
    assert accuracy(tipi.adapt(model)(x), labels) >= accuracy(model(x), labels) - 1


def known_loss(reason):
    return pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)


def one_class(model, x, label):
    """The accuracy on a stream of one class, unadapted and adapted, and the last status."""
    x, adapter = x[label == LABELS].repeat(3, 1, 1, 1), tipi.adapt(model)
    return accuracy(model(x), label), accuracy(adapter(x), label), adapter.status()


@known_loss("the default corrects a shift that favoured the stream's one class")
def test_no_harm_to_any_one_class():
    for x, seed, label in product(SHIFTS.values(), SEEDS, range(10)):
        unadapted, adapted, _ = one_class(trained(seed), x, label)
        assert adapted >= unadapted - 1


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_one_class_is_corrected_unless_the_shift_favours_it(seed):
    streams = [one_class(trained(seed), DARK, label) for label in range(10)]
    assert {status.mode for _, _, status in streams} == {"fallen back"}
    gains = [after - before for before, after, _ in sorted(streams, key=lambda s: s[0])]
    assert sum(gains[:3]) / 3 > 10  # the classes that the shift hurts most
    assert abs(gains[-1]) < 5  # and the one that it hurts least


@pytest.mark.parametrize(
    ("present", "mode", "gain"), [(2, "fallen back", 0), (1000, "learning", 10)]
)
def test_two_of_many_classes_do_not_pass_for_a_variety(present, mode, gain):
    torch.manual_seed(0)
    centres = torch.randn(1000, 64)
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 1000, bias=False)).eval()
    model[0].running_var.fill_(1 + 2.5**2)
    model[1].weight.data = 3 * nn.functional.normalize(centres)
    labels = torch.randint(present, (400,))
    x, adapter = (
        centres[labels] + 2.5 * torch.randn(400, 64) + 1.5 * torch.randn(64),
        tipi.adapt(model),
    )
    adapter(x[:200])  # the first few windows cannot tell
    assert accuracy(adapter(x[200:]), labels[200:]) >= accuracy(model(x[200:]), labels[200:]) + gain
    assert adapter.status().mode == mode


@pytest.mark.parametrize("task", ["dense", "multilabel", "regression"])
def test_other_tasks_fall_back_too(model, task):
    head = nn.Conv2d(16, 10, 1) if task == "dense" else model[-3:]
    adapter = tipi.adapt(nn.Sequential(*model[:-3], head), task=task)
    assert adapter(HAZY[LABELS == 3]).isfinite().all()
    assert adapter.status().mode == "fallen back"


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1)], ids=str)
@pytest.mark.parametrize("chain", [True, False])
def test_a_chain_is_told_from_a_model_with_shortcuts(chain, head):
    sure = Wrapped(
        lambda z: z + 30 * (torch.arange(z.shape[1]) == 0),
        convnet() if chain else demo.untrained_model(0),
    )
    adapter = tipi.adapt(nn.Sequential(sure, head))
    adapter(images(16))
    assert bool(adapter._state.method["chain"]) == chain


def test_the_sorted_stream_does_harm_batch_statistics(model):
    x, labels = CLEAN[rows := LABELS.argsort(stable=True)], LABELS[rows]
    answers = play(tipi.adapt(model, "bn"), x.split(16))
    assert accuracy(answers, labels) < accuracy(model(x), labels) - 3


# The survey cannot undo all of the haze, so there only the statistics follow, and later.
@pytest.mark.parametrize(
    ("x", "delay", "mode"),
    [(DARK, 64, "learning"), (HAZY, 256, "fallen back")],
    ids=["dark", "hazy"],
)
def test_it_follows_a_shift_there_and_back(model, x, delay, mode):
    adapter = tipi.adapt(model)
    adapter(CLEAN[:203])
    still = adapter.status().drift
    answers, soon = adapter(x), slice(delay, delay + 128)
    unadapted, eventual = accuracy(model(x)), accuracy(answers[400:], LABELS[400:])
    assert recovered(model, x, eventual) > 0.4
    assert accuracy(answers[soon], LABELS[soon]) > unadapted + 0.8 * (eventual - unadapted)
    assert adapter.status().mode == mode
    assert adapter.status().drift > 3 * still

    torch.testing.assert_close(adapter(CLEAN)[48:], model(CLEAN)[48:])
    assert adapter.status().mode == "holding"


def test_it_falls_back_as_soon_as_a_varied_stream_narrows(model):
    x, rows = DARK, torch.isin(LABELS, torch.tensor([3, 8]))
    adapter = tipi.adapt(model)
    adapter(x[:400])
    assert adapter.status().mode == "learning"
    for window in x[rows][:128].split(32):
        adapter(window)
        assert adapter.status().mode == "fallen back"
    adapter(x)
    assert adapter.status().mode == "learning"


def scene(index):
    """A fixed camera's frames: one clean image, with a little fresh noise."""
    noise = torch.randn(200, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return CLEAN[index] + 0.02 * noise


@pytest.mark.parametrize("seed", SEEDS)
def test_one_scene_is_not_learned_from(seed):
    adapter = tipi.adapt(trained(seed))
    before = weights(adapter)
    adapter(scene(0))
    assert "fallen back: the predictions cover too few classes" in str(adapter.status())
    assert all("running" in name for name in changed(adapter, before))


@known_loss("the default takes one scene's own statistics for a shift, and corrects them")
def test_no_harm_to_one_scene():
    for seed, index in product(SEEDS, range(8)):
        model, x, label = trained(seed), scene(index), LABELS[index]
        assert accuracy(tipi.adapt(model)(x), label) >= accuracy(model(x), label) - 1


def test_a_replayed_stream_does_not_decay_or_grow(model):
    adapter = tipi.adapt(model)
    scores, held = [], []
    for _ in range(8):
        scores.append(accuracy(adapter(DARK[:779]), LABELS[:779]))
        state = adapter._state.method.values()
        held.append(sum(t.numel() for t in state if t.shape[-2:] == (8, 8)))
    assert scores[-1] >= max(scores) - 1
    assert max(held) <= 32 * 8 * 8


@pytest.mark.parametrize("reason", ACCIDENTS)
def test_an_accident_is_counted_and_leaves_no_trace(model, reason):
    adapter, twin = tipi.adapt(model), tipi.adapt(model)
    adapter(DARK[:300]), twin(DARK[:300])
    adapter(ACCIDENTS[reason])
    assert torch.equal(adapter(DARK[300:400]), twin(DARK[300:400]))
    assert adapter.status().skipped == {reason: len(ACCIDENTS[reason])}


def test_a_stream_that_starts_wrongly_scaled(model):
    adapter = tipi.adapt(model)
    adapter(255 * CLEAN[:64])
    assert "check their scaling" in adapter.status().reason
    torch.testing.assert_close(adapter(CLEAN[:100]), model(CLEAN[:100]))


def test_a_range_that_lasts_becomes_the_streams_own(model):
    in_bytes = nn.Sequential(Wrapped(lambda x: x / 255, nn.Identity()), model)
    adapter = tipi.adapt(in_bytes)
    adapter(8 * CLEAN[:200])  # night
    torch.testing.assert_close(adapter(255 * CLEAN)[320:], model(CLEAN)[320:])
    assert adapter.status().skipped == {"out-of-range input": 256}


def test_images_of_varying_size_are_learned_from():
    adapter = tipi.adapt(convnet(), variety=0)
    play(adapter, [images(1, 8 + seed % 5, seed=seed) for seed in range(32)])
    assert adapter.status().updates == 2


def test_an_argument_for_the_whole_batch_stays_whole():
    classes = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))  # as long as a window
    given_each_time = eager(Wrapped(lambda z, classes: z @ classes.T), "tipi-stream")
    built_in = eager(Wrapped(lambda z: z @ classes.T), "tipi-stream")
    given_each_time(images(12), classes), built_in(images(12))
    torch.testing.assert_close(
        given_each_time.predict(images(), classes), built_in.predict(images())
    )


@pytest.mark.parametrize(
    "extra",
    [torch.mean, lambda z: z[None], lambda z: z.argmax(1).tolist(), list],
    ids=["a loss", "a hidden state", "a list of numbers", "a list of tensors"],
)
def test_outputs_that_are_not_rows_are_the_whole_batchs(extra):
    logits, other = tipi.adapt(Wrapped(lambda z: (z, extra(z))))(images(37))
    torch.testing.assert_close(other, extra(logits))


def test_a_window_that_ends_one_row_into_a_call():
    adapter = tipi.adapt(Wrapped(lambda z: {"logits": z.squeeze()}))
    assert all(adapter(images(5, seed=seed))["logits"].shape == (5, 5) for seed in range(8))
    always_batch = nn.Sequential(*convnet(), nn.BatchNorm1d(5, track_running_stats=False))
    assert play(tipi.adapt(always_batch), images(40).split(5)).isfinite().all()


def test_a_list_with_an_entry_for_each_sample_stays_in_step_with_the_rows(model):
    class Scaled(Wrapped):
        def forward(self, x, scales):
            return self.model(x * x.new_tensor(scales).view(-1, 1, 1, 1))

    scales = [2.0 ** (n % 3) for n in range(200)]
    x = DARK[:200] / torch.tensor(scales).view(-1, 1, 1, 1)
    adapter, plain = tipi.adapt(Scaled(None, model), effort=0), tipi.adapt(model, effort=0)
    for start in range(0, 48, 3):
        rows = slice(start, start + 3)
        torch.testing.assert_close(adapter(x[rows], scales[rows]), plain(DARK[rows]))
    assert adapter.status().updates > 1


def test_a_model_that_fails_on_a_window_goes_on_answering():
    model = Wrapped(lambda z: z * torch.ones(8, 1)[: len(z)])
    adapter = tipi.adapt(model)
    with pytest.warns(match="cannot learn: .*The size of tensor") as warned:
        for x in images(60).split(5):
            torch.testing.assert_close(adapter(x), model(x))
    assert len(warned) == 1
    assert "the model failed on the buffered samples" in adapter.status().reason
    assert adapter.status().skipped.keys() == {"learning failed"}


def test_a_model_with_its_own_autocast_learns():
    class Cast(Wrapped):
        def forward(self, x):
            with torch.autocast("cpu"):
                return self.model(x).float()

    adapter = eager(Cast(None), "tipi-stream")
    before = weights(adapter)
    play(adapter)
    assert {"model.1.weight", "model.4.running_mean"} <= changed(adapter, before)


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=str)
def test_bfloat16_learns_what_float32_does(model, head):
    adapters = [tipi.adapt(nn.Sequential(model, head), bfloat16=flag) for flag in (False, True)]
    start = adapters[0].network.state.weights()
    play(adapters[0], [DARK[:300]]), play(adapters[1], [DARK[:300]])
    steps = [adapter.network.state.weights() - start for adapter in adapters]
    assert torch.cosine_similarity(*steps, dim=0) > 0.9


@pytest.mark.parametrize(
    ("method", "native", "size", "reduced"),
    [
        ("tipi-stream", True, 96, True),
        ("tipi-stream", False, 96, False),
        ("tipi-stream", True, 32, False),
        ("tipi", True, 96, False),
    ],
)
def test_bfloat16_is_chosen_only_where_it_pays(monkeypatch, method, native, size, reduced):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native})
    types = set()
    eager(Wrapped(lambda z: types.add(z.dtype) or z), method)(images(20, size))
    assert (torch.bfloat16 in types) == reduced


def test_sequences_of_varying_length_with_infinite_masks_are_learned_from():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Embedding(50, 8), nn.LayerNorm(8), nn.Linear(8, 3)

        def forward(self, tokens, *, mask, kinds):
            assert (mask <= 0).all()
            return self.head(self.norm(self.embed(tokens + kinds) * mask.exp()[..., None]).mean(1))

    torch.manual_seed(0)
    adapter = eager(Text(), "tipi-stream")
    for turn in range(12):
        tokens = torch.randint(40, (3, 5 + turn % 4))
        arguments = [("mask", (tokens > 5).log()), ("kinds", torch.ones_like(tokens))]
        adapter(tokens, **dict(arguments[:: (-1) ** turn]))
        if turn == 6:
            adapter.double()
    assert adapter.status().updates > 3
    assert not adapter.status().skipped


def test_a_thumbnail_does_not_crop_the_window(model):
    adapter = tipi.adapt(model, variety=0)
    adapter(DARK[:100])
    adapter(DARK[100:101, :, :3, :3])
    adapter(DARK[101:149])
    assert adapter._state.optimizer.steps == 2
    assert adapter.status().skipped == {"unlike the next inputs": 4 + 1}


def test_weights_loaded_from_other_settings_are_dropped_when_the_shift_ends(model, tmp_path):
    saver, adapter = tipi.adapt(model, parameters="features"), tipi.adapt(model)
    saver(DARK[:200])
    saver.save(tmp_path / "state")
    adapter.load(tmp_path / "state")
    torch.testing.assert_close(adapter(CLEAN[:99])[32:], model(CLEAN[32:99]))
    torch.testing.assert_close(adapter.fork()(CLEAN[:9]), model(CLEAN[:9]))


def test_large_inputs_are_learned_from_a_few_at_a_time(model, monkeypatch):
    monkeypatch.setattr(learning, "_MOST_VALUES", 3 * 8 * 8)
    graphs = []
    watched = Wrapped(lambda z: graphs.append(len(z) * z.requires_grad) or z, model)
    assert recovered(model, DARK, accuracy(tipi.adapt(watched)(DARK))) > 0.6
    assert max(graphs[1:]) == 3  # the first pass keeps a graph of the head alone

    parted = tipi.adapt(model, stride=0.0)(DARK[:200])
    monkeypatch.undo()
    torch.testing.assert_close(parted, tipi.adapt(model, stride=0.0)(DARK[:200]))


@pytest.mark.parametrize(("effort", "steps"), [(0, 0), (0.25, 3), (1 / 3, 4), (1, 12)])
def test_effort_is_the_share_of_windows_learned_from(model, effort, steps):
    adapter = tipi.adapt(model, effort=effort, variety=0)
    adapter(DARK[: 16 * (3 + 12)])
    assert adapter._state.optimizer.steps == steps


def test_blending_runs_from_the_sources_statistics_to_the_batchs(model):
    def answers(x, share):
        adapter = tipi.adapt(model)
        network = adapter.network
        source = network.state.moments()
        blending = Blending(network, source, source, momentum=1.0, share=share)
        return network(adapter._admit((x,), {}), blending.statistics).output

    torch.testing.assert_close(answers(CLEAN, 0.0), model(CLEAN))
    expected = tipi.adapt(model, "bn").predict(HAZY)
    torch.testing.assert_close(answers(HAZY, 1.0), expected, atol=1e-3, rtol=0)
