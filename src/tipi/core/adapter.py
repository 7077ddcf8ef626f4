"""The one stateful wrapper: it admits a call, takes turns, counts, and owns rollback."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.common.precision import at_least_float32, bfloat16_pays
from tipi.common.trees import map_tensors, tensors_in
from tipi.core import storage
from tipi.core.cloning import Memo, clone
from tipi.core.copying import example
from tipi.core.failures import model_failures
from tipi.core.inputs import ModelInputs
from tipi.core.locking import LockedModule
from tipi.core.model_state import Savepoint
from tipi.core.network import Network
from tipi.core.probe import Probe
from tipi.core.state import AdapterState, Counts, leaves, without_inputs
from tipi.core.statistics import RUNNING, drift
from tipi.core.status import Status
from tipi.core.storage import File, Fingerprint
from tipi.methods import Method, Step
from tipi.methods.input_filter import attach


class Adapter(LockedModule):
    """A model that learns from its own inputs. Made by `tipi.adapt`."""

    def __init__(
        self,
        network: Network,
        method: Method,
        probe: Probe,
        *,
        seed: int,
        source_data: Iterable[Any] | None,
        bfloat16: bool | None,
    ) -> None:
        super().__init__()
        self.network, self.method, self.seed = network, method, int(seed)
        self._probe, self._bfloat16, self._fingerprint = probe, bfloat16, Fingerprint()
        self._state = self._origin = AdapterState(model=network.state.snapshot())
        source = None if source_data is None else map(self._source_step, _batches(source_data))
        self._origin = replace(self._origin, method=method.start(network, source))
        self._restore(self._origin)  # passes over source data count as batches in BatchNorm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Predict and learn. Takes and returns what the model does."""
        with self._turn():
            return self._respond(self._admit(args, kwargs), self._learn)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Predict only. No state changes."""
        with self._caught_up():
            inputs = self._admit(args, kwargs)
            return self._answer_rows(inputs, inputs.finite_rows(), self._predict)

    def scores(self, output: Any) -> Tensor:
        """The logits in an output of this adapter, of shape (B, C, ...), in float32 or wider."""
        return self._probe.latest.prediction(output).scores

    def probabilities(self, output: Any) -> Tensor:
        """Each class's probability in an output of this adapter, as its task defines it."""
        prediction = self._probe.latest.prediction(output)
        return prediction.task.label_probabilities(prediction)

    def status(self) -> Status:
        with self._caught_up():
            state, moved = self._state, drift(self._origin.model, self.network.state.statistics())
            report = {"drift": moved if self.method.statistics.momentum else None}
            report |= vars(state.counts) | self.method.report(state.method)
            status = Status(**report | {"skipped": dict(state.counts.skipped)})  # type: ignore[arg-type]
            reasons = filter(None, (status.reason, self._probe.latest.no_gradient, state.failure))
            return replace(status, reason="; ".join(reasons) or None)

    def reset(self) -> None:
        """Forget the stream, and become equal to a fresh adapter."""
        with self._turn():
            self._start_over(self._origin)

    def fork(self) -> Self:
        """Return an adapter that goes on alone from this state, over the same frozen weights."""
        with self._caught_up():
            shared = {id(part): part for part in (self._origin, self.method, self._fingerprint)}
            return copy.deepcopy(self, shared | self.network.state.sharing_frozen())

    def save(self, path: File, *, exact: bool = False, notes: Any = None) -> None:
        """Write what adapting has changed, whole or not at all, with any `notes` as JSON.

        The file holds no input data, unless `exact` adds what the method has buffered.
        """
        with self._caught_up():
            changes = storage.changes(self._snapshot(), self._origin, inputs=exact)
            identity, status = self._identity(), self.status()
        storage.write(path, changes, identity, status, notes)

    def load(self, path: File) -> None:
        """Go on from a state of the same model and method, with this adapter's own settings."""
        with self._turn():
            changes = storage.read(path, self._identity(), self.method, self._origin)
            # Other settings, or another release, may have adapted what is frozen here.
            thawed = self.network.state.include(changes.model_names)
            self._origin = replace(self._origin, model=self._origin.model | thawed)
            with self._transaction():
                self._start_over(changes.applied_to(self._origin, example(self.network)))

    @staticmethod
    def header(path: File) -> dict[str, Any]:
        """What a saved state says of itself: its `method`, `status`, `notes` and so on."""
        return storage.read_file(path)[0]

    def export(self, *, per_sample: bool = False, input_filter: bool = True) -> nn.Module:
        """Return a copy of the model, of its own class, that answers as `predict` does.

        A method whose answers depend on the rest of the batch needs `per_sample`. The copy then
        answers each sample as `predict` answers it alone.

        An input filter that was learned goes with the copy, as a buffer and a forward pre-hook.
        `input_filter=False` gives the weights alone, which do not answer as `predict` does.
        """
        with self._caught_up():
            if self.method.answers_by_batch(self.network) and not per_sample:
                raise TipiError(
                    f"{self.method.name}'s answers depend on the rest of the batch, which cannot "
                    "be written as weights; pass per_sample=True (--per-sample) for the model "
                    "that answers its lone samples"
                )
            state = self._state.method
            model = self.network.plain(lambda model: self.method.export(model, state))
            if input_filter and (numbers := self.method.input_filter(state)) is not None:
                attach(model, numbers)
            return model

    @property
    def initial_state(self) -> Any:
        """The method's state before any sample, with what it made of `source_data`."""
        return self._origin.method

    # What a transformers pipeline asks of its model.

    @property
    def device(self) -> torch.device:
        return example(self.network).device

    @property
    def dtype(self) -> torch.dtype:
        return self.network.dtype

    @property
    def config(self) -> Any:
        return self.network.model.config

    # One call.

    def _admit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelInputs:
        """Copy a call's tensors out of the caller's reach, and find the batch in them."""
        return self._probe.inputs(self.network, self.network.admit((args, kwargs)))

    def _respond(self, inputs: ModelInputs, respond: Callable[[ModelInputs], Any]) -> Any:
        """Let `respond` answer the finite rows, and count them all."""
        self.method.check_gradient(self.network, inputs.signature.no_gradient)
        with self._transaction():
            finite = inputs.finite_rows()
            output = self._answer_rows(inputs, finite, respond)
            self._count(samples=len(inputs), skipped={"non-finite input": int((~finite).sum())})
            return output

    def _answer_rows(
        self, inputs: ModelInputs, good: Tensor, respond: Callable[[ModelInputs], Any]
    ) -> Any:
        """Let `respond` answer the good rows, and fill the others with NaN."""
        if not good.any():  # a pass that leaves no trace shows the output's form
            with self.network.state.untouched():
                output = self.network(blank := inputs.finite(), RUNNING).output
            output = inputs.layout.spread(output, len(blank), good)
        elif good.all():
            output = respond(inputs)
        else:
            output = inputs.layout.spread(respond(some := inputs.select(good)), len(some), good)
        return map_tensors(
            lambda t: t.detach().to(self.dtype) if t.is_floating_point() else t, output
        )

    def _predict(self, inputs: ModelInputs) -> Any:
        with self.network.state.untouched():
            return self.method.predict(self._step(inputs, learning=False)).output

    def _learn(self, inputs: ModelInputs) -> Any:
        step = self._step(inputs, learning=True)
        with self.network.state.savepoint() as before:
            with model_failures(catch=self.method.survives_failures) as failures:
                output = self.method.adapt(step).output
            state = replace(self._state, method=step.state, optimizer=step.optimizer)
            if failures or not self._is_finite(state, before):
                self.network.state.restore(before.tensors)
                return self._survive(inputs, failures[0]) if failures else self._retry(inputs)
        if (
            step.updates
            and self.method.learns
            and not self.method.filters_input
            and not self.network.state.differs_from(before.tensors)
        ):
            step.updates, step.skipped["update changed nothing"] = 0, len(inputs)
        self._state = replace(state, failure="" if step.updates else state.failure)
        self._count(batches=1, updates=step.updates, skipped=step.skipped)
        period = self.method.reset_every
        if period and self._state.counts.batches % period == 0:
            self._restore(replace(self._origin, counts=self._state.counts))
        return output

    def _is_finite(self, state: AdapterState, before: Savepoint) -> bool:
        old, model = {id(value) for _, value, _ in leaves(self._state)}, self.network.state
        # A buffered argument may be infinite, as an attention mask is.
        sums = [
            value.sum().clamp(-1, 1) if is_input else value.sum()
            for _, value, is_input in leaves(state)
            if id(value) not in old and isinstance(value, Tensor) and value.is_floating_point()
        ]
        changed = [model.weights(), *model.statistics().values()] if before.complete else []
        return bool(model.vector([*sums, *changed]).isfinite().all())

    def _retry(self, inputs: ModelInputs) -> Any:
        """Take a step that came out non-finite again, without the samples that are to blame."""
        with self.network.state.untouched():  # under the running statistics, no row affects another
            good = ~self.network(inputs, RUNNING).scores.isnan().flatten(1).any(1)
        output = (
            self._predict(inputs) if good.all() else self._answer_rows(inputs, good, self._learn)
        )
        self._count(skipped={"non-finite update": int((~good).sum()) or len(inputs)})
        return output

    def _survive(self, inputs: ModelInputs, error: str) -> Any:
        """Keep what was learned, and drop the buffered inputs, which would fail at every call."""
        output = self._predict(inputs)  # raises if the call itself is wrong
        failure = f"the model failed on the buffered samples ({error})"
        if not self._state.failure:
            warnings.warn(f"{self.method.name} cannot learn: {failure}", stacklevel=1)
        self._state = replace(without_inputs(self._state), failure=failure)
        self._count(skipped={"learning failed": len(inputs)})
        return output

    def _step(self, inputs: ModelInputs, *, learning: bool) -> Step:
        state, bfloat16 = self._state, self._bfloat16
        step = Step(
            network=self.network,
            inputs=inputs,
            state=copy.copy(state.method),  # a dictionary's entries are replaced in place
            optimizer=state.optimizer,
            origin=self._origin.model,
            seed=hash((self.seed, state.counts.batches)),
            moves_statistics=learning,
            bfloat16=self.method.prefers_bfloat16 and bfloat16_pays(inputs.x)
            if bfloat16 is None
            else bfloat16,
        )
        return self.method.admit(step)

    def _source_step(self, x: Tensor) -> Step:
        return self._step(self._admit((x,), {}), learning=False)

    # The state.

    def _count(self, *, skipped: Mapping[str, int], **counts: int) -> None:
        added = Counts(skipped=Counter(skipped), **counts)
        self._state = replace(self._state, counts=self._state.counts + added)

    def _identity(self) -> storage.Identity:
        return self._fingerprint.identify(self.network, self.method, self._origin)

    def _snapshot(self) -> AdapterState:
        return replace(self._state, model=self.network.state.snapshot())

    def _restore(self, state: AdapterState) -> None:
        self.network.state.restore(state.model)
        self._state = replace(state, model={})

    def _start_over(self, state: AdapterState) -> None:
        """Take a state that does not follow from this stream's calls."""
        self._restore(state)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """An error or Ctrl-C inside leaves the state as it was."""
        state = self._state
        with self.network.state.savepoint() as before:
            try:
                yield
            except BaseException:
                self._restore(replace(state, model=before.tensors))
                raise

    # What torch.nn.Module and `copy` do with it.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's tensors and the rest of the state. Like `save`, it holds no input data."""
        with self._caught_up():
            return super().state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        entries = storage.to_state_dict(self._snapshot(), self._origin, self.network, self.method)
        destination.update({f"{prefix}state.{name}": tensor for name, tensor in entries.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        names = [name for name in state_dict if name.startswith(f"{prefix}state.")]
        entries = {name.removeprefix(f"{prefix}state."): state_dict.pop(name) for name in names}
        with self._turn():
            state = self._state
            if entries:
                state, self._origin = storage.from_state_dict(
                    entries, self._origin, self.network, self.method
                )
            # The model's own entries come next, and must not reach this adapter's forks.
            self.network.state.unshare_frozen()
            self._fingerprint = Fingerprint()
            self._start_over(state)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._caught_up():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            self._origin, state = map_tensors(at_least_float32(fn), (self._origin, self._state))
            self._start_over(state)
        return self

    def __deepcopy__(self, memo: Memo) -> Self:
        with self._caught_up():
            twin = memo[id(self)] = object.__new__(type(self))
            memo[id(self._probe)] = self._probe
            twin.__setstate__(clone(self.__getstate__(), memo))
            return twin

    def extra_repr(self) -> str:
        return repr(self.method)


def _batches(data: Iterable[Any]) -> Iterator[Tensor]:
    """The input batches of a data loader or of one large tensor, without their labels."""
    for batch in data.split(64) if isinstance(data, Tensor) else data:
        tensors = tensors_in(
            batch.get("pixel_values", batch) if isinstance(batch, Mapping) else batch
        )
        if not tensors or not tensors[0].isfinite().all():
            raise TipiError(
                "source_data must yield batches of finite tensors, as a DataLoader does"
            )
        yield tensors[0]
