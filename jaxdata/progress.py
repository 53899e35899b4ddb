"""Progress bars."""

from typing import Any

import jax

_DELAY_SECONDS = 2.0


def progress_bar(label: str, total: int | None, unit: str, *, requested: bool = False) -> Any:
    """A tqdm bar, drawn on the first host only.

    Unless the user `requested` it, it stays out of logs and of work that ends quickly.
    """
    from tqdm.auto import tqdm

    # process_index() would start a backend, which a single-host program may not want yet.
    other_host = jax.distributed.is_initialized() and jax.process_index() != 0
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=not requested,
        delay=0 if requested else _DELAY_SECONDS,
        leave=requested,
        disable=True if other_host else False if requested else None,
    )
