import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch
from bench import colour_model, command

import tipi
from tipi import TipiError
from tipi.bench import local
from tipi.data.streams import Shift, play

pytestmark = pytest.mark.usefixtures("no_figures")
TESTS = Path(__file__).parents[1]


def test_a_record_holds_what_a_plain_loop_measures(bench):
    bench.edit("[4]", "[5]\nseeds = [3]")
    bench.add('options = { radius_unit = "pixel" }\n[[streams]]\nkind = "mixed"')
    bench.write_images(labels=np.where(np.arange(40) < 30, np.arange(40) % 3, 0))
    assert bench.run().exit_code == 0
    [record], [entry], model = bench.records(), bench.plan(), colour_model.build()

    shifts = Shift("contrast", 5), Shift("gaussian_noise", 5)
    data = [entry.cell.data.load(shift, model) for shift in shifts]
    which, rows = play((shifts,), dict.fromkeys(shifts, data[0].labels), seed=3)
    x = model.preprocessing.tensor(np.stack([part.images for part in data])[which, rows])
    normalization = model.preprocessing.mean, model.preprocessing.std
    adapter = tipi.adapt(
        model.module, "tipi", seed=3, normalization=normalization, radius_unit="pixel"
    )
    confidence, guesses = torch.cat([adapter(batch) for batch in x.split(5)]).softmax(1).max(1)
    correct = guesses.numpy() == data[0].labels[rows]

    assert 0.5 < record["accuracy"] == correct.mean() < 1
    assert record["accuracy_over_time"] == correct.tolist()
    assert record["accuracy_by_shift"]["gaussian_noise-5"] == correct[which == 1].mean()
    recall = [correct[data[0].labels[rows] == label].mean() for label in range(3)]
    assert list(record["recall"].values()) == pytest.approx(recall, abs=1e-4)
    assert record["balanced_accuracy"] == pytest.approx(np.mean(recall))
    gap = correct.mean() - confidence.mean().item()
    assert record["calibration_error"] >= abs(gap) - 1e-6 > 0
    assert record["status"] == vars(adapter.status())
    assert record["images"] == record["status"]["samples"] == 48
    assert record["seconds_per_image"] > 0
    assert record["settings"]["method"]["radius_unit"] == "pixel"


def test_the_share_of_the_stream_that_was_adapted(bench):
    bench.edit('["contrast", "gaussian_noise"]', '["contrast"]')
    bench.edit('name = "tipi"', 'name = "source"\n[[methods]]\nname = "bn"')
    bench.add('[[methods]]\nname = "own_method:Rolled"')  # which changes nothing
    bench.add('[[methods]]\nname = "tipi-stream"\noptions = { tolerance = 0 }')
    bench.add('[[streams]]\nlength = 100\naccident = "black"')
    assert bench.run().exit_code == 0
    records = bench.records()
    source, bn, own, default = (record["adapted_share"] for record in records)
    assert (source, bn, own) == (0, 1, 0)
    assert 0.2 < default < 0.9  # it waits for evidence
    assert {(record["images"], record["status"]["samples"]) for record in records} == {(100, 300)}


def test_source_data_reaches_the_method(bench):
    bench.edit(
        'corruptions = ["contrast", "gaussian_noise"]', 'source_data = { source = "colours.npz" }'
    )
    eata = 'name = "eata"\noptions = { entropy_margin = 1.0, cosine_margin = 1.0, rate = 0.1 }'
    bench.edit('name = "tipi"', f'{eata}\n[[methods]]\n{eata}\nlabel = "EATA"\nsource_data = true')
    assert bench.run().exit_code == 0
    without, with_fisher = bench.records()
    assert without["calibration_error"] != with_fisher["calibration_error"]


def test_workers_do_not_change_results_and_reruns_only_add_to_them(bench):
    bench.run()
    alone, first = bench.answers(), (bench.out / "results.jsonl").read_text()
    (bench.out / "report.md").unlink()
    assert "2 cells, 0 to run" in bench.run().output
    assert (bench.out / "report.md").exists()

    bench.edit("[4]", "[6]")
    assert "2 cells, 2 to run" in bench.run().output
    assert (bench.out / "results.jsonl").read_text().startswith(first)
    report = (bench.out / "report.md").read_text()
    assert "| tipi | 6 |" in report
    assert "| tipi | 4 |" not in report
    bench.edit("[6]", "[4]")
    assert "0 to run" in bench.run().output

    bench.out = bench.folder / "other"
    bench.run("--workers", "2")
    assert bench.answers() == alone


def test_failed_cells_are_reported_while_the_rest_go_on_and_are_tried_again(bench):
    bench.edit("[4]", "[4, 8]")
    bench.script("raise", "die")
    result = bench.run()
    assert result.exit_code == 1
    assert "2 of 4 cells failed" in result.stderr
    assert "contrast-5), batch 4, seed 0 failed: RuntimeError: told to" in result.stderr
    assert "died with exit code -9" in result.stderr
    assert "Traceback" in (bench.out / "failures.log").read_text()
    assert "told to &lt;b&gt;fail" in (bench.out / "report.html").read_text()
    assert len(bench.records()) == 2

    result = bench.run()
    assert (result.exit_code, len(bench.records())) == (0, 4)
    assert "incomplete" not in (bench.out / "report.md").read_text()


def test_data_that_changes_during_a_run_is_not_recorded_as_the_old(bench):
    cell = bench.plan()[0].cell
    bench.write_images(seed=1)
    [(_, outcome)] = local.execute([cell], workers=1)
    assert "not the same as when the run began: data" in outcome.reason


def test_a_killed_run_leaves_no_process_and_resumes(bench):
    bench.script("pass", "pass", "hang")  # the run's own process takes the first
    context = multiprocessing.get_context("forkserver")  # which has imported torch already
    context.set_forkserver_preload(local.PRELOAD)
    run = context.Process(target=command.run, args=(bench.arguments(),))
    run.start()
    try:
        pids = bench.hanging(run.is_alive)
        with pytest.raises(tipi.TipiError, match="another run"):
            bench.run()
    finally:
        run.kill()
        run.join()
    assert pids[-1] == run.pid
    bench.wait_for_exit(*pids)
    [finished] = bench.records()
    assert "2 cells, 1 to run" in bench.run().output
    assert bench.records()[0] == finished
    assert bench.answers().keys() == bench.ids()


def test_the_smoke_suite_shows_adaptation_helping(bench):
    bench.suite = TESTS.parent / "benchmarks" / "smoke.toml"
    cells = {(e.method, e.cell.batch_size, e.cell.seed): e.cell for e in bench.plan()}
    outcomes = local.execute([cells["Source", 16, 0], cells["TIPI", 16, 0]], workers=1)
    source, adapted = (record["accuracy"] for _, record in outcomes)
    assert adapted > source + 0.1


def test_a_users_method_runs_with_the_commands_options(bench, no_figures):
    bench.edit('corruptions = ["contrast", "gaussian_noise"]', 'corruptions = ["contrast"]')
    bench.edit('name = "tipi"', 'name = "source"\n\n[[methods]]\nname = "own_method:Rolled"')
    bench.run("--option", "places=1")
    found = {record["settings"]["method"].get("places"): record for record in bench.records()}
    assert (found[None]["accuracy"], found[1]["accuracy"]) == (1, 0)
    assert "places" in found[1]["labels"]["method"]
    with pytest.raises(TipiError, match="no method of the suite has the option speed"):
        bench.run("--option", "speed=1")
