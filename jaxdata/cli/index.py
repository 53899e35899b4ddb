"""`jaxdata index`."""

from argparse import Namespace
from typing import Any

from jaxdata.cli.report import Report, attributes_of
from jaxdata.cli.targets import Target, files_of, split_names
from jaxdata.formats.indexed_rows import break_in
from jaxdata.formats.registry import format_of
from jaxdata.rendering import counted
from jaxdata.storage.index import SIDECAR_SUFFIX


def index(target: Target, arguments: Namespace) -> Report:
    format, files = target.format, target.files
    if format.has_splits and format.takes("on_error"):  # Its shards are of another format.
        splits = target.open()
        files = [file for n in split_names(splits, arguments.split) for file in files_of(splits[n])]
        format = next(filter(None, map(format_of, files)), format)
    facts: dict[str, Any] = {"format": target.format.name, "sidecars": [], "bad": []}
    if format.indexer is None:
        return Report(facts, [f"{format.name} needs no index, so nothing was written."])
    indexes = format.indexer().write_sidecars(files)
    counts = [each.get("count", len(each["offsets"]) - 1) for each in indexes]
    for file, count in zip(files, counts, strict=True):
        facts["sidecars"].append({"path": file.path + SIDECAR_SUFFIX, "records": count})
    bad = list(filter(None, map(break_in, files, indexes)))
    written = counted(len(files), f"{SIDECAR_SUFFIX} file")
    lines = [*map(str, bad), f"Wrote {written} for {counted(sum(counts), 'record')}."]
    return Report(facts | {"bad": list(map(attributes_of, bad))}, lines, bool(bad))
