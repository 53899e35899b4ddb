"""`jaxdata verify`."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from jaxdata import features as F
from jaxdata.cli.report import Report, attributes_of
from jaxdata.cli.targets import Target, encoded_image_columns, split_names
from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import View
from jaxdata.display.columns import by_name
from jaxdata.errors import DataError
from jaxdata.formats.image_folder import IMAGE_NAME
from jaxdata.formats.images import decode_rgb
from jaxdata.formats.images.headers import is_encoded_image
from jaxdata.formats.images.pixels import Unsupported
from jaxdata.indices import Indices
from jaxdata.progress import progress_bar
from jaxdata.rendering import counted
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
        images = encoded_image_columns(_raising(target, split, features=features))
        if loose := {name: F.Bytes(default=b"") for name in images}:
            dataset = _raising(target, split, features=loose)
    images = [] if raw else [*target.format.image_columns] or encoded_image_columns(dataset)
    checked = 0
    source = _Checked(source_of(dataset), images, findings, target.format.name == "files")
    with closing(one_pass(source, "Verifying")) as reads:
        while not findings.full and (read := next(reads, None)):
            checked += len(read[0])
    return checked


class _Checked(View):
    """Reads around bad rows, and notes them. A batch is a list of the good runs."""

    def __init__(
        self, parent: Source, images: Sequence[str], findings: _Findings, are_files: bool
    ) -> None:
        super().__init__([parent])
        self._images = images
        self._findings = findings
        self._are_files = are_files

    def key(self) -> tuple[str]:
        return ("verify-1",)

    def read(self, request: Request) -> Batch:
        batches = []

        def check(rows: Indices) -> None:
            if not self._findings.full:
                batches.append(batch := self.child.get(part := request.take(rows)))
                self._decode(part, batch)

        def spoils_one_file(rows: Indices, error: DataError) -> bool:
            ends = {self.locate(int(index)).file for index in request.indices[rows[[0, -1]]]}
            return error.record is None and ends == {error.file}

        for _, error in failing_rows(check, np.arange(len(request)), spoils_one_file):
            self._findings.add(error)
        return batches

    def _decode(self, request: Request, batch: Batch) -> None:
        for name in self._images:
            for row, encoded in enumerate(by_name(batch)[name]):
                try:
                    decode_rgb(encoded or b"")
                except Unsupported:
                    pass  # It is sound, and its user has another decoder.
                except ValueError as error:
                    bad = self.error_at(request, row, str(error), name)
                    is_image = is_encoded_image(encoded) or IMAGE_NAME.search(bad.file or "")
                    if is_image or not self._are_files:  # A table may lie among the pictures.
                        self._findings.add(bad)
