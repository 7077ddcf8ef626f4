import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tipi.core.adapter import Adapter


def metrics(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("crop", [True, False])
def test_an_image_file_gets_the_librarys_labels(server, library, model, png, crop):
    preprocessing = model().preprocessing
    pixels = preprocessing.fit(np.array(Image.open(io.BytesIO(png))), crop=crop)
    expected = library()(preprocessing.tensor(pixels[None])).softmax(1)[0].topk(5)
    params = {} if crop else {"crop": "false"}
    answer = server.post("/streams/front door/predict", content=png, params=params).json()
    assert answer["stream"] == "front door"
    assert answer["labels"] == [
        {"class_index": index, "label": f"class {index}", "confidence": pytest.approx(p, abs=2e-6)}
        for p, index in zip(expected.values.tolist(), expected.indices.tolist(), strict=True)
    ]


def test_a_bad_image_makes_no_stream(server, png, monkeypatch):
    def refusal(path="/streams/a/predict", **request):
        response = server.post(path, **request)
        return f"{response.status_code} {response.json()['error']}"

    assert refusal(content=b"").startswith("400 the request's body: not a readable image")
    assert refusal(content=png[:200]).startswith("400 the request's body: cannot be read")
    assert "--data-binary" in refusal(content=b"photo.jpg")
    assert "--data-binary" in refusal(files={"file": png})
    assert refusal(content=png, params={"crop": "maybe"}).startswith("400 crop")
    assert "cannot name a stream" in refusal("/streams/%2e%2e/predict", content=png)
    assert refusal("/streams/..%2fa/predict", content=png).startswith("404 there is no route")
    monkeypatch.setattr("tipi.data.images.MAX_PIXELS", 100)
    assert "20x12 is larger than the limit" in refusal(content=png)
    assert server.streams() == {}


def test_inspect_reset_and_delete(server, library, batch):
    adapter = library()
    adapter(batch(1, 32))
    server.infer(batch(1, 32), "a")
    server.infer(batch(), "b")
    own = {"name": "a", "in_memory": True, "saved": False, "error": None}
    assert server.get("/streams/a").json() == own | asdict(adapter.status())

    assert server.post("/streams/a/reset").json() == own | asdict(library().status())
    assert torch.equal(server.infer(batch(), "a"), library()(batch()))

    assert server.delete("/streams/a").status_code == 204
    assert list(server.streams()) == ["b"]
    for verb, path in (("GET", ""), ("DELETE", ""), ("POST", "/reset")):
        assert server.request(verb, f"/streams/a{path}").status_code == 404


def test_metrics(start, batch):
    server = start("tipi")
    x = batch()
    x[0] = torch.inf
    server.infer(x, "a")
    seen = metrics(server)
    assert seen["tipi_request_seconds_count", "infer", "200"] == 1
    assert seen["tipi_drift", "a"] == server.streams()["a"]["drift"] > 0
    assert seen["tipi_skipped_total", "non-finite input", "a"] == 1
    assert (seen["tipi_samples_total", "a"], seen["tipi_updates_total", "a"]) == (4, 1)

    server.delete("/streams/a")
    for path in ("/a", "/streams/a", "/v2/models/a"):
        server.get(path)
    assert not [key for key in metrics(server) if {"a", "/a", "/streams/a"} & set(key)]


def test_metrics_show_the_default_methods_mode(start, batch):
    server = start("tipi-stream")
    server.infer(batch(), "a")
    assert metrics(server)["tipi_mode", "holding", "a"] == 1


def test_the_stream_limit(start, png):
    server = start(streams=1)

    def status(stream):
        return server.post(f"/streams/{stream}/predict", content=png).status_code

    assert [status("a"), status("b"), status("a")] == [200, 429, 200]
    server.delete("/streams/a")
    assert status("b") == 200


def test_a_busy_server_refuses_at_once_and_still_reports(start, png, until, monkeypatch):
    server, go, forward = start(queue=2), threading.Event(), Adapter.forward
    monkeypatch.setattr(Adapter, "forward", lambda *call: go.wait(60) and forward(*call))
    with ThreadPoolExecutor(2) as pool:
        held = [pool.submit(server.post, f"/streams/{name}/predict", content=png) for name in "ab"]
        try:
            until(lambda: metrics(server)["tipi_queued_requests",] == 2)
            refused = server.post("/streams/c/predict", content=png)
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert server.get("/v2/health/live").status_code == 200
        finally:
            go.set()
    assert [each.result().status_code for each in held] == [200, 200]
    assert list(server.streams()) == ["a", "b"]


def test_a_stop_finishes_one_step_and_refuses_those_waiting(start, png, until, monkeypatch):
    server, turn, forward = start(), threading.Barrier(2, timeout=60), Adapter.forward

    def held(*call):
        turn.wait()
        turn.wait()
        return forward(*call)

    monkeypatch.setattr(Adapter, "forward", held)
    with ThreadPoolExecutor(2) as pool:
        sent = [pool.submit(server.post, "/streams/a/predict", content=png) for _ in range(2)]
        turn.wait()
        until(lambda: metrics(server)["tipi_queued_requests",] == 2)
        server.stop()
        turn.wait()
    assert sorted(each.result().status_code for each in sent) == [200, 503]


@pytest.mark.parametrize(("length", "status"), [(10**12, b"413"), (100, b"408")])
def test_a_body_that_never_comes_does_not_keep_its_place(server, monkeypatch, length, status):
    monkeypatch.setattr("tipi.serve.intake.UPLOAD_SECONDS", 0.05)
    head = (
        f"POST /streams/a/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", server.base_url.port), 60) as connection:
        connection.sendall(head.encode())
        assert connection.recv(100).split()[1] == status
    assert metrics(server)["tipi_queued_requests",] == 0


def test_a_failed_step_changes_nothing(server, batch, png, monkeypatch):
    def fail(*_):
        raise MemoryError

    server.infer(batch(), "a")
    before = server.streams()
    monkeypatch.setattr(Adapter, "forward", fail)
    with pytest.raises(Exception, match="see its log"):
        server.infer(batch(), "a", sequence_start=True)
    assert server.post("/streams/b/predict", content=png).status_code == 500
    assert server.streams() == before


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_without_a_token_web_pages_are_kept_out(server, png, headers, status):
    assert server.post("/streams/a/predict", content=png, headers=headers).status_code == status
    assert bool(server.streams()) == (status == 200)


def test_a_token_guards_all_but_the_probes(start, batch):
    server = start(token="secret")
    for given in (b"", b"Bearer", b"Bearer wrong", b"Basic secret", b"Bearer s\xe9cret"):
        for path in ("/streams", "/metrics", "/v2", "/streams/a/v2/health/live"):
            assert server.get(path, headers={"Authorization": given}).status_code == 401
    assert server.get("/v2/health/ready").status_code == 200
    with pytest.raises(Exception, match="token is missing"):
        server.infer(batch(), "a")
    headers = {"Authorization": "Bearer secret", "Host": "proxy.example"}
    server.infer(batch(), "a", headers=headers.copy())
    assert server.get("/streams/a", headers=headers).json()["samples"] == 4
