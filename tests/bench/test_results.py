import json

import pytest

from tipi.bench.results import open_results
from tipi.common.errors import TipiError

WHOLE = b'{"format": 1, "id": "a"}\n'


@pytest.mark.parametrize("cut", range(len(WHOLE)))
def test_a_line_torn_anywhere_costs_no_other_record(tmp_path, cut):
    file = tmp_path / "results.jsonl"
    file.write_bytes(WHOLE + WHOLE.replace(b'"a"', b'"b"')[:cut])
    with open_results(tmp_path) as results:
        results.add({"id": "c"})
    ids = [json.loads(line)["id"] for line in file.read_text().splitlines()]
    assert ids == (["a", "b", "c"] if cut == len(WHOLE) - 1 else ["a", "c"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WHOLE + b'{"format": 2, "id": "b"}\n', "line 2 has results format 2; upgrade"),
        (b'{"form\n' + WHOLE, "line 1 is not a benchmark record"),
        (b'{"input": "cat.png"}', "line 1 is not a benchmark record"),
    ],
)
def test_other_contents_are_refused_and_left_alone(tmp_path, text, message):
    (tmp_path / "results.jsonl").write_bytes(text)
    with pytest.raises(TipiError, match=message), open_results(tmp_path):
        pass
    assert (tmp_path / "results.jsonl").read_bytes() == text


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    with open_results(tmp_path) as results:
        results.add({"id": "a"})
        with pytest.raises(TipiError, match="another run"), open_results(tmp_path):
            pass
    with open_results(tmp_path) as results:
        assert list(results.records) == ["a"]
