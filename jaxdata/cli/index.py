"""`jaxdata index`."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from jaxdata.cli.report import Report, attributes_of
from jaxdata.cli.sniffing import format_of
from jaxdata.cli.targets import Target, split_names
from jaxdata.errors import DataError
from jaxdata.rendering import counted
from jaxdata.storage.file import File
from jaxdata.storage.index import SIDECAR_SUFFIX, Indexer


def index(target: Target, arguments: Namespace) -> Report:
    format, files = target.format, target.files
    if format == "tfds":
        splits = target.open()
        names = split_names(splits, arguments.split)
        files = [file for name in names for file in target.files_of(splits[name])]
        format = next(filter(None, map(format_of, files)), format)
    indexer = _indexer(format)
    if indexer is None:
        facts = {"format": target.format, "sidecars": [], "bad": []}
        return Report(facts, [f"{format} needs no index, so nothing was written."])
    return _write(target.format, indexer, files)


def _indexer(format: str) -> Indexer | None:
    """Only these formats have no table of contents. Their scans load the compiler."""
    if format == "tfrecord":
        from jaxdata.formats.tfrecord.framing import INDEXER
    elif format == "webdataset":
        from jaxdata.formats.webdataset.scan import INDEXER
    else:
        return None
    return INDEXER


def _write(format: str, indexer: Indexer, files: Sequence[File]) -> Report:
    sidecars: list[dict[str, Any]] = []
    bad = []
    for file, found in zip(files, indexer.write_sidecars(files), strict=True):
        records, end = len(found["offsets"]) - 1, int(found["offsets"][-1])
        sidecars.append({"path": file.path + SIDECAR_SUFFIX, "records": records})
        if found["problem"]:
            bad.append(DataError(found["problem"], file=file.path, record=records, offset=end))
    total = sum(sidecar["records"] for sidecar in sidecars)
    summary = (
        f"Wrote {counted(len(files), SIDECAR_SUFFIX + ' file')} for {counted(total, 'record')}."
    )
    facts = {"format": format, "sidecars": sidecars, "bad": list(map(attributes_of, bad))}
    return Report(facts, [*map(str, bad), summary], bool(bad))
