"""The default method, on handwritten digits and a small model trained on them."""

import math
from functools import partial

import pytest
import torch
from digits import CLEAN, DARK, HAZY, LABELS, SOURCE, accuracy, recovered, trained
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import Wrapped, changed, convnet, eager, images, play, weights

import tipi
from tipi.methods import input_filter
from tipi.methods.stream import correction

NOISE = torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))
SHIFTS = {
    "hazy": HAZY,
    "dark": DARK,
    "bright": CLEAN + 0.3,
    "noisy": CLEAN + 0.25 * NOISE,
}
ACCIDENTS = {
    "out-of-range input": 255 * DARK[:64],
    "blank input": torch.zeros(200, 1, 8, 8),
    "repeated input": DARK[299] + 0.008 * NOISE[:200],  # frozen, with sensor noise
}


SEEDS = range(6)
GROUP_NORM = partial(nn.GroupNorm, 1)


@pytest.fixture(scope="module")
def model():
    return trained(0)


@settings(max_examples=8)
@given(cuts=st.lists(st.integers(0, 400), max_size=12).map(sorted))
def test_answers_do_not_depend_on_how_the_stream_is_cut(model, cuts):
    x = torch.cat(
        [CLEAN[:40], DARK[:150], 255 * DARK[:5], DARK[150].expand(5, 1, 8, 8), DARK[200:300]]
    )
    x = torch.cat([x, HAZY[:100]])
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


def one_class(model, x, label, **options):
    """The accuracy on a stream of one class, unadapted and adapted."""
    x = x[label == LABELS].repeat(2, 1, 1, 1)
    return accuracy(model(x), label), accuracy(tipi.adapt(model, **options)(x), label)


def mean_gain(model, x, **options):
    streams = [one_class(model, x, label, **options) for label in range(10)]
    return sum(adapted - unadapted for unadapted, adapted in streams) / 10


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_no_harm_to_any_one_clean_class(seed):
    for label in range(10):
        unadapted, adapted = one_class(trained(seed), CLEAN, label)
        assert adapted >= unadapted - 1


@pytest.mark.parametrize("shift", SHIFTS)
def test_shifted_streams_of_one_class_are_not_harmed_on_average(model, shift):
    assert mean_gain(model, SHIFTS[shift]) > -1


def test_source_data_helps_streams_of_one_class(model):
    assert mean_gain(model, DARK, source_data=SOURCE) > mean_gain(model, DARK) > 10


def test_source_data_gives_a_model_without_batchnorm_a_drift():
    model = trained(0, GROUP_NORM)
    blind, adapter = tipi.adapt(model), tipi.adapt(model, source_data=SOURCE)
    blind(CLEAN[:64])
    assert blind.status().drift is None
    torch.testing.assert_close(adapter(CLEAN[:200]), model(CLEAN[:200]))
    still = adapter.status().drift
    assert recovered(model, HAZY, accuracy(adapter(HAZY))) > 0.3
    assert adapter.status().drift > 3 * still


def test_empty_source_data_is_refused(model):
    with pytest.raises(tipi.TipiError, match="source_data is empty"):
        tipi.adapt(model, source_data=[])


MOSTLY_WRONG = pytest.mark.xfail(
    reason="answers that are mostly wrong pass for a variety", raises=AssertionError, strict=True
)


@pytest.mark.parametrize(("present", "gain"), [pytest.param(2, 0, marks=MOSTLY_WRONG), (1000, 10)])
def test_a_table_of_features_is_corrected_as_far_as_its_classes_allow(present, gain):
    torch.manual_seed(0)
    centres = torch.randn(1000, 64)
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 1000, bias=False)).eval()
    model[0].running_var.fill_(1 + 2.5**2)
    model[1].weight.data = 3 * nn.functional.normalize(centres)
    labels = torch.randint(present, (400,))
    x = centres[labels] + 2.5 * torch.randn(400, 64) + 1.5 * torch.randn(64)
    answers = tipi.adapt(model)(x)
    assert accuracy(answers[200:], labels[200:]) >= accuracy(model(x[200:]), labels[200:]) + gain


@pytest.mark.parametrize("task", ["dense", "multilabel", "regression"])
def test_other_tasks_come_closer_to_their_clean_answers(model, task):
    model = nn.Sequential(*model[:-3]) if task == "dense" else model
    adapter = tipi.adapt(model, task=task)
    adapter(HAZY[:200])
    errors = [(each(HAZY) - model(CLEAN)).abs().mean() for each in (adapter.predict, model)]
    assert errors[0] < 0.7 * errors[1]


def test_the_sorted_stream_does_harm_batch_statistics(model):
    x, labels = CLEAN[rows := LABELS.argsort(stable=True)], LABELS[rows]
    answers = play(tipi.adapt(model, "bn"), x.split(16))
    assert accuracy(answers, labels) < accuracy(model(x), labels) - 3


@pytest.mark.parametrize("x", [DARK, HAZY], ids=["dark", "hazy"])
def test_it_follows_a_shift_there_and_back(model, x):
    adapter = tipi.adapt(model)
    adapter(CLEAN[:203])
    still = adapter.status().drift
    answers, soon = adapter(x), slice(64, 192)
    unadapted, eventual = accuracy(model(x)), accuracy(answers[400:], LABELS[400:])
    assert recovered(model, x, eventual) > 0.8
    assert accuracy(answers[soon], LABELS[soon]) > unadapted + 0.8 * (eventual - unadapted)
    assert "learning: raising the contrast" in str(adapter.status())
    assert adapter.status().drift > 3 * still

    torch.testing.assert_close(adapter(CLEAN)[48:], model(CLEAN)[48:])
    assert adapter.status().mode == "holding"


def test_a_varied_stream_that_narrows_keeps_its_gain(model):
    rows, adapter = torch.isin(LABELS, torch.tensor([3, 8])), tipi.adapt(model)
    adapter(DARK[:400])
    x, labels = DARK[rows].repeat(3, 1, 1, 1), LABELS[rows].repeat(3)
    assert accuracy(adapter(x), labels) > accuracy(model(x), labels) + 10


@pytest.mark.parametrize("samples", [15, 5])
def test_short_jobs_add_up_with_no_input_on_disk(model, samples, tmp_path):
    adapter = tipi.adapt(model)
    for job in DARK[:240].split(samples):
        adapter(job)
        adapter.save(tmp_path / "state")
        adapter.load(tmp_path / "state")
        assert not adapter._state.method.buffer.rows
    assert recovered(model, DARK, accuracy(adapter.predict(DARK))) > 0.5


def scene(index):
    """A fixed camera's frames: one clean image, with a little fresh noise."""
    return CLEAN[index] + 0.02 * NOISE[:200]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_harm_to_one_scene(seed):
    for index in range(8):
        model, x, label = trained(seed), scene(index), LABELS[index]
        assert accuracy(tipi.adapt(model)(x), label) >= accuracy(model(x), label) - 1


def test_a_replayed_stream_does_not_decay_or_grow(model):
    adapter = tipi.adapt(model)
    scores, held = [], []
    for _ in range(8):
        scores.append(accuracy(adapter(DARK[:779]), LABELS[:779]))
        held.append(len(adapter._state.method.buffer.rows))
    assert scores[-1] >= max(scores) - 1
    assert max(held) < 16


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
    torch.testing.assert_close(adapter(CLEAN[:100])[16:], model(CLEAN[16:100]))


def test_a_range_that_lasts_becomes_the_streams_own(model):
    in_bytes = nn.Sequential(Wrapped(lambda x: x / 255, nn.Identity()), model)
    adapter = tipi.adapt(in_bytes)
    adapter(8 * CLEAN[:200])  # night
    torch.testing.assert_close(adapter(255 * CLEAN)[320:], model(CLEAN)[320:])
    assert adapter.status().skipped == {"out-of-range input": 256}


def test_images_of_varying_size_are_learned_from():
    adapter = tipi.adapt(convnet())
    play(adapter, [5 * images(1, (8, 9, 3, 30)[seed % 4], seed=seed) for seed in range(32)])
    assert (adapter.status().updates, adapter.status().skipped) == (2, {})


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

    scales = [(-1.0) ** n for n in range(200)]
    x = DARK[:200] / torch.tensor(scales).view(-1, 1, 1, 1)
    adapter, plain = (tipi.adapt(each, filter_rate=0) for each in (Scaled(None, model), model))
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
    assert "model.4.running_mean" in changed(adapter, before)
    assert adapter.export().input_filter.any()


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=str)
def test_bfloat16_learns_what_float32_does(model, head):
    adapters = [tipi.adapt(nn.Sequential(model, head), bfloat16=flag) for flag in (False, True)]
    play(adapters[0], [DARK[:300]]), play(adapters[1], [DARK[:300]])
    full, reduced = (accuracy(adapter.predict(DARK)) for adapter in adapters)
    assert not torch.equal(*(adapter.export().input_filter for adapter in adapters))
    assert recovered(model, DARK, reduced) > 0.8
    assert abs(full - reduced) < 2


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


def test_weights_loaded_from_other_settings_are_dropped_when_the_shift_ends(tmp_path):
    model = trained(0, GROUP_NORM)
    saver, adapter = tipi.adapt(model, parameters="features"), tipi.adapt(model, source_data=SOURCE)
    saver(DARK[:200])
    saver.save(tmp_path / "state")
    adapter.load(tmp_path / "state")
    assert not torch.allclose(adapter.predict(CLEAN), model(CLEAN))
    torch.testing.assert_close(adapter(CLEAN[:99])[32:], model(CLEAN[32:99]))
    torch.testing.assert_close(adapter.fork()(CLEAN[:9]), model(CLEAN[:9]))


def test_large_inputs_are_learned_from_a_few_at_a_time(model, monkeypatch):
    monkeypatch.setattr(correction, "_STEP_VALUES", 3 * 8 * 8)
    graphs = []
    watched = Wrapped(lambda z: graphs.append(len(z) * z.requires_grad) or z, model)
    assert recovered(model, DARK, accuracy(tipi.adapt(watched)(DARK))) > 0.6
    assert max(graphs) == 3


def test_updates_thin_out_as_a_shift_lasts(model):
    thrifty, busy = (tipi.adapt(model, effort=effort) for effort in (1 / 8, 1))
    thrifty(DARK), busy(DARK)
    assert thrifty.status().updates < 0.6 * busy.status().updates == 0.6 * (len(DARK) // 16)


def test_the_invariance_term_changes_what_is_learned(model):
    plain, invariant = (tipi.adapt(model, invariance_weight=weight) for weight in (0, 1))
    plain(DARK[:200])
    assert recovered(model, DARK, accuracy(invariant(DARK[:200])[64:], LABELS[64:200])) > 0.6
    assert not torch.allclose(plain.export().input_filter, invariant.export().input_filter)


@pytest.mark.parametrize("shape", [(2, 3, 9, 14), (1, 1, 1, 5), (2, 4, 70, 64)])
def test_the_filter_is_the_identity_at_zero_and_its_gain_scales_the_contrast(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    numbers, level = input_filter.identity(x), x.mean((2, 3), keepdim=True)
    torch.testing.assert_close(input_filter.apply(x, numbers), x)
    input_filter.FilterParts.of(numbers).gain.fill_(math.log(3))
    torch.testing.assert_close(input_filter.apply(x, numbers), level + 3 * (x - level))


def test_the_filters_median_removes_a_speckle():
    x = torch.zeros(1, 3, 8, 8)
    x[0, 1, 4, 4], numbers = 9, input_filter.identity(x)
    input_filter.FilterParts.of(numbers).median.fill_(1)
    assert not input_filter.apply(x, numbers).any()
    assert input_filter.describe(numbers) == ["removing speckles"]
