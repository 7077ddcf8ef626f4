"""A suite searches a method's settings on some shifts, and reports on the others."""

import pytest

from tipi.bench import search
from tipi.common.errors import TipiError

TUNING = 'limit = 24\ntuning = { corruptions = ["fog", "pixelate", "motion_blur"], limit = 12 }'


@pytest.fixture
def bench(bench):
    bench.edit("limit = 24", TUNING)
    return bench


def play(planned, score, finalists=None):
    """Answer a search with made-up scores. Gives each round's cells."""
    records, rounds = {}, []
    while todo := [
        e for e in search.needed(planned, records, finalists) if e.cell.id not in records
    ]:
        records |= {entry.cell.id: score(entry.cell) for entry in todo}
        rounds.append(todo)
    return rounds


def shift(cell):
    return cell.stream.shifts[0].corruption


def test_the_better_half_go_on_and_only_the_best_is_reported(bench):
    bench.edit(
        'name = "tipi"', 'name = "tent"\nbatch_sizes = [2, 4]\nsearch = { rate = [1, 2, 3] }'
    )
    scores = {"fog": [0.9, 0.8, 0.1], "pixelate": [0.2, 0.6, 1.0], "motion_blur": [1.0, 0.5, 1.0]}

    def score(cell):
        base = scores.get(shift(cell), [0] * 3)[cell.method.rate - 1]
        return {"accuracy": base + cell.batch_size / 1000}

    *tuning, reported = play(bench.plan(), score)
    assert [len(cells) for cells in tuning] == [6, 3, 2]
    assert {(e.tuning, e.cell.data.limit) for cells in tuning for e in cells} == {(True, 12)}
    assert [(e.method, e.cell.batch_size, shift(e.cell)) for e in reported] == [
        ("tent rate=1", 4, "contrast"),
        ("tent rate=1", 4, "gaussian_noise"),
    ]


@pytest.mark.parametrize(("stream", "best"), [("classes = 2", "tent"), ("shares = [9, 1]", "bn")])
def test_uneven_streams_choose_their_finalists_by_balanced_accuracy(bench, stream, best):
    bench.add('[[methods]]\nname = "tent"\nsearch = {}\n[[methods]]\nname = "bn"\nsearch = {}')
    bench.add(f"[[streams]]\n{stream}")

    def score(cell):
        return {
            "accuracy": cell.method.name == "tent",
            "balanced_accuracy": cell.method.name == "bn",
        }

    cells = [entry for cells in play(bench.plan(), score, finalists=1) for entry in cells]
    assert {entry.method for entry in cells if not entry.tuning} == {"tipi", best}
    assert [e.cell.stream.mix.turn for e in cells if e.tuning and e.method == best] == [0, 1, 2]


def test_a_run_finds_the_setting_and_a_rerun_has_nothing_to_do(bench, no_figures):
    bench.edit(', "pixelate", "motion_blur"', "")
    bench.edit('name = "tipi"', 'name = "own_method:Rolled"\nsearch = { places = [1, 0] }')
    bench.script("raise")
    assert bench.run().exit_code == 1
    assert "| own_method:Rolled | 2 | incomplete |" in (bench.out / "report.md").read_text()
    assert [record["images"] for record in bench.records()] == [12]
    assert bench.run().exit_code == 0
    assert "| own_method:Rolled places=0 | 4 | 100.0 |" in (bench.out / "report.md").read_text()
    assert "4 cells, 0 to run" in bench.run().stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"fog"', '"contrast"', "'contrast' is both tuned on and reported"),
        ('"fog"', '"smog"', "no corruption 'smog'"),
        (TUNING, "", "add tuning"),
        ("steps = [1, 2]", "speed = [1]", "no option speed"),
        ("search =", "options = { steps = 1 }\nsearch =", "both options and search"),
    ],
)
def test_a_wrong_search_is_refused(bench, old, new, message):
    bench.add("search = { steps = [1, 2] }")
    bench.edit(old, new)
    with pytest.raises(TipiError, match=message):
        bench.plan()
