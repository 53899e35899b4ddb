"""The source that reads record files as Examples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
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
from jaxdata.formats.example.columns import FeatureColumn
from jaxdata.formats.example.inference import Survey
from jaxdata.formats.example.parser import Mismatch, Parser
from jaxdata.formats.sharded import ShardedFiles
from jaxdata.runtime.lazy import cached_property
from jaxdata.storage.range_reader import Records
from jaxdata.views.dataset import Dataset
from jaxdata.views.unnest.deferred import Decoder, DecodesSequences

FeaturesSetting: TypeAlias = F.Features | Literal["infer"] | None
Path: TypeAlias = tuple[str, ...]

_MOST_KEYS_SHOWN = 30


def parsed(files: ShardedFiles, features: FeaturesSetting) -> Source:
    """Applies a reader's `features` setting."""
    if features is None:
        return files
    if isinstance(features, str) and features == "infer":
        survey = _survey(files)
        return Examples(files, survey.features(), survey)
    return Examples(files, features)


def infer_features(dataset: Dataset) -> dict[str, F.Feature]:
    """The features that `features="infer"` stands for, from a dataset of unparsed records."""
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
        made = {
            (*path[:-1], path[-1] + end)
            for path, c in self.columns.items()
            for end in _row_types(c.feature)
            if end
        }
        for path in self.columns:
            for clash in made.intersection(path[: n + 1] for n in range(len(path))):
                raise ValueError(
                    f"The name {'/'.join(clash)!r} is taken by the lengths of a padded column. "
                    f"Give the feature another name, and key={self.columns[path].key!r}."
                )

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
                return self._tree(self._parser.parse(records))
            except Mismatch as bad:
                raise BadRow(bad.row, self._problem(bad, records), bad.column) from None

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
        more = " and more" if len(names) > _MOST_KEYS_SHOWN else ""
        return f"{bad.problem} The record's features are {names[:_MOST_KEYS_SHOWN]}{more}."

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
            if any(
                is_selected((*path[:-1], path[-1] + ending), columns)
                for ending in _row_types(column.feature)
            )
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
