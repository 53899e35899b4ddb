"""Examples as the protobuf library writes and reads them, and record files in memory."""

import io

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from PIL import Image

from jaxdata.formats.example import parsed
from jaxdata.formats.sharded import ShardedFiles
from jaxdata.indices import starts_of
from jaxdata.storage.file import LocalFile
from jaxdata.storage.range_reader import Records
from jaxdata.views.dataset import SourceDataset


def _field(name, number, kind, label="OPTIONAL", extra=""):
    kind = f"type: TYPE_{kind}" if kind.isupper() else f'type_name: "{kind}"'
    return f'field {{ name: "{name}" number: {number} label: LABEL_{label} {kind} {extra} }}'


def _map(name, entry, value):
    fields = _field("key", 1, "STRING") + _field("value", 2, value)
    nested = f'nested_type {{ name: "{entry}" options {{ map_entry: true }} {fields} }}'
    return nested + _field(name, 1, entry, "REPEATED")


_LISTS = {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"}
_MESSAGES = {
    "BytesList": _field("value", 1, "BYTES", "REPEATED"),
    "FloatList": _field("value", 1, "FLOAT", "REPEATED"),
    "Int64List": _field("value", 1, "INT64", "REPEATED"),
    "Feature": 'oneof_decl { name: "kind" }'
    + "".join(
        _field(name, number, kind, extra="oneof_index: 0")
        for number, (name, kind) in enumerate(_LISTS.items(), 1)
    ),
    "Features": _map("feature", "FeatureEntry", "Feature"),
    "FeatureList": _field("feature", 1, "Feature", "REPEATED"),
    "FeatureLists": _map("feature_list", "FeatureListEntry", "FeatureList"),
    "Example": _field("features", 1, "Features"),
    "SequenceExample": _field("context", 1, "Features")
    + _field("feature_lists", 2, "FeatureLists"),
}
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(
    text_format.Parse(
        'name: "example.proto" syntax: "proto3" '
        + "".join(f'message_type {{ name: "{name}" {body} }}' for name, body in _MESSAGES.items()),
        descriptor_pb2.FileDescriptorProto(),
    )
)
Example = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))
SequenceExample = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("SequenceExample"))


def _feature(values):
    if values is None:
        return {}
    if isinstance(values, bytes):
        values = [values]
    if isinstance(values, list) and values and isinstance(values[0], bytes):
        return {"bytes_list": {"value": values}}
    values = np.ravel(values)
    return {"float_list" if values.dtype.kind == "f" else "int64_list": {"value": values.tolist()}}


def example(context, lists=None):
    """A serialized record. A value of None makes a Feature with no kind."""
    message = {"context": {"feature": {name: _feature(v) for name, v in context.items()}}}
    if lists:
        steps = {name: {"feature": list(map(_feature, v))} for name, v in lists.items()}
        message["feature_lists"] = {"feature_list": steps}
    return SequenceExample(**message).SerializeToString()


def contents(feature):
    """A Feature's kind and its values."""
    kind = feature.WhichOneof("kind")
    return kind, list(getattr(feature, kind).value) if kind else []


class InMemory(ShardedFiles):
    def __init__(self, records):
        self.rows = list(records)
        super().__init__([LocalFile("memory", 0, "")], len(self.rows))

    def key(self):
        return "in_memory-1", self.rows

    def records(self, request):
        rows = [self.rows[index] for index in request.indices]
        starts = starts_of([len(row) for row in rows])
        return Records(np.frombuffer(b"".join(rows), np.uint8), starts[:-1], starts[1:])


def dataset(records, features):
    return SourceDataset(parsed(InMemory(records), features))


def write_array_record(path, records, options="group_size:1"):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def listed(value):
    """Arrays, ragged or not, as lists."""
    if isinstance(value, dict):
        return {name: listed(item) for name, item in value.items()}
    if not isinstance(value, np.ndarray):
        return value
    return list(map(listed, value)) if value.dtype == object else value.tolist()
