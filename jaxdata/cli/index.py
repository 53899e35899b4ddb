"""`jaxdata index`."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from jaxdata.cli.report import Report, attributes_of
from jaxdata.cli.targets import Target, split_names, workers_in
from jaxdata.formats.indexed_rows import break_in
from jaxdata.formats.registry import FORMATS, Format
from jaxdata.formats.tfds.folder import splits_in
from jaxdata.formats.tokens.shards import paired_files
from jaxdata.rendering import counted
from jaxdata.storage.file import File
from jaxdata.storage.index import SIDECAR_SUFFIX


def index(target: Target, arguments: Namespace) -> Report:
    format, files = _shards(target, arguments.split)
    facts: dict[str, Any] = {
        "format": target.format.name,
        "manifests": [],
        "sidecars": [],
        "bad": [],
    }
    if format.indexer is None:
        return Report(facts, [f"{format.name} needs no index, so nothing was written."])
    indexer = format.indexer()
    facts["manifests"], summaries, broken = indexer.publish(files, workers_in(arguments))
    lines = [f"Wrote {path}." for path in facts["manifests"]]
    if indexer.has_sidecars:
        counts = [summary["count"] for summary in summaries]
        for file, count in zip(files, counts, strict=True):
            facts["sidecars"].append({"path": file.path + SIDECAR_SUFFIX, "records": count})
        written = counted(len(files), f"{SIDECAR_SUFFIX} file")
        lines.append(f"Wrote {written} for {counted(sum(counts), 'record')}.")
    bad = list(filter(None, map(break_in, broken, broken.values())))
    facts["bad"] = list(map(attributes_of, bad))
    return Report(facts, [*map(str, bad), *lines], bool(bad))


def _shards(target: Target, split: str | None) -> tuple[Format, Sequence[File]]:
    """The files to index, and their format. Nothing is opened, which an old manifest could foil."""
    if target.format.name == "tokens":
        pairs = paired_files(target.paths, target.storage_options)
        return target.format, [file for pair in pairs for file in pair if file]
    if target.format.name == "tfds" and (
        splits := splits_in(target.paths[0], target.storage_options)
    ):
        chosen = [splits[name] for name in split_names(splits, split)]
        return FORMATS[chosen[0].file_format], [file for each in chosen for file in each.files()]
    return target.format, target.files
