"""The Open Inference Protocol's messages, with its binary tensor and sequence extensions."""

import math
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from tipi.common.errors import TipiError
from tipi.serve.limits import Refusal

EXTENSIONS = ("binary_tensor_data", "sequence", "sequence(string_id)")
JSON_LENGTH = "Inference-Header-Content-Length"
INPUT, OUTPUT, DATATYPE = "input", "output", "FP32"
_WIRE = np.dtype("<f4")


class _Message(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)


class _InputParameters(_Message):
    binary_data_size: int | None = None


class _Input(_Message):
    name: str
    shape: list[int] = Field(max_length=8)
    datatype: str
    parameters: _InputParameters | None = None
    data: list[Any] | None = None


class _OutputParameters(_Message):
    # Ignoring `classification` or shared memory would give an answer that the client misreads.
    model_config = ConfigDict(extra="forbid")
    binary_data: bool | None = None


class _Output(_Message):
    name: str
    parameters: _OutputParameters | None = None


class Parameters(_Message):
    sequence_id: Annotated[int, Field(ge=0, lt=2**64)] | str = ""
    sequence_start: bool = False
    sequence_end: bool = False
    binary_data_output: bool = False


class Inference(_Message):
    """The JSON part of an inference request."""

    id: str | None = None
    parameters: Parameters | None = None
    inputs: list[_Input] = Field(min_length=1, max_length=1)
    outputs: list[_Output] | None = Field(None, max_length=1)

    @classmethod
    def read(cls, body: bytes, json_length: str | None) -> tuple[Self, memoryview]:
        """Split a body into the request and the binary data after it."""
        length = json_length or str(len(body))
        if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
            raise TipiError(f"{JSON_LENGTH} is {length!r}; give the JSON part's length in bytes")
        try:
            request = cls.model_validate_json(body[: int(length)])
        except ValidationError as error:
            first = error.errors()[0]
            raise TipiError(
                f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}; "
                "send an Open Inference Protocol request with one input"
            ) from error
        if request.outputs and request.outputs[0].name != OUTPUT:
            raise TipiError(f"there is no output {request.outputs[0].name!r}; ask for {OUTPUT!r}")
        return request, memoryview(body)[int(length) :]

    @property
    def options(self) -> Parameters:
        return self.parameters or Parameters()

    def stream(self, in_path: str | None) -> str | None:
        """The stream's name. A proxy has routed by the one in the path, so the two must agree."""
        name = str(self.options.sequence_id or "") or in_path
        if in_path not in (None, name):
            raise TipiError(f"sequence_id is {name!r} but the path has {in_path!r}; give one name")
        if name is None and (self.options.sequence_start or self.options.sequence_end):
            raise TipiError("sequence_start and sequence_end need a stream; give a sequence_id")
        return name

    def batch(self, binary: memoryview, sample: tuple[int, ...], most: int) -> NDArray[np.float32]:
        """The input, which must hold from 1 to `most` samples of the shape `sample`."""
        [given] = self.inputs
        if (given.name, given.datatype, tuple(given.shape[1:])) != (INPUT, DATATYPE, sample):
            raise TipiError(
                f"the input is {given.name!r}, {given.datatype} of shape {given.shape}; "
                f"send {INPUT!r}, {DATATYPE} of shape {[-1, *sample]}"
            )
        if not 1 <= (rows := given.shape[0]) <= most:
            status = 413 if rows > most else 400
            raise Refusal(status, f"the batch has {rows} samples; send from 1 to {most}")
        values = _values(given, binary)
        if values.shape not in ((math.prod(given.shape),), tuple(given.shape)):
            raise TipiError(
                f"the data has shape {list(values.shape)}; send what fills {given.shape}"
            )
        return values.reshape(given.shape)

    def answer(self, model: str, scores: NDArray[np.float32]) -> tuple[bytes, bytes]:
        """The response's JSON part, and the binary data after it, if that was asked for."""
        own = self.outputs[0].parameters if self.outputs else None
        as_binary = self.options.binary_data_output
        if own and own.binary_data is not None:
            as_binary = own.binary_data
        binary = scores.astype(_WIRE).tobytes() if as_binary else b""
        output = describe(OUTPUT, scores.shape) | (
            {"parameters": {"binary_data_size": len(binary)}}
            if as_binary
            else {"data": scores.ravel().tolist()}
        )
        response = {"model_name": model, "id": self.id or "", "outputs": [output]}
        return to_json(response, inf_nan_mode="null"), binary


def describe(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPE, "shape": shape}


def _values(given: _Input, binary: memoryview) -> NDArray[np.float32]:
    declared = given.parameters.binary_data_size if given.parameters else None
    if (declared is None) == (given.data is None):
        raise TipiError("the input needs data or binary_data_size; give exactly one")
    if (declared or 0) != len(binary):
        raise TipiError(
            f"binary_data_size is {declared}, but {len(binary)} bytes follow the JSON part; "
            f"check it and {JSON_LENGTH}"
        )
    try:
        return np.array(np.frombuffer(binary, _WIRE) if binary else given.data, np.float32)
    except (ValueError, TypeError, OverflowError) as error:
        raise TipiError(f"the data is not an array of {DATATYPE}; send numbers only") from error
