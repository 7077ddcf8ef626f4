import base64
import json
import re
import shutil
from pathlib import Path

import pytest

from tipi.bench.report import write_report
from tipi.bench.results import open_results
from tipi.bench.suite import load_suite
from tipi.common.errors import TipiError

VERSION_1 = Path(__file__).with_name("version-1.jsonl")


def report(bench, accuracy):
    """Report on made-up accuracies, beside a record that the first release wrote."""
    old = json.loads(VERSION_1.read_text())
    entries, records = bench.plan(), {"no longer in the suite": old}
    for entry in entries:
        shift = entry.cell.stream.shifts[0]
        value = accuracy(entry.method, shift.corruption, entry.cell.batch_size, entry.cell.seed)
        if value is not None:
            scores = {"accuracy": value / 100, "accuracy_by_shift": {str(shift): value / 100}}
            folds = [value / 100 * (1 + sign / 1000) for sign in (1, -1) * 10]
            records[entry.cell.id] = (
                old
                | scores
                | {
                    "balanced_accuracy": value / 200,
                    "recall": {"0": value / 100, "1": 0},
                    "jackknife": {"accuracy": folds, "balanced_accuracy": [value / 200] * 20},
                    "adapted_share": float(entry.method != "source"),
                }
            )
    write_report(bench.out, load_suite(bench.suite), entries, records, {})
    return [(bench.out / name).read_text() for name in ("report.md", "report.html")]


def made_up(method, corruption, batch_size, seed):
    return 10 * batch_size + 20 * (corruption == "contrast") + 2 * seed


def test_version_1_results_open(tmp_path):
    (tmp_path / "results.jsonl").write_bytes(VERSION_1.read_bytes())
    with open_results(tmp_path) as results:
        assert [record["images"] for record in results.records.values()] == [256]


@pytest.mark.usefixtures("no_figures")
def test_the_table_averages_shifts_then_seeds(bench):
    bench.edit("[4]", "[4, 2]\nseeds = [0, 1, 2]")
    bench.add('[[methods]]\nname = "bn"\nbatch_sizes = [4]')
    bench.add('[[methods]]\nname = "source"\nbatch_sizes = [4]\nseeds = [0]')
    bench.add('[[methods]]\nname = "tent"\nseeds = [0]')
    bench.add('[[methods]]\nname = "tent"\nseeds = [1]\nbatch_sizes = [2]')
    markdown, page = report(bench, made_up)
    assert (
        "| Method | 2 | 4 | Average |\n"
        "|---|---:|---:|---:|\n"
        "| tipi | 32.0 ± 2.0 | 52.0 ± 2.0 | 42.0 ± 2.0 |\n"
        "| bn | – | 52.0 ± 2.0 | – |\n"
        "| source | – | 50.0 | 50.0 |\n"
        "| tent | 31.0 ± 1.4 | 50.0 | 40.5 |\n"
    ) in markdown
    assert "bn</th><td>4</td><td>62.0 ± 2.0</td><td>42.0 ± 2.0</td><td>52.0 ± 2.0</td>" in page
    for text in (markdown, page):
        assert text.index("by shift") < text.index("Gain over") < text.index("by batch size")


@pytest.mark.usefixtures("no_figures")
def test_gains_are_paired_with_the_unadapted_model_on_the_same_stream(bench):
    bench.edit("[4]", "[4]\nseeds = [0, 1]")
    bench.add('[[methods]]\nname = "source"\nbatch_sizes = [8]\nseeds = [1]')
    made = {("tipi", "contrast", 1): 90, ("tipi", "gaussian_noise", 1): 30}
    markdown, _ = report(bench, lambda method, shift, _, seed: made.get((method, shift, seed), 40))
    # The folds of the difference are 20 ± 0.02, so its standard error is 0.02 × √19.
    assert (
        "| 50.0 ± 14.1 | +20.0 ± 0.1 | 25.0 ± 7.1 | +10.0 ± 0.0 | -5.0 | 1 of 2 | 100 ± 0 |"
        in markdown
    )
    assert "| source | 8 | 40.0 | – | 20.0 | – | – | – | 0 |" in markdown
    assert "| source | 8 | 40.0 | 0.0 |\n" in markdown  # each class's recall


def test_no_chart_has_only_one_point(bench):
    def captions():
        return re.findall("<figcaption>(.*?)<", report(bench, made_up)[1])

    assert captions() == ["Accuracy over time"]
    bench.add('[[methods]]\nname = "bn"\nbatch_sizes = [2]')
    assert captions() == ["Accuracy against cost", "Accuracy over time"]
    bench.edit("[4]", "[2, 4]")
    assert "Accuracy and calibration against batch size" in captions()


@pytest.mark.usefixtures("no_figures")
def test_a_missing_shift_is_never_averaged_over(bench):
    bench.edit("[4]", "[2, 4]")
    missing = "tipi", "contrast", 2, 0
    markdown, page = report(bench, lambda *cell: None if cell == missing else made_up(*cell))
    assert "| tipi | incomplete | 50.0 | incomplete |" in markdown
    assert "tipi on colours (reset, contrast-5), batch 2, seed 0: not run" in page


def test_the_page_is_offline_and_labels_stay_text(bench):
    bench.add(r"label = '_<script>a|b</script> $\x$'")
    bench.edit("[4]", "[2, 4]")
    markdown, page = report(bench, made_up)
    assert r"| \_\<script\>a\|b\</script\> \$\\x\$ | 30.0 | 50.0 |" in markdown
    assert "<script" not in page
    addresses = re.findall(r'(?:src|href)="(.*?)"', page)
    assert len(addresses) == 3
    for address in addresses:
        picture = base64.b64decode(address.removeprefix("data:image/svg+xml;base64,")).decode()
        assert r"_&lt;script&gt;a|b&lt;/script&gt; $\x$</text>" in picture


def test_a_report_with_no_results_says_so(bench):
    markdown, page = report(bench, lambda *cell: None)
    assert "| tipi | 4 | incomplete |" in markdown
    assert "Cells without a result: 2" in page


@pytest.mark.parametrize("name", ["report.md", "report.html", "failures.log"])
def test_a_users_own_file_stops_the_run_before_any_cell(bench, name):
    mine = "# My notes\n\nI quote: Figures are means over shifts, then over seeds.\n"
    bench.out.mkdir()
    (bench.out / name).write_text(mine)
    with pytest.raises(TipiError, match=f"{name} was not written by tipi bench"):
        bench.run()
    with pytest.raises(TipiError, match=name):  # as when it appears during a run
        report(bench, made_up)
    assert {path.name: path.read_text() for path in bench.out.iterdir()} == {name: mine}


@pytest.mark.usefixtures("no_figures")
def test_the_first_releases_files_are_taken_for_our_own(bench):
    shutil.copytree(VERSION_1.with_suffix(""), bench.out)
    markdown, page = report(bench, made_up)
    assert "| tipi | 4 | 50.0 |" in markdown
    assert "<td>50.0</td>" in page
