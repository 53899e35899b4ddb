"""What each kind of worker must be able to do, and what passes between it and its team."""

import pickle
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxdata.indices import Array
from jaxdata.runtime.buffers import empty

# The arguments of one call of a job.
Task: TypeAlias = tuple[Any, ...]

# A child that imports JAX or PyTorch would take the accelerator.
WITHOUT_ACCELERATORS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
# These change what a map that calls JAX returns.
_JAX_SETTINGS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
_LEAST_BYTES_APART = 16 << 10


class Died(Exception):
    """A worker has gone, with all the tasks that it had not answered. The text says how."""


class Reply(NamedTuple):
    """A pickle of a result or an error. Large arrays travel beside it, and are only copied."""

    pickled: bytes
    buffers: Sequence[Array]

    def result(self, borrows: bool = False) -> Any:
        """With `borrows`, arrays may lie in Ray's store, which is read-only and soon full."""
        buffers = (
            each if borrows or each.flags.writeable else _copy(each) for each in self.buffers
        )
        result, failure = pickle.loads(self.pickled, buffers=buffers)
        if failure:
            raise failure.error_here()
        return result


def _copy(buffer: Array) -> Array:
    (copy := empty(buffer.shape, np.uint8))[:] = buffer
    return copy


class Failure(NamedTuple):
    """An error in a form that reaches another process."""

    error: BaseException
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        import cloudpickle

        text = "\n" + "".join(traceback.format_exception(error))
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            notes, error = getattr(error, "__notes__", []), RuntimeError(repr(error))
            vars(error)["__notes__"] = notes
        return cls(error, text)

    def error_here(self) -> BaseException:
        self.error.__cause__ = _WorkerTraceback(self.traceback)
        return self.error


class _WorkerTraceback(Exception):
    """Shows where in the worker an error came from."""


class Worker(ABC):
    """One worker, which answers in order. Its first reply says whether it has loaded the job."""

    @abstractmethod
    def send(self, task: Task) -> None:
        """Does not wait, and leaves it to `receive` to report a death."""

    @abstractmethod
    def receive(self) -> Reply:
        """Waits for the next reply. May raise `Died`."""

    @abstractmethod
    def stop(self) -> None:
        """Asks it to end, even in the middle of a task. Any thread may call this."""

    def join(self) -> None:  # noqa: B027
        """Waits until it has ended after `stop`."""


class Workers(ABC):
    """A number of workers, and where they run. None is started until a team needs it."""

    count: int

    @abstractmethod
    def starter(self, job: bytes) -> Callable[[], Worker]:
        """What starts one worker for a pickled job, without waiting. Any thread may call that."""


def pickled_job(job: Callable[..., Any]) -> bytes:
    import cloudpickle

    settings = {name: value for name, value in jax.config.values.items() if name in _JAX_SETTINGS}
    try:
        return pickle.dumps((_release(), settings, cloudpickle.dumps(job)))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"Workers need a copy of the dataset and of all that its functions refer to: {error}. "
            "Make that object inside the function, or leave out processes= and workers=."
        ) from error


def _release() -> str:
    return str(sys.modules["jaxdata"].__version__)


class Runner:
    """A worker's own side: it holds the job, and calls it for each task."""

    def load(self, job: bytes) -> Reply:
        def load() -> None:
            release, settings, content = pickle.loads(job)
            if release != _release():
                raise RuntimeError(
                    f"A worker has jaxdata {_release()}, and the program has {release}. "
                    "Install the same release on every node."
                )
            for name, value in settings.items():
                jax.config.update(name, value)
            self._job = pickle.loads(content)

        return _reply(load)

    def run(self, task: Task) -> Reply:
        return _reply(lambda: self._job(*task))


def _reply(work: Callable[[], Any]) -> Reply:
    try:
        return _packed((work(), None))
    except Exception as error:
        return _packed((None, Failure.of(error)))


def _packed(value: Any) -> Reply:
    import cloudpickle

    buffers: list[Array] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if not (is_small := buffer.raw().nbytes < _LEAST_BYTES_APART):
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return is_small

    return Reply(cloudpickle.dumps(value, 5, stays_inside), buffers)
