import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

INFER = "/v2/models/tiny/infer"
LENGTH = "Inference-Header-Content-Length"


def message(parameters=None, **changes):
    given = {"name": "input", "shape": [1, 3, 8, 8], "datatype": "FP32", "data": [0.5] * 192}
    return {"parameters": parameters or {"sequence_id": "a"}, "inputs": [given | changes]}


def test_health_and_metadata(server):
    with server.triton() as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("tiny")
        assert not client.is_model_ready("other")
        assert {"binary_tensor_data", "sequence"} < set(client.get_server_metadata()["extensions"])
        model = client.get_model_metadata("tiny")
        with pytest.raises(InferenceServerException, match="ask for 'tiny'"):
            client.get_model_metadata("other")
    assert model["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 3, 8, 8]}]
    assert model["outputs"] == [{"name": "output", "datatype": "FP32", "shape": [-1, 7]}]


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False, None])
def test_a_stream_answers_as_the_library_does(server, library, batch, binary_in, binary_out):
    outputs = None if binary_out is None else [triton.InferRequestedOutput("output", binary_out)]
    adapter = library()
    for seed in range(3):
        answer = server.infer(batch(seed), "a", binary=binary_in, outputs=outputs)
        assert torch.equal(answer, adapter(batch(seed)))


def test_plain_json_may_be_nested_and_gets_its_id_back(server, library, batch):
    request = message(shape=[4, 3, 8, 8], data=batch().tolist()) | {"id": "17"}
    answer = server.post(INFER, json=request).json()
    assert (answer["id"], answer["model_name"]) == ("17", "tiny")
    assert answer["outputs"][0]["data"] == library()(batch()).flatten().tolist()


def test_an_output_overrides_the_requests_choice_of_binary(server):
    request = message({"binary_data_output": True})
    assert LENGTH in server.post(INFER, json=request).headers
    request["outputs"] = [{"name": "output", "parameters": {"binary_data": False}}]
    assert len(server.post(INFER, json=request).json()["outputs"][0]["data"]) == 7


def test_concurrent_streams_never_affect_one_another(server, library, batch):
    def feed(stream):
        return [server.infer(stream * batch(seed, 16), stream) for seed in range(4)]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(feed, (1, 2, 3, 200)))
    for stream, got in zip((1, 2, 3, 200), answers, strict=True):
        adapter = library()
        assert all(torch.equal(got[seed], adapter(stream * batch(seed, 16))) for seed in range(4))
    assert set(server.streams()) == {"1", "2", "3", "200"}


def test_no_sequence_learns_nothing(server, library, batch):
    for seed in range(2):
        assert torch.equal(server.infer(batch(seed), 0), library().predict(batch(seed)))
    assert server.streams() == {}


def test_a_sequence_starts_afresh_and_ends_by_being_deleted(server, library, batch):
    server.infer(batch(1, 32), "a")
    adapter = library()
    assert torch.equal(server.infer(batch(), "a", sequence_start=True), adapter(batch()))
    assert server.streams()["a"]["samples"] == 4
    assert torch.equal(server.infer(batch(2), "a", sequence_end=True), adapter(batch(2)))
    assert server.streams() == {}


def test_the_stream_may_be_in_the_path_for_a_proxy(server, batch):
    server.infer(batch(), path="/streams/7")
    server.infer(batch(), 7, path="/streams/7")
    with pytest.raises(InferenceServerException, match="give one name"):
        server.infer(batch(), "8", path="/streams/7")
    assert {name: record["samples"] for name, record in server.streams().items()} == {"7": 8}


@pytest.mark.parametrize("binary", [True, False])
def test_a_nan_spoils_only_its_own_row(server, batch, binary):
    x = batch()
    x[1, 0, 0, 0] = torch.nan
    answer = server.infer(x, "a", outputs=[triton.InferRequestedOutput("output", binary)])
    assert answer.isfinite().all(1).tolist() == [True, False, True, True]
    assert server.streams()["a"]["skipped"]["non-finite input"] == 1


def binary(size, sent, length=None):
    head = json.dumps(message(data=None, parameters={"sequence_id": "a"}))
    head = head.replace('"data": null', f'"parameters": {{"binary_data_size": {size}}}')
    return {"content": head.encode() + bytes(sent), "headers": {LENGTH: length or str(len(head))}}


RESTART = {"sequence_id": "a", "sequence_start": True, "sequence_end": True}
BAD = {
    "not JSON": ({"content": b"\xff{"}, 400, "Invalid JSON"),
    "deep JSON": ({"content": b"[" * 5000}, 400, "Invalid JSON"),
    "no input": ({"json": {"inputs": []}}, 400, "inputs"),
    "name": ({"json": message(name="x")}, 400, "send 'input'"),
    "datatype": ({"json": message(datatype="FP64")}, 400, "FP32"),
    "shape": ({"json": message(RESTART, shape=[1, 8, 8, 3])}, 400, "[-1, 3, 8, 8]"),
    "no shape": ({"json": message(shape=[])}, 400, "[-1, 3, 8, 8]"),
    "no rows": ({"json": message(shape=[0, 3, 8, 8], data=[])}, 400, "from 1 to 32"),
    "many rows": ({"json": message(shape=[10**30, 3, 8, 8])}, 413, "from 1 to 32"),
    "short data": ({"json": message({"sequence_id": "new"}, data=[1])}, 400, "fills"),
    "channels last": ({"json": message(data=[[[[0] * 3] * 8] * 8])}, 400, "fills"),
    "ragged data": ({"json": message(data=[[1], [1, 2]])}, 400, "numbers only"),
    "words": ({"json": message(data=["x"] * 192)}, 400, "numbers only"),
    "no data": ({"json": message(data=None)}, 400, "exactly one"),
    "output": ({"json": message() | {"outputs": [{"name": "y"}]}}, 400, "ask for 'output'"),
    "classification": (
        {
            "json": message()
            | {"outputs": [{"name": "output", "parameters": {"classification": 1}}]}
        },
        400,
        "classification",
    ),
    "path in name": ({"json": message({"sequence_id": "../a"})}, 400, "cannot name a stream"),
    "id of no kind": ({"json": message({"sequence_id": True})}, 400, "sequence_id"),
    "start alone": ({"json": message({"sequence_start": True})}, 400, "need a stream"),
    "short binary": (binary(768, 700), 400, "700 bytes follow"),
    "odd binary": (binary(7, 7), 400, "FP32"),
    "empty binary": (binary(0, 0), 400, "fills"),
    "length in words": (binary(768, 768, "many"), 400, LENGTH),
    "length past the end": (binary(768, 768, "99999"), 400, LENGTH),
    "compressed": ({"content": b"x", "headers": {"Content-Encoding": "gzip"}}, 415, "compressed"),
    "large": ({"content": bytes(100_001)}, 413, "100,000 bytes"),
    "large, in chunks": ({"content": [bytes(60_000)] * 2}, 413, "100,000 bytes"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_refused_and_changes_nothing(server, case):
    request, status, cause = BAD[case]
    server.post(INFER, **binary(768, 768)).raise_for_status()
    before = server.streams()
    response = server.post(INFER, **request)
    assert response.status_code == status
    assert cause in response.json()["error"]
    assert server.streams() == before
