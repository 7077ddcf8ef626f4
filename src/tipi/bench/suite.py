"""The schema of a suite file. docs/bench.md describes every key."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tipi.common.errors import TipiError
from tipi.data.corruptions import CORRUPTIONS
from tipi.data.datasets import CORRUPTED
from tipi.data.official import OFFICIAL
from tipi.data.streams import NONE, Order, Schedule


def _distinct[T](values: list[T]) -> list[T]:
    for value in values:
        if values.count(value) > 1:
            raise ValueError(f"{value!r} is listed twice")
    return values


def _beside_suite(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


type Several[T] = Annotated[list[T], Field(min_length=1), AfterValidator(_distinct)]
Seed = Annotated[int, Field(ge=0)]
Index = Annotated[int, Field(ge=0)]
Severity = Annotated[int, Field(ge=1, le=5)]
Location = Annotated[Path, Field(strict=False), AfterValidator(_beside_suite)]


class SuiteTable(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class MethodEntry(SuiteTable):
    name: str
    label: str = ""
    options: dict[str, Any] = {}
    source_data: bool = False
    batch_sizes: Several[PositiveInt] | None = None
    seeds: Several[Seed] | None = None
    data: Several[str] | None = None
    streams: Several[str] | None = None

    @model_validator(mode="after")
    def _name_it(self) -> Self:
        if "method" in self.options:
            raise ValueError("there is no option method; `name` chooses the method")
        self.label = self.label or _label(self.name, self.options)
        return self

    def with_options(self, more: dict[str, Any]) -> Self:
        options = self.options | more
        automatic = self.label == _label(self.name, self.options)
        label = _label(self.name, options) if automatic else _label(self.label, more)
        return self.model_copy(update={"options": options, "label": label})


def _label(name: str, options: dict[str, Any]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in options.items())])


class DataSource(SuiteTable):
    source: str
    root: Location | None = None
    split: str | None = None
    limit: PositiveInt | None = None
    bit_depth: int | None = None

    @field_validator("source")
    @classmethod
    def _locate(cls, source: str, info: ValidationInfo) -> str:
        return source if source in OFFICIAL else str(_beside_suite(Path(source), info))


class SourceData(DataSource):
    limit: PositiveInt = 2000


class DataEntry(DataSource):
    label: str
    model: str
    weights: Location | None = None
    preset: str | None = None
    corruptions: Annotated[list[str], AfterValidator(_distinct)] = []
    severities: Several[Severity] = [5]
    crop: bool = True
    classes: Several[Index] | None = None
    source_data: SourceData | None = None

    @field_validator("model")
    @classmethod
    def _locate_model(cls, model: str, info: ValidationInfo) -> str:
        path = _beside_suite(Path(model), info)
        return str(path) if path.exists() or model.startswith(".") else model

    @field_validator("corruptions", mode="before")
    @classmethod
    def _expand(cls, corruptions: object) -> object:
        return list(CORRUPTIONS) if corruptions == "all" else corruptions

    @model_validator(mode="after")
    def _check_shifts(self) -> Self:
        if self.source in CORRUPTED:
            if not self.corruptions:
                raise ValueError(f'{self.source} needs corruptions: a list, or "all"')
        elif unknown := [name for name in self.corruptions if name not in (*CORRUPTIONS, NONE)]:
            raise ValueError(f"no corruption {unknown[0]!r}; choose from {', '.join(CORRUPTIONS)}")
        if "severities" in self.model_fields_set and not self.corruptions:
            raise ValueError("severities need corruptions; add some, or remove severities")
        return self


class StreamEntry(SuiteTable):
    kind: Schedule = "reset"
    order: Order = "shuffled"
    concentration: Annotated[float, Field(gt=0)] | None = None
    passes: PositiveInt = 1
    label: str = ""

    @model_validator(mode="after")
    def _name_it(self) -> Self:
        words: list[str] = [self.kind]
        if self.order == "dirichlet":
            self.concentration = self.concentration or 0.1
            words.append(f"dirichlet {self.concentration:g}")
        elif self.concentration:
            raise ValueError('a concentration needs order = "dirichlet"')
        elif self.order == "sorted":
            words.append("sorted")
        if self.passes > 1:
            words.append(f"{self.passes} passes")
        self.label = self.label or ", ".join(words)
        return self


class Suite(SuiteTable):
    title: str
    batch_sizes: Several[PositiveInt]
    seeds: Several[Seed] = [0]
    methods: Several[MethodEntry]
    data: Several[DataEntry]
    streams: Several[StreamEntry] = [StreamEntry()]

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        known = {
            "data": _distinct([entry.label for entry in self.data]),
            "streams": _distinct([entry.label for entry in self.streams]),
        }
        for method in self.methods:
            for key, labels in known.items():
                if unknown := [x for x in getattr(method, key) or [] if x not in labels]:
                    raise ValueError(
                        f"method {method.label!r} names {key} {unknown[0]!r}; choose from {labels}"
                    )
        return self


def load_suite(path: Path) -> Suite:
    try:
        table = {"title": path.stem, **tomllib.loads(path.read_text("utf-8-sig"))}
        return Suite.model_validate(table, context=path.absolute().parent)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise TipiError(f"{path} is not TOML in UTF-8: {error}") from None
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = "".join(f"[{x + 1}]" if isinstance(x, int) else f".{x}" for x in problem["loc"])
            message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
            problems.append(f"{key[1:] or 'suite'}: {message.removeprefix('Value error, ')}")
        raise TipiError(f"{path}: {'; '.join(problems)}") from None
