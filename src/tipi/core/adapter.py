"""The one stateful wrapper: input checks, the lock, rollback, status and saving."""

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from tipi.common.errors import TipiError
from tipi.core import storage
from tipi.core.status import Status
from tipi.core.storage import File, Fingerprint, Identity, Record, State
from tipi.methods import Method, Step
from tipi.methods.step import HELD, Memory
from tipi.network.call import Call
from tipi.network.copying import loose_copies
from tipi.network.network import Network
from tipi.network.precision import at_least_float32, bfloat16_pays
from tipi.network.rows import answer_rows, answerable_rows, finite_rows
from tipi.network.statistics import drift
from tipi.network.trees import map_tensors, tensors_in


class Adapter(nn.Module):
    """A model that learns from its own inputs. Made by `tipi.adapt`."""

    def __init__(
        self,
        network: Network,
        method: Method,
        *,
        seed: int,
        source_data: Iterable[Any] | None,
        bfloat16: bool | None,
    ) -> None:
        super().__init__()
        self.network, self.method, self.seed = network, method, int(seed)
        self._bfloat16 = bfloat16
        self._lock = threading.RLock()
        self._status = Status()
        self._memory: Memory = {}
        self._origin = self._snapshot()
        source = None if source_data is None else map(self._source_step, _inputs(source_data))
        self._origin = replace(self._origin, memory=method.start(network, source))
        self._restore(self._origin)  # passes over source data count as batches in BatchNorm
        self._fingerprint = Fingerprint()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Predict and learn. Takes and returns what the model does."""
        return self._answer(Call.of(args, kwargs), self._learn)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """Predict only. No state changes."""
        with self._caught_up():
            call = self.network.admit(Call.of(args, kwargs))
            return answer_rows(self.network, call, finite_rows(call.x), self._predict)

    def status(self) -> Status:
        with self._caught_up():
            moved = drift(self._origin.tensors, self.network.statistics())
            follows = self.method.statistics.momentum > 0
            status = replace(copy.deepcopy(self._status), drift=moved if follows else None)
            return replace(status, **self.method.report(self._memory))

    def reset(self) -> None:
        """Forget the stream, and become equal to a fresh adapter."""
        with self._turn():
            self._restore(self._origin)

    def fork(self) -> Self:
        """Return an adapter that goes on alone from this state, over the same frozen weights."""
        with self._caught_up():
            shared = loose_copies(self)
            shared |= {id(part): part for part in (self._origin, self.method, self._fingerprint)}
            for weight in self.network.frozen():
                # A new parameter over the same storage, so that `.to()` moves one adapter only.
                shared[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False)
            return copy.deepcopy(self, shared)

    def save(self, path: File, *, exact: bool = False) -> None:
        """Write what adapting has changed, whole or not at all.

        The file holds no input data, unless `exact` adds what the method has buffered.
        """
        storage.write(path, self.record(exact=exact))

    def record(self, *, exact: bool = False) -> Record:
        """What `save` writes."""
        with self._caught_up():
            return storage.record(self._snapshot(), self._origin, self._identity(), exact=exact)

    def load(self, path: File) -> None:
        """Go on from a state of the same model and method, with this adapter's own settings."""
        with self._turn():
            saved, identity = storage.read(path), self._identity()
            storage.check(saved, identity, path)
            # Other settings, or another release, may have adapted what is frozen here.
            thawed = self.network.keep(saved.changes.tensors)
            self._origin = replace(self._origin, tensors=self._origin.tensors | thawed)
            before = self._snapshot()
            try:
                self._restore(storage.resumed(saved, self._origin, identity, self.network.example))
            except BaseException:
                self._restore(before)
                raise

    def export(self, *, per_sample: bool = False) -> nn.Module:
        """Return a copy of the model, of its own class, that answers as `predict` does.

        A method whose answers depend on the rest of the batch needs `per_sample`. The copy then
        answers each sample as `predict` answers it alone.
        """
        with self._caught_up():
            if self.method.answers_by_batch(self.network) and not per_sample:
                raise TipiError(
                    f"{self.method.name}'s answers depend on the rest of the batch, which cannot "
                    "be written as weights; pass per_sample=True (--per-sample) for the model "
                    "that answers its lone samples"
                )
            return self.network.plain(lambda model: self.method.export(model, self._memory))

    def _identity(self) -> Identity:
        return self._fingerprint.identify(self.network, self.method, self._origin)

    def _answer(self, call: Call, respond: Callable[[Call, State], Any]) -> Any:
        """Let `respond` answer the finite rows, and count them all. An error undoes it."""
        with self._turn(), self.network.journal() as tensors:
            call = self.network.admit(call)
            before = State(tensors, self._memory, self._status)
            try:
                good = finite_rows(call.x)
                output = answer_rows(self.network, call, good, lambda c: respond(c, before))
                self._count(samples=len(call), skipped={"non-finite input": int((~good).sum())})
            except BaseException:
                self._restore(before)
                raise
            return output

    def _predict(self, call: Call) -> Any:
        with self.network.untouched():
            return self.method.predict(self._step(call, learning=False)).output

    def _learn(self, call: Call, before: State) -> Any:
        step = self._step(call, learning=True)
        output = self.method.adapt(step).output
        # A held argument may be infinite, as an attention mask is.
        learned = [
            t.sum().clamp(-1, 1) if name.startswith(HELD) else t.sum()
            for name, t in step.memory.items()
            if t is not self._memory.get(name) and t.is_floating_point()
        ]
        if self.network.touched:
            learned += [self.network.weights(), *self.network.statistics().values()]
        if not self.network.vector(learned).isfinite().all():
            return self._recover(call, before)

        self._memory = step.memory
        self._count(batches=1, updates=step.updates, skipped=step.skipped)
        period = self.method.reset_every
        if period and self._status.batches % period == 0:
            self._restore(replace(self._origin, status=self._status))
        return output

    def _recover(self, call: Call, before: State) -> Any:
        """Undo a non-finite step, and take it again without the samples that are to blame."""
        self._restore(before)
        good = answerable_rows(self.network, call)
        if good.all():
            output, left_out = self._predict(call), len(call)
        else:
            output = answer_rows(self.network, call, good, lambda c: self._learn(c, before))
            left_out = int((~good).sum())
        self._count(skipped={"non-finite update": left_out})
        return output

    def _step(self, call: Call, *, learning: bool) -> Step:
        seed = hash((self.seed, self._status.batches))
        step = Step(self.network, call, dict(self._memory), seed, learning, self._origin.tensors)
        if self._bfloat16 is None:
            step.bfloat16 = self.method.prefers_bfloat16 and bfloat16_pays(call.x)
        else:
            step.bfloat16 = self._bfloat16
        return self.method.admit(step)

    def _source_step(self, x: Tensor) -> Step:
        return self._step(self.network.admit(Call.of((x,), {})), learning=False)

    def _count(self, *, skipped: dict[str, int], **counts: int) -> None:
        totals: dict[str, Any] = {
            name: getattr(self._status, name) + n for name, n in counts.items()
        }
        reasons = dict(Counter(self._status.skipped) + Counter(skipped))
        self._status = replace(self._status, skipped=reasons, **totals)

    def _snapshot(self) -> State:
        return State(self.network.snapshot(), self._memory, self._status)

    def _restore(self, state: State) -> None:
        self.network.restore(state.tensors)
        self._memory, self._status = state.memory, state.status

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, own_autograd():
            yield

    def _caught_up(self) -> AbstractContextManager[None]:
        """A turn in which the state holds all that the calls before it have taught."""
        return self._turn()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._caught_up():
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            state = (self._origin, self._memory)
            self._origin, self._memory = map_tensors(at_least_float32(fn), state)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def extra_repr(self) -> str:
        return repr(self.method)


@contextmanager
def own_autograd() -> Iterator[None]:
    """Step out of the caller's `no_grad`, `inference_mode` and autocast."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _inputs(data: Iterable[Any]) -> Iterator[Tensor]:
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
