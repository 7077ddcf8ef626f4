import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from bench import colour_model
from PIL import Image
from safetensors.torch import save_file

from tipi.bench.samples import Sample
from tipi.bench.suite import load_suite
from tipi.common.errors import TipiError
from tipi.data.corruptions import corrupted
from tipi.data.streams import Shift
from tipi.methods import configure
from tipi.models import load_model

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TIPI, LIMIT = 'name = "tipi"', "limit = 24"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4]", "[4", "is not TOML"),
        ("[4]", "[0]", r"batch_sizes\[1\]: Input should be greater than 0"),
        ("[4]", "[4, 4]", "4 is listed twice"),
        ("[4]", "[4]\nseed = 1", "seed: unknown key"),
        (LIMIT, "limt = 24", r"data\[1\].limt: unknown key"),
        (LIMIT, "severities = [6]", "less than or equal to 5"),
        (LIMIT, 'preset = "cifar"', "no preset 'cifar'"),
        ('"contrast"', '"contrsat"', "no corruption 'contrsat'"),
        ("colours.npz", "absent.npz", "data 'colours': .*absent.npz was not found"),
        ("colour_model:build", "colour_model:absent", "no function absent"),
        (TIPI, 'name = "tpi"', "no method 'tpi'"),
        (TIPI, f"{TIPI}\noptions = {{ stepz = 2 }}", "no option stepz"),
        (TIPI, f"{TIPI}\noptions = {{ method = 2 }}", "no option method"),
        (TIPI, f"{TIPI}\noptions = {{ steps = 0 }}", "steps must be"),
        (TIPI, f'{TIPI}\ndata = ["colors"]', "names data 'colors'"),
        (TIPI, f"{TIPI}\nsource_data = true", "does not use source_data"),
        (TIPI, 'name = "eata"\nsource_data = true', "no source_data to give it"),
        (TIPI, f'{TIPI}\n[[methods]]\nname = "bn"\nlabel = "tipi"', "share this label"),
        (TIPI, f"{TIPI}\n[[streams]]\nconcentration = 1", "needs order"),
    ],
)
def test_a_mistake_is_named_in_one_line_before_anything_runs(bench, old, new, message):
    bench.edit(old, new)
    with pytest.raises(TipiError, match=message) as error:
        bench.run()
    assert "\n" not in str(error.value)
    assert not bench.out.exists()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[4]", "[5]"),
        ("[4]", "[4]\nseeds = [1]"),
        (LIMIT, "limit = 25"),
        (LIMIT, f"{LIMIT}\ncrop = false"),
        (LIMIT, f"{LIMIT}\nseverities = [4]"),
        (LIMIT, f'{LIMIT}\npreset = "digits"'),
        (":build", ":with_tanh"),
        (":build", ":with_other_mean"),
        (TIPI, f"{TIPI}\noptions = {{ steps = 2 }}"),
        (TIPI, f'{TIPI}\n[[streams]]\nkind = "continual"'),
        (TIPI, f'{TIPI}\n[[streams]]\norder = "sorted"'),
        (TIPI, f"{TIPI}\n[[streams]]\npasses = 2"),
    ],
)
def test_a_changed_setting_makes_new_cells(bench, old, new):
    before = bench.ids()
    bench.edit(old, new)
    assert bench.ids().isdisjoint(before)


def test_changed_files_devices_and_versions_make_new_cells(bench):
    bench.edit(LIMIT, f'{LIMIT}\nweights = "weights.safetensors"')
    state = colour_model.build().module.state_dict()
    save_file(state, bench.folder / "weights.safetensors")
    seen = [bench.ids(), bench.ids(device="cuda")]
    state["0.bias"] += 1
    save_file(state, bench.folder / "weights.safetensors")
    seen.append(bench.ids())
    for changes in ({"seed": 1}, {"seed": 1, "labels": np.zeros(40, int)}):
        bench.write_images(**changes)
        seen.append(bench.ids())
    for library in ("tipi", "torch"):
        cells = [entry.cell for entry in bench.plan()]
        seen.append({replace(c, contents=replace(c.contents, **{library: "0"})).id for c in cells})
    assert len(set().union(*seen)) == 2 * len(seen)


def test_labels_locations_and_spelt_out_defaults_are_not_settings(bench):
    before = bench.ids(device="cuda:0")
    shutil.move(bench.folder / "colours.npz", bench.folder / "moved é.npz")
    bench.edit("colours.npz", "moved é.npz")
    bench.edit('"colours"', '"Colours"')
    bench.add('label = "Ours"\noptions = { steps = 1 }')
    bench.suite.write_text(bench.suite.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert bench.ids(device="cuda:1") == before


def test_a_suite_that_grows_keeps_its_cells(bench):
    before = bench.ids()
    bench.edit("[4]", "[2, 4]\nseeds = [1, 0]")
    bench.edit('["contrast", "gaussian_noise"]', '"all"')
    bench.add('[[methods]]\nname = "bn"')
    after = bench.ids()
    assert before < after
    assert len(after) == 2 * 2 * 15 * 2


def test_entries_with_one_label_add_up_to_one_row(bench):
    bench.edit("[4]", "[2, 4]")
    bench.add(f'[[methods]]\n{TIPI}\nbatch_sizes = [2]\nseeds = [0, 1]\nstreams = ["mixed"]')
    bench.add('[[streams]]\nkind = "mixed"\n[[streams]]\nkind = "clean"')
    found = [(e.stream, e.cell.batch_size, e.cell.seed) for e in bench.plan()]
    assert sorted(found) == [("clean", 2, 0), ("clean", 4, 0)] + [
        ("mixed", size, seed) for size, seed in ((2, 0), (2, 1), (4, 0))
    ]


def test_source_data_comes_from_outside_the_evaluated_images(bench):
    bench.edit(TIPI, 'name = "eata"')
    without = bench.ids()
    shutil.copy(bench.folder / "colours.npz", bench.folder / "copy.npz")
    bench.edit(LIMIT, f'{LIMIT}\nsource_data = {{ source = "copy.npz" }}')
    assert bench.ids() == without
    bench.add("source_data = true")
    assert bench.ids().isdisjoint(without)
    cell, model = bench.plan()[0].cell, colour_model.build()
    evaluated, clean = (
        {pixels.tobytes() for pixels in sample.load(Shift(), model).images}
        for sample in (cell.data, cell.source_data)
    )
    assert (len(evaluated), len(clean), len(evaluated | clean)) == (24, 16, 40)
    bench.edit(LIMIT, "")
    with pytest.raises(TipiError, match="none is left for source_data"):
        bench.plan()


def test_class_folders_get_the_models_indices_and_are_decoded_once(tmp_path, monkeypatch):
    for name in ("blue", "red"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (12, 9), name).save(tmp_path / name / "1.png")
    sample, model = Sample(str(tmp_path), None, None, None, True), colour_model.build()
    sample.load(Shift(), model)
    monkeypatch.delattr("tipi.data.labelled.read_image")
    dataset = sample.load(Shift(), model)
    assert dataset.images.shape == (2, 8, 8, 3)
    assert dataset.labels.tolist() == dataset.images[:, 0, 0].argmax(1).tolist() == [2, 0]


def test_corrupted_images_are_made_once_for_each_sample_and_shift(bench, monkeypatch):
    sample, model = bench.plan()[0].cell.data, colour_model.build()
    for seed in (0, 1):
        bench.write_images(seed)
        clean = sample.load(Shift(), model).images
        for shift in (Shift("fog", 3), Shift("fog", 4), Shift("snow", 4)):
            assert np.array_equal(sample.load(shift, model).images, corrupted(clean, *shift))
    monkeypatch.delattr("tipi.bench.samples.corrupt_nth")
    assert np.array_equal(sample.load(shift, model).images, corrupted(clean, *shift))


def test_an_interrupted_corruption_is_not_cached(bench, monkeypatch):
    def interrupt(pixels, index, *_, seed):
        if index:
            raise KeyboardInterrupt
        return pixels

    monkeypatch.setenv("TIPI_CACHE", str(bench.folder))
    monkeypatch.setattr("tipi.bench.samples.corrupt_nth", interrupt)
    with pytest.raises(KeyboardInterrupt):
        bench.plan()[0].cell.data.load(Shift("fog", 1), colour_model.build())
    assert [path.name for path in (bench.folder / "corruptions").rglob("*")] == ["fog-1"]


def test_published_corruptions_are_read_and_not_generated(bench):
    folder = bench.folder / "data" / "CIFAR-10-C"
    folder.mkdir(parents=True)
    np.save(folder / "labels.npy", np.arange(10) % 2)
    for name in ("contrast", "gaussian_noise"):
        np.save(
            folder / name, np.repeat(np.arange(10, dtype=np.uint8), 3072).reshape(10, 32, 32, 3)
        )
    bench.edit('"colours.npz"', '"cifar10-c"\nroot = "data"\nseverities = [2]')
    cell = bench.plan()[0].cell
    dataset = cell.data.load(cell.stream.shifts[0], colour_model.build())
    assert [np.unique(dataset.images[index]).tolist() for index in range(2)] == [[2], [3]]
    assert [dataset.fingerprint] == cell.contents.data
    bench.add('[[streams]]\nkind = "clean"')
    with pytest.raises(TipiError, match="no clean images"):
        bench.plan()


@pytest.mark.parametrize("number", range(1, 6))
def test_the_papers_suites_are_valid(number):
    suite = load_suite(BENCHMARKS / "paper" / f"table{number}.toml")
    for data in suite.data:
        methods = {m.label: configure(m.name, data.preset, **m.options) for m in suite.methods}
        assert methods.keys() >= {"Source", "T3A", "BN", "TENT", "TIPI"}
        assert methods["T3A"].supports == 1


def test_the_manuals_suite_is_valid(bench):
    manual = (BENCHMARKS.parent / "docs" / "bench.md").read_text()
    bench.suite.write_text(manual.split("```toml")[1].split("```")[0])
    bench.edit('"cifar10-resnet20"\nweights', '"bench.colour_model:build"\n# weights')
    bench.edit("cifar10_test.npz", "colours.npz")
    bench.edit("limit = 2000", LIMIT)
    assert len(bench.ids()) == (1 + 3 + 3 + 3 + 2) * (15 + 1)


@pytest.mark.parametrize(("names", "labels"), [(("1", "2", "3"), [0, 1]), (None, [1, 2])])
def test_numbered_folders_are_names_where_the_model_has_such_names(tmp_path, names, labels):
    for name in "12":
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / name / "a.png")
    model = replace(colour_model.build(), labels=names)
    sample = Sample(str(tmp_path), None, None, None, True)
    assert sample.load(Shift(), model).labels.tolist() == labels


def test_folders_numbered_from_1_are_not_indices_unless_a_table_says_so(tmp_path):
    for name in "12":
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / name / "a.png")
    sample, model = Sample(str(tmp_path), None, None, None, True), colour_model.build()
    with pytest.raises(TipiError, match="numbered from 1"):
        sample.load(Shift(), model)
    (tmp_path / "labels.csv").write_text("1/a.png,1\n2/a.png,2\n")
    assert sample.load(Shift(), model).labels.tolist() == [1, 2]


def test_a_label_past_a_nameless_models_last_class_stops_the_plan_though_not_sampled(bench):
    bench.edit(":build", ":without_names")
    cell = bench.plan()[0].cell
    rows = cell.data.select(cell.data.read(Shift()), colour_model.build()).images.rows
    bench.write_images(labels=np.where(np.isin(np.arange(40), rows), 1, 3))
    with pytest.raises(TipiError, match="has label 3 but the model has 3 classes"):
        bench.plan()


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_stops_the_plan(bench, label):
    bench.write_images(labels=np.arange(40) % 2 * label)
    with pytest.raises(TipiError, match=f"'{label}' is not a class"):
        bench.plan()


def test_every_unreadable_image_is_named_before_a_cell_runs(bench):
    (bench.folder / "photos/red").mkdir(parents=True)
    for name in ("a.png", "b.png"):
        (bench.folder / "photos/red" / name).touch()
    bench.edit("colours.npz", "photos")
    with pytest.raises(TipiError, match=r"(?s)2 of 2 images.*a\.png.*b\.png"):
        bench.plan()


def test_classes_narrow_the_sample(bench):
    bench.edit("limit = 24", "classes = [0, 2]")
    cell = bench.plan()[0].cell
    labels = cell.data.load(Shift(), load_model(cell.model)).labels
    assert np.bincount(labels).tolist() == [14, 0, 13]
    bench.edit("[0, 2]", "[0, 7]")
    with pytest.raises(TipiError, match="no image has class 7"):
        bench.plan()


def test_a_suite_states_the_depth_of_16_bit_images(bench):
    data = dict(np.load(bench.folder / "colours.npz"))
    np.savez(
        bench.folder / "colours.npz", **data | {"images": data["images"].astype(np.uint16) * 16}
    )
    with pytest.raises(TipiError, match="bit_depth"):
        bench.plan()
    bench.edit("limit = 24", "limit = 24\nbit_depth = 12")
    assert {entry.cell.data.bit_depth for entry in bench.plan()} == {12}
