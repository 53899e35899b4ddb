"""`jaxdata verify`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from jaxdata import features as F
from jaxdata.cli.media import IMAGE, Medium, files_in, media_columns, medium_named, medium_of
from jaxdata.cli.report import Report, attributes_of
from jaxdata.cli.targets import Target, split_names
from jaxdata.core.batches import Batch, column_name
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import View
from jaxdata.display.columns import by_name
from jaxdata.errors import DataError
from jaxdata.indices import Indices
from jaxdata.progress import progress_bar
from jaxdata.rendering import counted
from jaxdata.runtime.limits import usable_cores
from jaxdata.runtime.threads import ordered_map
from jaxdata.storage.file import File
from jaxdata.storage.inflate import BrokenStream, Inflater, compression_in
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import Substituting, failing_rows


def verify(target: Target, arguments: Namespace) -> Report:
    findings = _Findings(arguments.limit)
    if target.format.is_sharded:
        target = target.of(_files_that_open(target, findings))
    checked = 0
    for name in split_names(target.open(), arguments.split) if target.paths else []:
        try:
            checked += _check(target, name, arguments.raw, findings)
        except DataError as error:
            findings.add(error)
        except FileNotFoundError as error:
            findings.add(DataError(str(error)))
    bad = findings.in_order()
    summary = f"Checked {counted(checked, 'record')}, and found {counted(len(bad), 'problem')}."
    if findings.full:
        summary += " Stopped there; raise --limit to go on."
    facts = {"format": target.format.name, "checked": checked, "complete": not findings.full}
    return Report(
        facts | {"bad": list(map(attributes_of, bad))}, [*map(str, bad), summary], bool(bad)
    )


class _Findings:
    """Errors from several threads. Trouble with a whole file is kept once."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._errors: dict[tuple[str, int, str], DataError] = {}

    def add(self, error: DataError) -> None:
        record = -1 if error.record is None else error.record
        self._errors[error.file or "", record, str(error)] = error.with_traceback(None)

    @property
    def full(self) -> bool:
        return len(self._errors) >= self._limit

    def in_order(self) -> list[DataError]:
        return [self._errors[key] for key in sorted(self._errors)[: self._limit]]


def _files_that_open(target: Target, findings: _Findings) -> Sequence[File]:
    def open_all(numbers: Indices) -> None:
        files = [target.files[number] for number in numbers]
        _raising(target.of(files), "")
        if target.format.needs_inflating:
            _inflate_all(files)

    good = dict(enumerate(target.files))
    for [number], error in failing_rows(open_all, np.arange(len(good)), lambda *_: False):
        findings.add(error)
        del good[number]
    return list(good.values())


def _inflate_all(files: Sequence[File]) -> None:
    """A tar's only checksum is gzip's, which a reader that has an index never reaches."""
    gzipped = [file for file in files if compression_in(file) == "gzip"]
    with progress_bar("Inflating", sum(file.size for file in gzipped), "B") as bar:
        for file in gzipped:
            inflater = Inflater(file, "gzip")
            try:
                while inflater.read_some(1 << 20):
                    pass
            except BrokenStream as error:
                if not error.truncated:  # the reader reports that, with its record
                    raise
            bar.update(file.size)


def _raising(target: Target, split: str, **settings: object) -> Dataset:
    """A dataset that raises on each bad row, yet opens a file that breaks off."""
    if target.format.takes("on_error"):
        settings["on_error"] = "substitute"
    source = source_of(target.open(**settings)[split])
    return SourceDataset(source.child if isinstance(source, Substituting) else source)


def _check(target: Target, split: str, raw: bool, findings: _Findings) -> int:
    """Reads a split's rows, and returns how many that were."""
    dataset = _raising(target, split)
    if not raw and (features := target.example_features(dataset)):
        # The other features stay unread: records may differ in them, and be sound.
        names = media_columns(_raising(target, split, features=features))
        if loose := {name: _optional(features[name]) for name in names}:
            dataset = _raising(target, split, features=loose)
    source, checked = source_of(dataset), 0
    columns: Mapping[str, Medium | None] = {}
    if not raw and target.format.name == "files":  # A table may lie among the pictures.
        columns = {column_name(()): None}
    elif not raw:
        columns = dict.fromkeys(target.format.image_columns, IMAGE) or media_columns(dataset)

    def decode(read: tuple[Request, Batch]) -> int:
        request, runs = read
        for rows, batch in runs if columns else ():
            _decode(source, request.take(rows), batch, columns, findings)
        return len(request)

    # Decoding has threads of its own, since a compressed file is read by only one.
    with (
        closing(one_pass(_Checked(source, findings), "Verifying")) as reads,
        closing(ordered_map(decode, reads, usable_cores() if columns else 1)) as counts,
    ):
        while not findings.full and (count := next(counts, 0)):
            checked += count
    return checked


def _optional(feature: F.Feature) -> F.Feature:
    return F.Bytes(default=b"") if isinstance(feature, F.Bytes) else feature


def _decode(
    source: Source,
    request: Request,
    batch: Batch,
    columns: Mapping[str, Medium | None],
    findings: _Findings,
) -> None:
    """Notes the files that do not decode. One with a bad start is taken for its column's kind."""
    values = by_name(batch)
    for name, usual in columns.items():
        for row, value in enumerate(values[name]):
            for place, content in files_in(value):
                medium = medium_of(content) or usual
                medium = medium or medium_named(source.locate(request.indices.item(row)).file or "")
                try:
                    if medium and not findings.full:
                        medium.decode(content or b"")
                except ValueError as error:
                    item = f"Item {', '.join(map(str, place))}: " if place else ""
                    findings.add(source.error_at(request, row, f"{item}{error}", name))


class _Checked(View):
    """Reads around bad rows, and notes them. A batch lists the good runs, each with its places."""

    def __init__(self, child: Source, findings: _Findings) -> None:
        super().__init__([child])
        self._findings = findings

    def key(self) -> tuple[str]:
        return ("verify-1",)

    def read(self, request: Request) -> Batch:
        runs = []

        def check(rows: Indices) -> None:
            if not self._findings.full:
                runs.append((rows, self.child.get(request.take(rows))))

        def spoils_one_file(rows: Indices, error: DataError) -> bool:
            ends = {self.locate(int(index)).file for index in request.indices[rows[[0, -1]]]}
            return error.record is None and ends == {error.file}

        for _, error in failing_rows(check, np.arange(len(request)), spoils_one_file):
            self._findings.add(error)
        return runs
