"""The source that reads record files as Examples."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxdata import features as F
from jaxdata.core.batches import Batch, nested
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.selection import is_selected
from jaxdata.core.source import Source, source_of
from jaxdata.errors import DataError
from jaxdata.formats.example.advice import is_misspelling
from jaxdata.formats.example.columns import FeatureColumn
from jaxdata.formats.example.inference import Survey
from jaxdata.formats.example.parser import Mismatch, Parser
from jaxdata.formats.sharded import ShardedFiles
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.range_reader import Records
from jaxdata.views.dataset import Dataset
from jaxdata.views.unnest.deferred import Decoder, DecodesSequences, Path

FeaturesSetting: TypeAlias = F.Features | Literal["infer"] | None

_MOST_KEYS_SHOWN = 30

_log = logging.getLogger("jaxdata")


def parsed(files: ShardedFiles, features: FeaturesSetting) -> Source:
    """Applies a reader's `features` setting."""
    if features is None:
        return files
    if isinstance(features, str) and features == "infer":
        survey = _survey(files)
        return Examples(files, survey.features(), survey)
    return Examples(files, features)


def infer_features(dataset: Dataset) -> dict[str, F.Feature]:
    """The tightest features that fit the first 1,000 records, as `features="infer"` takes them.

    Args:
        dataset: Rows of serialized `tf.train.Example`s, as `jd.tfrecord` gives without `features`.

    Examples:
        >>> files = jd.write_tfrecord(jd.from_arrays({"label": [3, 4]}), "labels.tfrecord")
        >>> jd.infer_features(jd.tfrecord(files))
        {'label': F.Fixed((), "int64")}
    """
    return _survey(source_of(dataset)).features()


def _survey(files: Source) -> Survey:
    survey = Survey.of_first_records(files)
    if survey.clashes() or not survey.features():
        problem = _features_to_use(survey) if survey.clashes() else "Its records hold none."
        raise DataError(f"Features cannot be inferred. {problem}", file=files.locate(0).file)
    return survey


def _features_to_use(survey: Survey) -> str:
    clashes = [
        f"No feature reads {name!r}, which holds lists of both {kinds}. "
        for name, kinds in survey.clashes().items()
    ]
    return f"{''.join(clashes)}Use features={F.as_source(survey.features())}"


class Examples(DecodesSequences):
    """Records, parsed. `survey` is the evidence for features that were inferred."""

    child: ShardedFiles

    def __init__(
        self, files: ShardedFiles, features: F.Features, survey: Survey | None = None
    ) -> None:
        super().__init__([files])
        self.survey = survey
        self.columns = {
            path: FeatureColumn("/".join(path) if feature.key is None else feature.key, feature)
            for path, feature in _leaves(features, ())
        }
        self.declared = [(column.section, column.key) for column in self.columns.values()]
        self._checked_keys: set[str] = set()
        _check_names(self.columns)

    def key(self) -> tuple[Any, ...]:
        features = [(path, F.settings_of(column.feature)) for path, column in self.columns.items()]
        # With inferred features, a record that has any other key is bad.
        allowed = self.survey and sorted(key for _, key in self.declared)
        return "examples-1", features, allowed

    @cached_property
    def _parser(self) -> Parser:
        columns = {"/".join(path): column for path, column in self.columns.items()}
        return Parser(columns, self.declared, strict=self.survey is not None)

    def read(self, request: Request) -> Batch:
        records = self.child.records(request)
        with request.report.stage("decode"):
            try:
                return self._tree(self._parser.parse(records, self._check_key))
            except Mismatch as bad:
                raise BadRow(bad.row, self._problem(bad, records), bad.column) from None

    @cached_property
    def _first_keys(self) -> set[str] | None:
        with suppress(DataError):  # which the read of such a record reports
            return {key for _, key in (self.survey or Survey.of_first_records(self.child)).keys}
        return None

    def _check_key(self, column: FeatureColumn) -> None:
        """A feature that may be absent would hide a wrong key for good."""
        if column.key in self._checked_keys:
            return
        if (stored := self._first_keys) is not None and column.key not in stored:
            unread = sorted(stored - {key for _, key in self.declared})
            absent = f"None of the first records has the feature {column.key!r}"
            for meant in (key for key in unread if is_misspelling(column.key, key)):
                raise ValueError(
                    f"{absent}, but they have {meant!r}. To read that, pass key={meant!r}. If the "
                    "two are different features, declare both, and leave one out with select."
                )
            if column.repeated and unread:
                _log.warning("%s, so its rows are empty. They have %s.", absent, _shown(unread))
        self._checked_keys.add(column.key)

    def _problem(self, bad: BadRow, records: Records) -> str:
        content = records.data[records.starts[bad.row] : records.ends[bad.row]]
        record = Survey.of_record(content.tobytes())
        if record is None:
            return bad.problem
        if self.survey:
            return (
                f"The record disagrees with the features inferred from the first "
                f"{self.survey.records:,}. {_features_to_use(Survey.joined([self.survey, record]))}"
            )
        names = sorted(name for _, name in record.keys)
        if any(c.key in names for path, c in self.columns.items() if "/".join(path) == bad.column):
            return bad.problem
        return f"{bad.problem} The record's features are {_shown(names)}."

    def _tree(self, results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        made = zip(self.columns, results, strict=True)
        paths = [(*path[:-1], path[-1] + ending) for path, parts in made for ending in parts]
        return nested(paths, (value for parts in results for value in parts.values()))

    @cached_property
    def spec(self) -> Any:
        return self._tree([_row_types(column.feature) for column in self.columns.values()])

    def select_columns(self, columns: Sequence[str]) -> Source:
        narrow = self.copied()
        narrow.columns = {
            path: column
            for path, column in self.columns.items()
            if any(is_selected(each, columns) for each in _paths_of(path, column))
        }
        return narrow

    def deferring(self, paths: Collection[Path]) -> tuple[Source, dict[Path, Decoder]]:
        twin, decoders = self.copied(), {}
        twin.columns = dict(self.columns)
        for path, column in self.columns.items():
            lists, element = column.repeated, column.element
            is_costly = isinstance(element, F.Image) or getattr(element, "compression", None)
            has_default = getattr(element, "default", None) is not None
            if path in paths and lists and not lists.max_len and is_costly and not has_default:
                twin.columns[path] = FeatureColumn(column.key, type(lists)("bytes", key=lists.key))
                decode = FeatureColumn(column.key, element).from_bytes
                decoders[path] = Decoder(element, decode)
        return twin, decoders


def _shown(keys: list[str]) -> str:
    return f"{keys[:_MOST_KEYS_SHOWN]}{' and more' if len(keys) > _MOST_KEYS_SHOWN else ''}"


def _leaves(features: Any, path: Path) -> Iterator[tuple[Path, F.Feature]]:
    if path and isinstance(features, F.Feature):
        yield path, features
    elif isinstance(features, Mapping) and features and all(isinstance(n, str) for n in features):
        for name, feature in features.items():
            yield from _leaves(feature, (*path, name))
    elif path:
        raise TypeError(
            f"features[{'/'.join(path)!r}] must come from jaxdata.features, as F.Bytes() and "
            f'F.Fixed((), "int32") do, not be {features!r}.'
        )
    else:
        raise TypeError(
            'features must be None, "infer", or a dict such as {"label": F.Fixed((), "int32")}, '
            f"not {features!r}."
        )


def _check_names(columns: Mapping[Path, FeatureColumn]) -> None:
    added = {each for path, column in columns.items() for each in _paths_of(path, column)[1:]}
    for path, column in columns.items():
        for clash in added.intersection(path[: n + 1] for n in range(len(path))):
            raise ValueError(
                f"The name {'/'.join(clash)!r} is taken by the lengths of a padded column. "
                f"Give the feature another name, and key={column.key!r}."
            )


def _paths_of(path: Path, column: FeatureColumn) -> list[Path]:
    """The column's own path, and then those of its lengths."""
    return [(*path[:-1], path[-1] + ending) for ending in _row_types(column.feature)]


def _row_types(feature: F.Feature) -> dict[str, jax.ShapeDtypeStruct]:
    """One row of each of a feature's arrays, by the ending that it adds to the column's name."""
    types = {"": jax.ShapeDtypeStruct(*F.row_type(feature))}
    if isinstance(feature, F.Repeated):
        if "_length" in _row_types(feature.element):
            lengths = F.VarLen("int32", feature.max_len)
            types["_lengths"] = jax.ShapeDtypeStruct(*F.row_type(lengths))
        if feature.max_len:
            types["_length"] = jax.ShapeDtypeStruct((), np.int32)
    return types
