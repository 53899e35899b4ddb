"""What can be said of a source at once, with no row read and none of a user's code run."""

from typing import Any

import jax

from jaxdata.core.batches import column_name
from jaxdata.core.source import ENDLESS, Source, known_spec
from jaxdata.rendering import first_few, type_of

_MOST_COLUMNS = 30


def size_of(source: Source) -> str:
    return "endless" if source.size == ENDLESS else f"{source.size:,} examples"


def column_types(spec: Any) -> dict[str, str]:
    return {column_name(path): type_of(leaf) for path, leaf in jax.tree.leaves_with_path(spec)}


def facts_of(source: Source) -> dict[str, str]:
    facts = {"source": source.describe(), "size": size_of(source)}
    if source.classes:
        facts[f"{len(source.classes):,} classes"] = first_few(source.classes)
    if (spec := known_spec(source)) is None:
        return facts | {"columns": "not known before a row is read; see .spec"}
    types = column_types(spec)
    names = list(types)
    facts |= {f"column {name}": types[name] for name in names[:_MOST_COLUMNS]}
    if rest := names[_MOST_COLUMNS:]:
        facts["other columns"] = first_few(rest)
    return facts
