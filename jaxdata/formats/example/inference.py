"""Works out a features dict from records."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from jaxdata import features as F
from jaxdata.core.request import Request
from jaxdata.core.source import Source
from jaxdata.errors import DataError
from jaxdata.formats.example import codes
from jaxdata.formats.example.advice import DTYPES, explain
from jaxdata.formats.example.parser import Key, memory_of

_SAMPLE_RECORDS = 1000
_SAMPLE_BYTES = 16 << 20


class Seen(NamedTuple):
    """The Features under one key: a bit for each kind, and their least and most values.

    An absent one has -1 values.
    """

    kinds: int
    least: int
    most: int


_UNSEEN = {codes.CONTEXT: Seen(0, -1, -1), codes.FEATURE_LISTS: Seen(0, 1 << 62, -1)}


@dataclass(frozen=True)
class Survey:
    """What some records hold."""

    records: int
    keys: dict[Key, Seen]

    @classmethod
    def of_record(cls, record: bytes) -> Self | None:
        """`None` if the record is no Example."""
        from jaxdata.formats.example.kernels import survey

        blank, scratch = np.zeros(1, codes.COLUMN), np.empty(codes.SCRATCH_BYTES, np.uint8)
        memory, entries = memory_of(np.frombuffer(record, np.uint8)), np.empty((64, 6), np.int64)
        while (count := survey(*memory, blank, scratch, entries)) > len(entries):
            entries = np.empty((count, 6), np.int64)
        if count < 0:
            return None
        keys = {
            (section, record[start:stop].decode(errors="surrogateescape")): Seen(*seen)
            for section, start, stop, *seen in entries[:count].tolist()
        }
        return cls(1, keys)

    @classmethod
    def of_first_records(cls, source: Source) -> Self:
        """Bad records are passed over here, and raise when they are read."""
        surveys: list[Self] = []
        errors: list[DataError] = []
        for index, record in _sample(source, errors):
            if survey := cls.of_record(record):
                surveys.append(survey)
            else:
                errors.append(
                    source.error_at(Request.direct([index]), 0, explain(codes.MALFORMED, None, 0))
                )
        if not surveys:
            raise errors[0] if errors else ValueError("There is no record to infer features from.")
        return cls.joined(surveys)

    @classmethod
    def joined(cls, surveys: list[Self]) -> Self:
        found: dict[Key, list[Seen]] = {}
        for survey in surveys:
            for key, seen in survey.keys.items():
                found.setdefault(key, []).append(seen)
        keys = {}
        for key, sightings in sorted(found.items()):
            if len(sightings) < len(surveys):
                sightings.append(_UNSEEN[key[0]])
            kinds, least, most = zip(*sightings, strict=True)
            keys[key] = Seen(int(np.bitwise_or.reduce(kinds)), min(least), max(most))
        return cls(sum(survey.records for survey in surveys), keys)

    def clashes(self) -> dict[str, str]:
        """For each key that no feature can read, the kinds of list that it holds."""
        return {
            name: " and ".join(codes.LIST_NAMES[kind] for kind in _kinds(seen))
            for (_, name), seen in self.keys.items()
            if len(_kinds(seen)) > 1
        }

    def features(self) -> dict[str, F.Feature]:
        """The tightest features that read all of these records, but for the `clashes`."""
        features: dict[str, F.Feature] = {}
        for (section, key), seen in self.keys.items():
            kinds = _kinds(seen)
            if section == codes.FEATURE_LISTS and seen.kinds and not kinds:
                kinds = [codes.BYTES]  # steps with no kind fit a list of any kind
            if len(kinds) != 1:
                continue
            dtype = DTYPES[kinds[0]]
            feature: F.Feature = F.VarLen(dtype)
            if seen.least == seen.most == 1:
                feature = F.Bytes() if dtype == "bytes" else F.Fixed((), dtype)
            elif seen.least == seen.most > 1 and dtype != "bytes":
                feature = F.Fixed((seen.most,), dtype)
            name = key
            if section == codes.FEATURE_LISTS:
                while name in features or (name != key and (section, name) in self.keys):
                    name += "_steps"
                feature = F.Sequence(feature, key=None if name == key else key)
            features[name] = feature
        return features


def _kinds(seen: Seen) -> list[int]:
    return [kind for kind in codes.LIST_NAMES if seen.kinds >> kind & 1]


def _sample(source: Source, errors: list[DataError]) -> Iterator[tuple[int, bytes]]:
    """The first records, each with its index. Those that cannot be read go to `errors`."""
    start, length, nbytes = 0, 1, 0
    limit = min(source.size, _SAMPLE_RECORDS)
    while start < limit and nbytes < _SAMPLE_BYTES:
        indices = range(start, min(start + length, limit))
        try:
            records = source.get(Request.direct(indices))
        except DataError as error:
            if error.record is None:
                raise
            if length == 1:
                errors.append(error)
                start += 1
            length = 1
            continue
        if not (isinstance(records, np.ndarray) and isinstance(records[0], bytes)):
            raise TypeError("Features are inferred from rows of bytes. Leave out features=.")
        yield from zip(indices, records, strict=True)
        nbytes += sum(map(len, records))
        start, length = indices.stop, 2 * length
