import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tipi.bench.folder import log_failure
from tipi.bench.results import open_results
from tipi.common.files import replacing

WRITER = """
import sys
from pathlib import Path
from tipi.common.files import replacing
with replacing(Path(sys.argv[1])) as draft:
    draft.mkdir()
    print(draft, flush=True)
    sys.stdin.read()
"""


def write(path, content=b"new"):
    with replacing(path) as draft:
        draft.write_bytes(content)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@contextmanager
def full_disk():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_draft_is_kept_while_its_process_lives_and_cleared_once_it_is_killed(tmp_path):
    (tmp_path / ".partial-notes.lock").touch()
    command = [sys.executable, "-c", WRITER, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        draft = tmp_path / writer.stdout.readline().decode().strip()
        write(tmp_path / "out")
        assert draft.name == "out"
        assert draft.is_dir()
        writer.kill()
    write(tmp_path / "out")
    assert names(tmp_path) == [".partial-notes.lock", "out"]


def test_writers_to_one_path_leave_each_others_drafts_alone(tmp_path):
    contents = [bytes([number]) * 1000 for number in range(100)]
    with replacing(tmp_path / "out") as draft, ThreadPoolExecutor(4) as pool:
        draft.write_bytes(b"last")
        list(pool.map(lambda content: write(tmp_path / "out", content), contents))
        assert (tmp_path / "out").read_bytes() in contents
    assert (names(tmp_path), (tmp_path / "out").read_bytes()) == (["out"], b"last")


def test_a_file_system_without_locks_is_still_written_to(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with replacing(tmp_path / "a") as draft:
        draft.touch()
        write(tmp_path / "b")
    assert names(tmp_path) == ["a", "b"]


def add_result(path):
    with open_results(path.parent) as results:
        results.add({"id": "x" * 200})


WRITES = {
    "out": lambda path: write(path, bytes(200)),
    "results.jsonl": add_result,
    "failures.log": lambda path: log_failure(path.parent, "x" * 200),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_failed_write_names_its_file(tmp_path, name):
    with pytest.raises(OSError) as error, full_disk():
        WRITES[name](tmp_path / name)
    assert error.value.errno == errno.EFBIG
    assert str(error.value).endswith(f": {str(tmp_path / name)!r}")
    assert not list(tmp_path.glob(".partial-*"))


def test_an_error_names_the_destination_in_place_of_the_draft_and_of_no_other_file(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(OSError) as error:
        write(tmp_path / "folder")
    assert (error.value.filename, error.value.filename2) == (str(tmp_path / "folder"), None)
    with pytest.raises(FileNotFoundError, match="input"), replacing(tmp_path / "out"):
        (tmp_path / "input").read_bytes()
