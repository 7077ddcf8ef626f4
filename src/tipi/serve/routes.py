"""The routes: the Open Inference Protocol's, and the plain ones for streams."""

from importlib.metadata import version
from typing import Any

import torch
from fastapi import APIRouter, Request, Response
from torch import Tensor

from tipi.data.dataset import Pixels
from tipi.serve import protocol
from tipi.serve.classifier import Classifier
from tipi.serve.intake import Intake
from tipi.serve.limits import Refusal
from tipi.serve.protocol import JSON_LENGTH, Inference
from tipi.serve.streams import Streams

Json = dict[str, Any]


def protocol_routes(classifier: Classifier, streams: Streams, intake: Intake) -> APIRouter:
    router = APIRouter(prefix="/v2")
    server = {"name": "tipi", "version": version("tipi-tta"), "extensions": protocol.EXTENSIONS}

    def check(model: str) -> None:
        if model != classifier.name:
            raise Refusal(404, f"there is no model {model!r}; ask for {classifier.name!r}")

    def read(body: bytes, json_length: str | None) -> tuple[Inference, Tensor]:
        inference, binary = Inference.read(body, json_length)
        batch = inference.batch(binary, classifier.sample, intake.limits.batch)
        return inference, torch.from_numpy(batch)

    def answer(inference: Inference, stream: str | None, x: Tensor) -> Tensor:
        if stream is None:
            return classifier.scores(classifier.origin.predict(x))
        first, last = inference.options.sequence_start, inference.options.sequence_end
        return classifier.scores(streams.learn(stream, x, first=first, last=last))

    @router.get("")
    async def server_metadata() -> Json:
        return server

    @router.get("/health/live")
    @router.get("/health/ready")
    async def health() -> Json:
        return {"live": True, "ready": True}

    @router.get("/models/{model}/ready")
    async def model_ready(model: str) -> Json:
        check(model)
        return {"name": model, "ready": True}

    @router.get("/models/{model}")
    async def model_metadata(model: str) -> Json:
        check(model)
        return {
            "name": model,
            "platform": "pytorch",
            "inputs": [protocol.describe(protocol.INPUT, (-1, *classifier.sample))],
            "outputs": [protocol.describe(protocol.OUTPUT, (-1, len(classifier.labels)))],
        }

    @router.post("/models/{model}/infer")
    async def infer(model: str, request: Request) -> Response:
        check(model)
        with intake.place():
            body = await intake.body(request)
            inference, x = await intake.decode(lambda: read(body, request.headers.get(JSON_LENGTH)))
            if stream := inference.stream(request.path_params.get("stream")):
                streams.admit(stream)  # so that a refusal does not wait in the queue
            scores = await intake.in_turn(lambda: answer(inference, stream, x))
        json, binary = inference.answer(model, scores.numpy())
        if not binary:
            return Response(json, media_type="application/json")
        headers = {JSON_LENGTH: str(len(json))}
        return Response(json + binary, headers=headers, media_type="application/octet-stream")

    return router


def stream_routes(classifier: Classifier, streams: Streams, intake: Intake) -> APIRouter:
    router = APIRouter(prefix="/streams")

    def answer(stream: str, pixels: Pixels) -> list[Json]:
        return classifier.likeliest(streams.learn(stream, classifier.preprocessing.tensor(pixels)))

    @router.get("")
    async def list_streams() -> Json:
        return {"streams": [stream.record() for stream in streams]}

    @router.get("/{stream}")
    async def inspect(stream: str) -> Json:
        return streams[stream].record()

    @router.post("/{stream}/predict")
    async def predict(stream: str, request: Request, crop: bool = True) -> Json:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise Refusal(415, "the body is a form; send the file alone: curl --data-binary @FILE")
        streams.admit(stream)
        with intake.place():
            body = await intake.body(request)
            pixels = await intake.decode(lambda: classifier.pixels(body, crop=crop))
            labels = await intake.in_turn(lambda: answer(stream, pixels))
        return {"stream": stream, "labels": labels}

    @router.post("/{stream}/reset")
    async def reset(stream: str) -> Json:
        with intake.place():
            return await intake.in_turn(lambda: streams.reset(stream))

    @router.delete("/{stream}", status_code=204)
    async def delete(stream: str) -> None:
        with intake.place():
            await intake.in_turn(lambda: streams.delete(stream))

    return router
