"""Other processes that work for this one, on this machine or on a Ray cluster."""

from typing import Any

from jaxdata.errors import whole_number
from jaxdata.workers.base import Workers
from jaxdata.workers.processes import Processes


def workers_of(processes: int, workers: Any) -> Workers | None:
    """What the two settings of a call stand for."""
    if workers is None:
        return Processes(processes) if whole_number("processes", processes) else None
    if not isinstance(workers, Workers):
        raise TypeError(
            f"workers takes jd.Ray(n), not {workers!r}. For this machine alone, pass processes=n."
        )
    if processes:
        raise ValueError("Pass processes= for this machine or workers= for a cluster, not both.")
    return workers
