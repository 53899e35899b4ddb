"""The parser against the protobuf library and against TensorFlow."""

import random
import struct

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from mutations import fuzz, mutated
from protos import Example, InMemory, SequenceExample, contents, dataset, listed

import jaxdata as jd
from jaxdata import features as F
from jaxdata.formats.example import infer_features, parsed
from jaxdata.formats.example.inference import Survey
from jaxdata.views.dataset import SourceDataset

KINDS = {"bytes_list": "bytes", "float_list": "float32", "int64_list": "int64"}
NAMES = ["", "a", "é", "12345678", "123456789", "image/object/bbox/xmin", "image/object/bbox/ymin"]
KIND_OF = {name: list(KINDS)[number % 3] for number, name in enumerate([*NAMES, "k" * 200])}
FEATURES = {name: F.VarLen(KINDS[kind]) for name, kind in KIND_OF.items()}
FEATURES |= {f"{name} steps": F.Sequence(FEATURES[name], key=name) for name in KIND_OF}


class Writer:
    """Writes valid records in all the ways that the wire format allows."""

    def __init__(self, seed):
        self.rng = random.Random(seed)

    def varint(self, value, longest=10):
        value %= 2**64
        length = max(-(-value.bit_length() // 7), 1)
        if self.rng.random() < 0.02:
            length = self.rng.randint(length, longest)
        groups = [value >> 7 * n & 0x7F for n in range(length)]
        return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])

    def field(self, number, value):
        return self.varint(number << 3 | 2, 5) + self.varint(len(value), 5) + value

    def message(self, fields):
        unknown = [b"\x78\x96\x01", b"\x79" + bytes(8), b"\x7d1234", b"\xa2\x06\x01x"]
        unknown.append(b"\x7b\x0a\x01x\x73\x74\x7c")  # groups, with a field 1 inside
        fields = list(fields)
        if self.rng.random() < 0.1:
            fields.insert(self.rng.randint(0, len(fields)), self.rng.choice(unknown))
        return b"".join(fields)

    def some(self, make):
        return [make() for _ in range(self.rng.choice([0, 1, 1, 1, 1, 2, 3]))]

    def run(self, kind):
        rng = self.rng
        count = rng.choice([0, 1, 1, 2, 5, 30, 70] * 6 + [600])
        if kind == "bytes_list":
            return self.field(1, rng.randbytes(count))
        if kind == "float_list":
            tag, values = b"\x0d", [struct.pack("<f", rng.gauss(0, 9)) for _ in range(count)]
        else:
            bits = rng.choice([7, 17, 17, 32, 56, 64])
            tag = b"\x08"
            values = [self.varint(rng.getrandbits(rng.randint(1, bits))) for _ in range(count)]
        if rng.random() < 0.2:
            return b"".join(tag + value for value in values)
        return self.field(1, b"".join(values))

    def feature(self, kind):
        def one_list(kind):
            runs = self.message(self.some(lambda: self.run(kind)))
            return self.field(list(KINDS).index(kind) + 1, runs)

        lists = self.some(lambda: one_list(kind))
        if lists and self.rng.random() < 0.1:  # a later kind replaces an earlier one
            lists.insert(self.rng.randrange(len(lists)), one_list(self.rng.choice(list(KINDS))))
        return self.message(lists)

    def section(self, number):
        def value(kind):
            if number == 1:
                return self.feature(kind)
            return self.message(self.some(lambda: self.field(1, self.feature(kind))))

        entries = []
        for name in self.rng.choices([*KIND_OF, "unasked"], k=self.rng.randint(0, 5)):
            kind = KIND_OF.get(name, "int64_list")
            fields = self.some(lambda kind=kind: self.field(2, value(kind)))
            if name or self.rng.random() < 0.5:
                fields.insert(self.rng.randint(0, len(fields)), self.field(1, name.encode()))
            entries.append(self.field(1, b"".join(fields)))
        return self.field(number, self.message(entries))

    def record(self):
        return self.message(
            map(self.section, self.rng.choices([1, 1, 2], k=self.rng.randint(0, 3)))
        )


def expected_row(record):
    """What FEATURES should give, by the protobuf library, or None where a kind is not theirs."""
    message = SequenceExample.FromString(record)
    row = {}
    for name, kind in KIND_OF.items():
        own = contents(message.context.feature[name])
        steps = [contents(step) for step in message.feature_lists.feature_list[name].feature]
        if any(found not in (None, kind) for found, _ in [own, *steps]):
            return None
        row[name], row[f"{name} steps"] = own[1], [values for _, values in steps]
    return row


def plain(row):
    """A row as text, in which NaN equals NaN."""
    return repr({name: listed(row[name]) for name in FEATURES})


@pytest.mark.parametrize("seed", range(3))
def test_any_valid_encoding_reads_as_protobuf_reads_it(seed):
    writer = Writer(seed)
    records = [writer.record() for _ in range(400)]
    for record, row in zip(records, dataset(records, FEATURES), strict=True):
        assert plain(row) == plain(expected_row(record))

    padded = {"x": F.VarLen("int64", 40, key="é", pad=-7, overlong="truncate")}
    for record, row in zip(records, dataset(records, padded | FEATURES), strict=True):
        values = expected_row(record)["é"][:40]
        assert (row["x"].tolist(), row["x_length"]) == ((values + [-7] * 40)[:40], len(values))


def test_an_example_may_have_anything_in_the_field_of_the_feature_lists():
    record = b"\x12\x02\xff\xff\x0a\x0c\x0a\x0a\x0a\x01x\x12\x05\x1a\x03\x0a\x01\x07"
    assert contents(Example.FromString(record).features.feature["x"]) == ("int64_list", [7])
    assert dataset([record], {"x": F.Fixed((), "int32")})[0] == {"x": 7}


def is_plain_protobuf(record):
    """Whether protobuf reads the record and files no map entry under unknown fields."""
    try:
        message = SequenceExample.FromString(record)
    except DecodeError:
        return False
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return size == message.ByteSize()


def damaged_records():
    """Files of one record, and a function that puts a damaged one there and returns it."""
    writer, files = Writer("fuzz"), InMemory([b""])
    originals = list(filter(None, (writer.record() for _ in range(1000))))

    def damage(rng):
        files.rows[0] = mutated(rng.choice(originals), rng)
        return files.rows[0]

    return files, damage


def test_fuzz_example_against_protobuf():
    files, damage = damaged_records()
    ragged = SourceDataset(parsed(files, FEATURES))

    def attempt(rng):
        record = damage(rng)
        expected = expected_row(record) if is_plain_protobuf(record) else None
        assert Survey.of_record(record) or expected is None
        try:
            row = ragged[0]
        except jd.DataError:
            assert expected is None
            raise
        assert expected is None or plain(row) == plain(expected)
        compared.append(expected is not None)

    compared = []
    assert (refused := fuzz(attempt, 60_000))
    assert sum(compared) > (refused + len(compared)) // 20


def test_fuzz_example_of_fixed_sizes():
    files, damage = damaged_records()
    features = {
        "123456789": F.Fixed((2,), "float32", default=0),
        "é": F.VarLen("int64", 33, overlong="truncate"),
        "image/object/bbox/xmin": F.VarLen("int32", 3, overlong="truncate"),
        "": F.VarLen(F.Raw((2,), "uint8"), 2),
    }
    padded = SourceDataset(parsed(files, features))

    def attempt(rng):
        record = damage(rng)
        row = padded[0]
        if is_plain_protobuf(record):
            stored = SequenceExample.FromString(record).context.feature
            pair, longs, shorts, raw = (contents(stored[name])[1] for name in features)
            assert repr(row["123456789"].tolist()) == repr(pair or [0.0, 0.0])
            assert row["é"].tolist() == (longs + [0] * 33)[:33]
            assert row["image/object/bbox/xmin"].tolist() == (shorts + [0] * 3)[:3]
            assert row[""].tobytes() == b"".join(raw).ljust(4, b"\0")

    assert fuzz(attempt, 200_000)


def real_examples(folder):
    files = [*(folder / "tfrecord").glob("*/*"), *(folder / "tfds").rglob("*.tfrecord-*")]
    return [f for f in sorted(files) if f.suffix != ".txt" and f.parent.name != "raw_bytes"]


def test_real_files_read_as_protobuf_reads_them(real_files):
    for file in real_examples(real_files):
        features = infer_features(jd.tfrecord(file))
        for record, row in zip(jd.tfrecord(file), jd.tfrecord(file, features="infer"), strict=True):
            message = SequenceExample.FromString(record)
            for name, feature in features.items():
                if isinstance(feature, F.Sequence):
                    steps = message.feature_lists.feature_list[feature.key or name].feature
                    pairs = zip(row[name], steps, strict=True)
                else:
                    pairs = [(row[name], message.context.feature[name])]
                for ours, theirs in pairs:
                    values = [ours] if isinstance(ours, bytes) else np.ravel(ours).tolist()
                    assert repr(values) == repr(contents(theirs)[1]), (file, name)


def test_real_files_read_as_tensorflow_reads_them(real_files):
    tf = pytest.importorskip("tensorflow")

    def theirs(feature):
        element = feature.element if isinstance(feature, F.VarLen) else feature
        dtype = tf.string if isinstance(element, F.Bytes) else tf.as_dtype(element.dtype)
        if isinstance(feature, F.VarLen):
            return tf.io.RaggedFeature(dtype)
        return tf.io.FixedLenFeature(getattr(feature, "shape", ()), dtype)

    for file in real_examples(real_files):
        features = infer_features(jd.tfrecord(file))
        compression = "GZIP" if file.suffix == ".gz" else ""
        records = list(tf.data.TFRecordDataset(str(file), compression).as_numpy_iterator())
        lists = {n: theirs(f.element) for n, f in features.items() if isinstance(f, F.Sequence)}
        context = {name: theirs(f) for name, f in features.items() if name not in lists}
        expected = tf.io.parse_example(records, context)
        if lists:
            ragged = {name: tf.io.RaggedFeature(f.dtype) for name, f in lists.items()}
            expected |= tf.io.parse_sequence_example(records, sequence_features=ragged)[1]
        for name, column in jd.tfrecord(file, features=features).to_numpy().items():
            for ours, other in zip(column, expected[name], strict=True):
                steps = zip(ours, other, strict=True) if name in lists else [(ours, other)]
                for values, tensor in steps:
                    np.testing.assert_array_equal(np.ravel(values), np.ravel(tensor.numpy()))
