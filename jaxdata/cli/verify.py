"""`jaxdata verify`."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing

from jaxdata import features as F
from jaxdata.cli.report import Report, attributes_of
from jaxdata.cli.samples import encoded_image_columns, example_features
from jaxdata.cli.sniffing import is_gzip
from jaxdata.cli.targets import SHARDED, Target, split_names
from jaxdata.core.batches import Batch
from jaxdata.core.one_pass import one_pass
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import View
from jaxdata.display.columns import by_name
from jaxdata.errors import DataError
from jaxdata.formats.images import decode_rgb
from jaxdata.progress import progress_bar
from jaxdata.rendering import counted
from jaxdata.storage.file import File
from jaxdata.storage.inflate import BrokenStream, Inflater
from jaxdata.views.dataset import Dataset, SourceDataset
from jaxdata.views.substitute import Substituting


def verify(target: Target, arguments: Namespace) -> Report:
    findings = _Findings(arguments.limit)
    if target.format in SHARDED:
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
    facts = {"format": target.format, "checked": checked, "complete": not findings.full}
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
    def opens(files: Sequence[File]) -> list[File]:
        try:
            _raising(target.of(files), "")
            if target.format == "webdataset":
                _inflate_all(files)
        except DataError as error:
            if len(files) == 1:
                findings.add(error)
                return []
            return opens(files[: len(files) // 2]) + opens(files[len(files) // 2 :])
        return list(files)

    return opens(target.files)


def _inflate_all(files: Sequence[File]) -> None:
    """A tar's only checksum is gzip's, which a reader that has an index never reaches."""
    gzipped = list(filter(is_gzip, files))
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
    if target.format in (*SHARDED, "tfds"):
        settings["on_error"] = "substitute"
    source = source_of(target.open(**settings)[split])
    return SourceDataset(source.child if isinstance(source, Substituting) else source)


def _check(target: Target, split: str, raw: bool, findings: _Findings) -> int:
    """Reads a split's rows, and returns how many that were."""
    dataset = _raising(target, split)
    if not raw and (features := example_features(target, dataset)):
        # The other features stay unread: records may differ in them, and be sound.
        images = encoded_image_columns(_raising(target, split, features=features))
        if loose := {name: F.Bytes(default=b"") for name in images}:
            dataset = _raising(target, split, features=loose)
    images = [] if raw else encoded_image_columns(dataset)
    if target.format == "image_folder" and not raw:
        images = ["image"]
    checked = 0
    source = _Checked(source_of(dataset), images, findings)
    with closing(one_pass(source, "Verifying")) as reads:
        while not findings.full and (read := next(reads, None)):
            checked += len(read[0])
    return checked


class _Checked(View):
    """Reads around bad rows, and notes them. A batch is a list of the good runs."""

    def __init__(self, parent: Source, images: Sequence[str], findings: _Findings) -> None:
        super().__init__([parent])
        self._images = images
        self._findings = findings

    def key(self) -> tuple[str]:
        return ("verify-1",)

    def read(self, request: Request) -> Batch:
        try:
            batch = self.child.get(request)
        except DataError as error:
            ends = {self.locate(int(index)).file for index in request.indices[[0, -1]]}
            if len(request) == 1 or (error.record is None and ends == {error.file}):
                self._findings.add(error)
                return []
            half = len(request) // 2
            halves = request.take(slice(half)), request.take(slice(half, None))
            return [self.read(each) for each in halves if not self._findings.full]
        if self._images:
            self._decode(request, batch)
        return [batch]

    def _decode(self, request: Request, batch: Batch) -> None:
        columns = by_name(batch)
        for name in self._images:
            for index, encoded in enumerate(columns[name]):
                try:
                    decode_rgb(encoded or b"")
                except ValueError as error:
                    self._findings.add(self.error_at(request, index, str(error), name))
