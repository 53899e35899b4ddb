"""The kernels of JSON and CSV must give what pyarrow gives without them, and fail where it does."""

import json
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from mutations import fuzz, mutated

from jaxdata.formats.text import kinds
from jaxdata.formats.text.csv_syntax import Csv
from jaxdata.formats.text.json_members import Members
from jaxdata.formats.text.json_syntax import Json

MARKS = [bytes([byte]) for byte in b'\n\r\t ",:\\[]{}-+.e07']
MARKS += [b"null", b"true", b'""', b"\\ud83d", b"\\u00e9", b"\xed\xa0\x80", b"\xf4\x90", b"9" * 19]
LONG = "a long text " * 9
ROWS = [
    {"n": -12, "x": 0.010309278350515464, "ok": True, "t": f'é猫😀\n"\\/{LONG}', "in": {"a": [1]}},
    {"x": -0.0, "n": None, "t": "", "ok": False, "y": 2.5e-7},
    {},
    {"n": 10**17, "x": 3, "t": f"{LONG}\0]", "in": {"a": [], "b": "}"}},
]
LINES = "".join(json.dumps(row, ensure_ascii=raw) + "\n" for row in ROWS for raw in (False, True))
TABLE = f'1,Ada,1.5,7\r\n-20,"B, ""o""\n{LONG}",-0,\n\n,,0.010309278350515464,"8"\n3,Zoë",2e-3,x\n'
HEADER = {"separator": ",", "names": ["n", "t", "x", "u"]}


def outcome(work, *arguments):
    try:
        result = work(*arguments)
    except ValueError as error:
        return str(error)
    return repr(result.to_pydict() if isinstance(result, pa.RecordBatch) else result)


def test_json_is_read_as_without_the_kernels(monkeypatch):
    syntax, content = Json(), LINES.encode()
    found = syntax.survey(content, {}).kinds
    fields = [(name, kinds.arrow_type(kind)) for name, kind in found.items()]
    assert Members.of(content).plain_kinds().keys() == found.keys() - {"in"}

    def attempt(rng):
        data = mutated(content, rng, words=MARKS)

        def outcomes():
            try:
                there = syntax.survey(data, {}).kinds
            except ValueError as error:  # A reader still parses the piece, to find the good rows.
                return str(error), outcome(syntax.parse, data, {}, pa.schema(fields[3:4]))
            schema = pa.schema({name: kinds.arrow_type(kind) for name, kind in there.items()})
            return outcome(syntax.survey, data, {}), outcome(syntax.parse, data, {}, schema)

        ours = outcomes()
        with monkeypatch.context() as patch:
            patch.setattr(Members, "of", lambda _: None)
            assert ours == outcomes()

    fuzz(attempt, 20_000)


def test_csv_is_read_as_without_the_kernels(monkeypatch):
    syntax, content = Csv(), TABLE.encode()
    types = {"n": pa.int64(), "t": pa.string(), "x": pa.float64()}
    assert syntax._plain(content, HEADER, types).keys() == types.keys()

    def attempt(rng):
        schema = pa.schema(rng.sample([*types.items(), ("u", pa.string())], rng.randint(1, 4)))
        arguments = syntax.parse, mutated(content, rng, words=MARKS), HEADER, schema
        ours = outcome(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(Csv, "_plain", lambda *_: {})
            assert ours == outcome(*arguments)

    fuzz(attempt, 20_000)


def near_ties(rng):
    """The decimals of 18 digits on either side of the middle of two floats."""
    low = rng.uniform(1, 10) * 10.0 ** rng.randrange(-4, 15)
    middle = (Decimal(low) + Decimal(np.nextafter(low, np.inf))) / 2
    step = Decimal(1).scaleb(middle.adjusted() - 17)
    return [f"{middle.quantize(step, way):f}" for way in ("ROUND_DOWN", "ROUND_UP")]


@pytest.mark.parametrize("sign", ["", "-"])
def test_floats_are_the_nearest_ones(sign):
    rng, header = random.Random(sign), {"separator": ",", "names": ["x"]}
    usual = [f"{rng.uniform(1, 1e4) / 1e4:.{rng.randrange(19)}f}" for _ in range(2000)]
    hard = [text for _ in range(1000) for text in near_ties(rng)] + ["9007199254740993", "1e22"]
    for texts in (usual, *([text] for text in hard)):
        data = "".join(f"{sign}{text}\n" for text in texts).encode()
        found = Csv()._plain(data, header, {"x": pa.float64()})
        if found or texts is usual:  # It leaves an exact tie to pyarrow.
            assert found["x"].to_pylist() == [float(sign + text) for text in texts]


def test_only_utf8_is_taken_wherever_it_lies():
    rng = random.Random(0)
    edges = bytes.fromhex("41 80 8f 90 9f a0 bf c0 c1 c2 df e0 e1 ed ef f0 f1 f4 f5 ff")
    for _ in range(10_000):
        odd = bytearray(rng.choice("é\u0800\ud7ff猫😀\U0010ffff").encode())
        odd[rng.randrange(len(odd))] = rng.choice(edges)
        line = b'{"t":"%s%s%s"}' % (b"x" * rng.randrange(130), odd, b"x" * rng.choice([0, 70]))
        assert bool(Members.of(line)) == (line.decode(errors="ignore").encode() == line)
