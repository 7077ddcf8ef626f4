import random
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from datetime import datetime

import pytest

from tipi.common.errors import TipiError
from tipi.data.download import ATTEMPTS, provide

BODY = random.Random(0).randbytes(5000)
PAGE = b"<!DOCTYPE html><html><body>Too many requests</body></html>"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_file_is_fetched_once(host, tmp_path):
    file = host.offer("a.bin", BODY)
    for download in (True, True, False):
        assert provide(file, tmp_path, download=download) == tmp_path / "a.bin"
    assert contents(tmp_path) == {"a.bin": BODY}
    assert host.requests == [("a.bin", None)]


@pytest.mark.parametrize(("ranges", "asked"), [(True, "bytes=2500-"), (False, "bytes=1500-")])
def test_cut_connections_are_resumed_or_restarted(host, tmp_path, ranges, asked):
    host.cuts, host.ranges = [1000, 1500], ranges
    provide(host.offer("a.bin", BODY), tmp_path, download=True)
    assert contents(tmp_path) == {"a.bin": BODY}
    assert [header for _, header in host.requests] == [None, "bytes=1000-", asked]


def test_a_later_run_resumes_what_a_failed_one_left(host, tmp_path):
    file, host.cuts = host.offer("a.bin", BODY), [100] + [0] * ATTEMPTS
    with pytest.raises(TipiError, match="run again to resume"):
        provide(file, tmp_path, download=True)
    assert contents(tmp_path) == {"a.bin.part": BODY[:100]}
    provide(file, tmp_path, download=True)
    assert contents(tmp_path) == {"a.bin": BODY}
    assert host.requests[-1] == ("a.bin", "bytes=100-")


def test_progress_renews_the_tries(host, tmp_path):
    host.cuts = [100, *[0] * (ATTEMPTS - 1)] * 2 + [100] * ATTEMPTS
    provide(host.offer("a.bin", BODY), tmp_path, download=True)
    assert contents(tmp_path) == {"a.bin": BODY}
    assert host.waits == [1, 2, 4, 8] * 2


def test_the_same_bytes_again_are_no_progress(host, tmp_path):
    host.cuts, host.ranges = [200, 100] * 50, False
    with pytest.raises(TipiError, match="could not download"):
        provide(host.offer("a.bin", BODY), tmp_path, download=True)
    assert len(host.requests) == 1 + ATTEMPTS


def test_a_busy_server_is_waited_for_and_told_who_asks(host, tmp_path, monkeypatch):
    class Clock(datetime):
        now = staticmethod(lambda zone: datetime(2030, 1, 1, tzinfo=zone))

    monkeypatch.setattr("tipi.data.download.datetime", Clock)
    dates = "Tue, 01 Jan 2030 00:02:00 GMT", "Mon Jan  1 00:00:00 2029"
    host.refusals = [(429, "30"), (503, dates[0]), (503, dates[1]), (429, "soon")]
    provide(host.offer("a.bin", BODY), tmp_path, download=True)
    assert contents(tmp_path) == {"a.bin": BODY}
    assert host.waits == [30, 120, 4, 8]
    assert [agent.partition("/")[0] for agent in host.agents] == ["tipi-tta"]


@pytest.mark.parametrize(
    ("asked", "message", "waits"),
    [("301", "wait of 301 s", []), ("300", "429", [300] * (ATTEMPTS - 1))],
)
def test_waiting_is_bounded(host, tmp_path, asked, message, waits):
    host.refusals = [(429, asked)] * 50
    with pytest.raises(TipiError, match=message):
        provide(host.offer("a.bin", BODY), tmp_path, download=True)
    assert host.waits == waits


def test_a_run_killed_after_the_last_byte_is_finished(host, tmp_path):
    (tmp_path / "a.bin.part").write_bytes(BODY)
    provide(host.offer("a.bin", BODY), tmp_path, download=True)
    assert contents(tmp_path) == {"a.bin": BODY}


def test_a_wrong_partial_file_is_discarded_and_the_next_run_succeeds(host, tmp_path):
    file = host.offer("a.bin", BODY)
    (tmp_path / "a.bin.part").write_bytes(b"something else")
    with pytest.raises(TipiError, match="not the published file"):
        provide(file, tmp_path, download=True)
    assert contents(tmp_path) == {}
    assert provide(file, tmp_path, download=True).read_bytes() == BODY


@pytest.mark.parametrize("md5", ["0" * 32, None])
@pytest.mark.parametrize("content_type", ["text/html; charset=utf-8", "application/x-tar"])
def test_an_error_page_is_never_kept(host, tmp_path, md5, content_type):
    host.content_type = content_type
    with pytest.raises(TipiError, match=r"web page|not the published file"):
        provide(replace(host.offer("a.tar", PAGE), md5=md5), tmp_path, "a", download=True)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(("files", "cause"), [({"a.bin": PAGE}, "web page"), ({}, "404")])
def test_a_server_error_does_not_cost_the_bytes_already_fetched(host, tmp_path, files, cause):
    file = host.offer("a.bin", BODY)
    host.files, host.ranges, host.content_type = files, False, "text/html"
    (tmp_path / "a.bin.part").write_bytes(BODY[:9])
    with pytest.raises(TipiError, match=cause):
        provide(file, tmp_path, download=True)
    assert contents(tmp_path) == {"a.bin.part": BODY[:9]}
    assert len(host.requests) == 1


def test_a_silent_server_times_out(host, tmp_path, monkeypatch):
    monkeypatch.setattr("tipi.data.download.TIMEOUT_SECONDS", 0.02)
    over = threading.Event()
    host.before_answering, host.handle_error = over.wait, lambda *_: None
    try:
        with pytest.raises(TipiError, match="timed out"):
            provide(host.offer("a.bin", BODY), tmp_path, download=True)
    finally:
        over.set()


def test_processes_that_want_one_archive_fetch_it_once(host, tmp_path, tar):
    file = host.offer("a.tar", tar({"a/x": BODY}))
    script = (
        "from pathlib import Path; from tipi.data.download import Download, provide\n"
        "print(flush=True)\n"
        f"path = provide({file!r}, Path({str(tmp_path)!r}), 'a/x', download=True)\n"
        "print(len(path.read_bytes()))"
    )
    started = threading.Event()
    host.before_answering = started.wait
    workers = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(2)
    ]
    for worker in workers:
        worker.stdout.readline()
    threading.Timer(0.2, started.set).start()
    assert [int(worker.communicate()[0]) for worker in workers] == [len(BODY)] * 2
    assert len(host.requests) == 1


def test_an_archive_fetched_by_hand_is_checked_unpacked_and_kept(host, tmp_path, tar):
    packed = tar({"./a/x": BODY})
    file = host.offer("a.tar", packed)
    (tmp_path / "a.tar").write_bytes(packed[:-1])
    with pytest.raises(TipiError, match="not the published file"):
        provide(file, tmp_path, "a", download=True)
    assert contents(tmp_path) == {"a.tar": packed[:-1]}
    (tmp_path / "a.tar").write_bytes(packed)
    provide(file, tmp_path, "a", download=False)
    assert contents(tmp_path) == {"a.tar": packed, "a/x": BODY}
    assert not host.requests


def test_unpacking_keeps_existing_files_and_clears_a_killed_attempt(host, tmp_path, tar):
    for name in ("a/x", ".a.tar.unpacking/a/half"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(b"old")
    packed = tar({"a/x": b"new", "a/y": b"new"})
    provide(host.offer("a.tar", packed), tmp_path, "a/y", download=True)
    assert contents(tmp_path) == {"a.tar": packed, "a/x": b"old", "a/y": b"new"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("../../escaped", b"x"),
        ("a/../../escaped", b"x"),
        ("{outside}/escaped", b"x"),
        ("a/link", (tarfile.SYMTYPE, "../..")),
        ("a/link", (tarfile.LNKTYPE, "a/x")),
        ("a/pipe", (tarfile.FIFOTYPE, "")),
    ],
)
def test_unpacking_stays_inside_its_folder(host, tmp_path, tar, name, content):
    packed = tar({"a/x": BODY, name.format(outside=tmp_path): content})
    with pytest.raises(TipiError, match="not a plain file inside"):
        provide(host.offer("a.tar", packed), tmp_path / "root", "a", download=True)
    assert contents(tmp_path) == {"root/a.tar": packed}


def test_a_truncated_archive_unpacks_nothing(host, tmp_path, tar):
    packed = tar({"a/x": BODY, "a/y": BODY})[:8000]
    with pytest.raises(TipiError, match="cannot be unpacked"):
        provide(replace(host.offer("a.tar", packed), md5=None), tmp_path, "a", download=True)
    assert contents(tmp_path) == {"a.tar": packed}


def test_an_archive_without_the_member_is_named(host, tmp_path, tar):
    with pytest.raises(TipiError, match="does not hold b"):
        provide(host.offer("a.tar", tar({"a/x": BODY})), tmp_path, "b", download=True)
