"""The schema of a suite file. docs/bench.md describes every key."""

import tomllib
from itertools import product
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

from tipi.bench.footage import Accident
from tipi.common.errors import TipiError
from tipi.data.corruptions import CAMERA_FAULTS, CORRUPTIONS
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
    search: dict[str, Several[Any]] | None = None
    source_data: bool = False
    batch_sizes: Several[PositiveInt] | None = None
    seeds: Several[Seed] | None = None
    data: Several[str] | None = None
    streams: Several[str] | None = None

    @model_validator(mode="after")
    def _name_it(self) -> Self:
        if "method" in self.options | (self.search or {}):
            raise ValueError("there is no option method; `name` chooses the method")
        if both := sorted(self.options.keys() & (self.search or {})):
            raise ValueError(f"{both[0]} is in both options and search; keep one")
        self.label = self.label or _label(self.name, self.options)
        return self

    def with_options(self, more: dict[str, Any]) -> Self:
        options = self.options | more
        automatic = self.label == _label(self.name, self.options)
        label = _label(self.name, options) if automatic else _label(self.label, more)
        search = self.search and {k: v for k, v in self.search.items() if k not in more}
        return self.model_copy(update={"options": options, "label": label, "search": search})

    def candidates(self) -> list[Self]:
        """An entry for each combination of the values that are searched."""
        grid = self.search or {}
        settings = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
        return [self.with_options(each) for each in settings]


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


class Tuning(DataSource):
    """What a search runs on. A key that is left out is the data entry's."""

    source: str = ""
    corruptions: Several[str]
    severities: Several[Severity] = [5]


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
    tuning: Tuning | None = None
    streams: Several[str] | None = None

    def for_tuning(self, tuning: Tuning) -> Self:
        own = {key: getattr(tuning, key) for key in tuning.model_fields_set}
        return self.model_copy(update=own | {"tuning": None})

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
        self._check_corruptions()
        if self.tuning:
            tuning = self.for_tuning(self.tuning)
            tuning._check_corruptions()
            shared = [name for name in tuning.corruptions if name in (self.corruptions or [NONE])]
            if shared and (tuning.source, tuning.split) == (self.source, self.split):
                raise ValueError(f"{shared[0]!r} is both tuned on and reported; keep it for one")
        return self

    def _check_corruptions(self) -> None:
        known = (*CORRUPTIONS, *CAMERA_FAULTS)
        if self.source in CORRUPTED:
            if not self.corruptions:
                raise ValueError(f'{self.source} needs corruptions: a list, or "all"')
        elif unknown := [name for name in self.corruptions if name not in (*known, NONE)]:
            raise ValueError(f"no corruption {unknown[0]!r}; choose from {', '.join(known)}")
        if "severities" in self.model_fields_set and not self.corruptions:
            raise ValueError("severities need corruptions; add some, or remove severities")


class StreamEntry(SuiteTable):
    kind: Schedule = "reset"
    order: Order = "shuffled"
    concentration: Annotated[float, Field(gt=0)] | None = None
    passes: PositiveInt = 1
    classes: PositiveInt | None = None
    shares: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1)] | None = None
    imbalance: Annotated[float, Field(gt=1)] | None = None
    turns: PositiveInt | None = None
    length: PositiveInt | None = None
    frames: PositiveInt = 1
    accident: Accident | None = None
    label: str = ""

    @property
    def is_uneven(self) -> bool:
        return bool(self.shares or self.imbalance)

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.shares and (self.classes or self.imbalance):
            raise ValueError(
                "shares say how many classes there are, and how uneven; keep only them"
            )
        if self.turns and not (self.classes or self.is_uneven):
            raise ValueError("turns need classes, shares or imbalance")
        if self.order == "burst" and not self.is_uneven:
            raise ValueError("a burst needs a rare class; add shares or imbalance")
        if self.length and self.length % self.frames:
            raise ValueError("length counts frames, so make it a multiple of frames")
        return self

    @model_validator(mode="after")
    def _name_it(self) -> Self:
        words: list[str] = [self.kind]
        if self.order == "dirichlet":
            self.concentration = self.concentration or 0.1
            words.append(f"dirichlet {self.concentration:g}")
        elif self.concentration:
            raise ValueError('a concentration needs order = "dirichlet"')
        elif self.order != "shuffled":
            words.append(self.order)
        others = [
            self.passes > 1 and f"{self.passes} passes",
            self.classes and f"{self.classes} class{'es' * (self.classes > 1)}",
            self.shares and ":".join(f"{share:g}" for share in self.shares),
            self.imbalance and f"long-tailed {self.imbalance:g}",
            self.turns and f"{self.turns} turns",
            self.frames > 1 and f"scenes of {self.frames}",
            self.length and f"length {self.length}",
            self.accident and f"{self.accident} frames",
        ]
        self.label = self.label or ", ".join([*words, *(str(each) for each in others if each)])
        return self


class Suite(SuiteTable):
    title: str
    batch_sizes: Several[PositiveInt]
    seeds: Several[Seed] = [0]
    methods: Several[MethodEntry]
    data: Several[DataEntry]
    streams: Several[StreamEntry] = [StreamEntry()]
    finalists: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        known = {
            "data": _distinct([entry.label for entry in self.data]),
            "streams": _distinct([entry.label for entry in self.streams]),
        }
        entries: list[MethodEntry | DataEntry] = [*self.methods, *self.data]
        for entry, (key, labels) in product(entries, known.items()):
            if unknown := [x for x in getattr(entry, key, None) or [] if x not in labels]:
                raise ValueError(
                    f"{entry.label!r} names {key} {unknown[0]!r}; choose from {labels}"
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
