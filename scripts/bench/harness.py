"""Times contenders in alternating runs, and compares them with a case's goals."""

import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

# Starts an endless stream of batches of jax.Arrays.
Contender = Callable[[], Iterable[Any]]


@dataclass
class Race:
    """Contenders that do the same work.

    A name is a library, then optionally ", " and how it is tuned. Each goal maps peers' libraries,
    joined by "|", to the least ratio of each of ours over the best of them.
    """

    batch_size: int
    ours: dict[str, Contender]
    peers: dict[str, Contender]
    goals: dict[str, float] = field(default_factory=dict)
    title: str = ""


@dataclass
class Figure:
    """A measurement that is not a race, with the bounds that it should keep."""

    name: str
    value: float
    unit: str = ""
    least: float | None = None
    most: float | None = None


@dataclass
class Case:
    run: Callable[[], Iterable[Race | Figure]]
    devices: int


CASES: dict[str, Case] = {}


def case(name: str, devices: int = 1) -> Callable[[Any], Any]:
    """Registers a generator of races and figures. It runs in a process of its own."""

    def register(function: Any) -> Any:
        CASES[name] = Case(function, devices)
        return function

    return register


def data_folder(name: str, write: Callable[[Path], object]) -> Path:
    """A folder of benchmark data, which `write` fills the first time."""
    root = Path(os.environ.get("JAXDATA_BENCH_DATA", Path(tempfile.gettempdir(), "jaxdata-bench")))
    folder = root / name
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=root))
        write(partial)
        partial.rename(folder)
    return folder


def row_sharding() -> jax.sharding.NamedSharding:
    """Rows split over every device, as a default Loader gives them."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    return jax.sharding.NamedSharding(mesh, jax.P("data"))


def on_devices(batches: Iterable[Any]) -> Iterator[Any]:
    """Places a peer's numpy batches."""
    sharding = row_sharding()
    for batch in batches:
        yield jax.device_put(batch, sharding)


def placed(batches: Iterable[dict[str, Any]]) -> Iterator[Any]:
    """Places the numbers of a peer's batches. Bytes and text stay on the host, as ours do."""
    return on_devices(
        {name: column for name, column in batch.items() if _is_numeric(column)} for batch in batches
    )


def _is_numeric(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind in "biuf"


def printed_by(program: str, *arguments: object, **environment: str) -> Any:
    """The number, or the list of numbers, that a program prints in a fresh process."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    folder = Path(__file__).parent
    return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | environment))


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def batches_per_second(contender: Contender, seconds: float) -> float:
    """The steady rate of one run. A warm-up first drains what start-up prefetched."""
    batches = iter(contender())

    def consume(duration: float) -> float:
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < duration or count < 2:
            for leaf in jax.tree.leaves(next(batches)):
                if isinstance(leaf, jax.Array):
                    leaf.block_until_ready()
            count += 1
        return count / elapsed

    jax.block_until_ready(next(batches))
    consume(seconds / 3)
    return consume(seconds)


def rate_on_every_core(work: Callable[[], float]) -> float:
    """How much `work`, which returns the amount that it did, gets done in a second on all cores."""
    cores = os.cpu_count() or 1
    with ThreadPoolExecutor(cores) as pool:
        start = time.perf_counter()
        done = sum(pool.map(lambda _: work(), range(cores)))
        return done / (time.perf_counter() - start)


def run_race(race: Race, seconds: float, rounds: int) -> list[Figure]:
    """Prints each contender's median rate, and returns the ratios."""
    if race.title:
        print(f"  {race.title}")
    contenders = race.ours | race.peers
    runs: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(batches_per_second(contender, seconds) * race.batch_size)
            gc.collect()
    rates = {name: statistics.median(values) for name, values in runs.items()}
    for name, values in runs.items():
        spread = f"({min(values):,.0f} to {max(values):,.0f})"
        print(f"    {name:<44}{rates[name]:>14,.0f} examples/s  {spread}", flush=True)

    ratios = []
    for libraries, least in race.goals.items():
        rivals = [name for name in race.peers if name.split(", ")[0] in libraries.split("|")]
        best = max(rivals, key=rates.__getitem__)
        ratios += [
            Figure(f"{name} / {best}", rates[name] / rates[best], "x", least) for name in race.ours
        ]
    return ratios


def run_case(name: str, seconds: float, rounds: int) -> bool:
    """Runs a case in this process, and returns whether it met its goals."""
    jax.config.update("jax_num_cpu_devices", CASES[name].devices)
    print(f"{name}  [{jax.device_count()} x {jax.devices()[0].device_kind}]", flush=True)
    all_met = True
    for item in CASES[name].run():
        for figure in run_race(item, seconds, rounds) if isinstance(item, Race) else [item]:
            verdict = ""
            if figure.least is not None or figure.most is not None:
                low = figure.least is not None and figure.value < figure.least
                high = figure.most is not None and figure.value > figure.most
                goal = f"<= {figure.most:g}" if figure.least is None else f">= {figure.least:g}"
                verdict = f"  (goal {goal}: {'MISSED' if low or high else 'met'})"
                all_met &= not (low or high)
            print(f"  {figure.name}: {figure.value:,.3f} {figure.unit}{verdict}", flush=True)
    return all_met
