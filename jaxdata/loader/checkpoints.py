"""A state in a folder of an Orbax checkpoint. Orbax runs these in the background."""

import json
from collections.abc import Callable
from typing import Any

import jax

# As Orbax names a plain dict's file, so that either can be loaded as the other.
_FILE = "data.json"


async def save(directory: Any, state: dict[str, Any]) -> None:
    folder = await directory.await_creation()
    if jax.process_index() == 0:  # All hosts have the same state.
        (folder / _FILE).write_text(json.dumps(state))


async def load(folder: Any, set_state: Callable[[dict[str, Any]], None]) -> None:
    if not (folder / _FILE).exists():
        raise ValueError(
            f"{folder} holds no loader's state. If another library saved it, leave it out of what "
            "you restore, and go on with loader.seek(step)."
        )
    set_state(json.loads((folder / _FILE).read_text()))
