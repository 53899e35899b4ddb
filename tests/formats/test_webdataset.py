import contextlib
import gzip
import io
import json
import os
import pickle
import tarfile

import numpy as np
import pytest
from contract import assert_same, check_dataset
from mutations import fuzz, mutated, rewrite
from sidecars import write_sidecars
from tar_files import headers_of, tar, with_right_checksums
from web_server import WebServer

import jaxdata as jd
from jaxdata.formats.webdataset import scan
from jaxdata.storage.files import expand


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def samples(numbers, size=20):
    for n in numbers:
        yield f"{n:04}.jpg", bytes([n % 256]) * (size + n)
        yield f"{n:04}.cls", b"%d" % n


@pytest.fixture
def shard(tmp_path):
    def write(content, name="shard [ä], 0.tar"):
        return rewrite(tmp_path / name, content if isinstance(content, bytes) else tar(content))

    return write


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_fields_and_keys(shard, form, wrap):
    keys = ["./a", "v1.0/ü", "f" * 120 + "/long", "f" * 120 + "/lone"]
    members = [("v1.0", None), ("README", b"?"), ("__meta__/x.txt", b"?")]
    for n, key in enumerate(keys):
        members += [
            (f"{key}.{'JPG' if n % 2 else 'png'}", b"image\0"[: n + 3]),
            (f"v1.0/._{n}.jpg", b"what macOS adds"),
            (f"{key}.cls", b" %d\n" % (n - 1)),
            (f"{key}.txt.gz", gzip.compress(key.encode()))
            if n % 2
            else (f"{key}.txt", key.encode()),
            (f"{key}.meta.json", json.dumps([n]).encode()),
            (f"{key}.npy", npy(np.full((2, 3), n, ">i2" if n == 2 else "<i2"))),
            (f"{key}.ids.npy", npy(np.arange(n))),
            (f"{key}.pyd", pickle.dumps(n)),
        ]
    file = shard(wrap(tar(members, form)))
    rows = jd.webdataset(file).to_numpy()
    assert sorted(rows) == ["ids.npy", "image", "label", "meta.json", "npy", "pyd", "txt"]
    assert rows["image"].tolist() == [b"ima", b"imag", b"image", b"image\0"]
    assert_same(rows["label"], np.arange(-1, 3, dtype=np.int32))
    assert_same(rows["npy"], np.arange(4, dtype=np.int16).repeat(6).reshape(4, 2, 3))
    assert [row.tolist() for row in rows["ids.npy"]] == [[], [0], [0, 1], [0, 1, 2]]
    assert rows["meta.json"].tolist() == [[0], [1], [2], [3]]
    assert rows["pyd"].tolist() == [pickle.dumps(n) for n in range(4)]
    chosen = jd.webdataset(
        file, fields={"key": "__key__", "x": "jpg;png", "txt": "txt", "a": "npy"}
    )
    assert check_dataset(chosen)["key"].tolist() == rows["txt"].tolist() == keys


def test_several_shards(shard, tmp_path):
    shard(samples(range(5)), "0.tar")
    shard([], "1.tar")
    shard(gzip.compress(tar(samples(range(5, 8)))), "2.tar")
    shard(tar(samples([8])) + tar(samples([9, 10])), "3.tar")
    dataset = jd.webdataset(tmp_path / "{0..3}.tar", fields=["jpg", "cls"])
    assert check_dataset(dataset)["cls"].tolist() == list(range(11))
    assert dataset.locate(6) == (str(tmp_path / "2.tar"), 1)
    assert len(jd.webdataset(tmp_path / "1.tar")) == 0


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
@pytest.mark.parametrize("size", [0, 700, 70_000])
def test_members_across_the_scans_reads(shard, monkeypatch, wrap, size):
    monkeypatch.setattr("jaxdata.formats.scanner._READ_BYTES", 1300)
    members = [(f"ü{name}", content) for name, content in samples(range(30), size)]
    rows = jd.webdataset(shard(wrap(tar(members)))).to_numpy()
    assert rows["image"].tolist() == [content for _, content in members[::2]]


def test_two_images_keep_their_names(shard):
    assert list(jd.webdataset(shard([("a.jpg", b"x"), ("a.png", b"y")])).spec) == ["jpg", "png"]


def test_real_files(real_files):
    file = real_files / "webdataset/compressed.tar"
    with tarfile.open(file) as archive:
        texts = [gzip.decompress(archive.extractfile(m).read()) for m in archive if m.isfile()]
    assert jd.webdataset(file).to_numpy()["txt"].tolist() == list(map(bytes.decode, texts))
    file = real_files / "webdataset/sample.tgz"
    with tarfile.open(file) as archive:
        contents = [archive.extractfile(member).read() for member in archive]
    rows = check_dataset(jd.webdataset(file))
    assert rows["label"].tolist() == list(map(int, contents[::2]))
    assert rows["image"].tolist() == contents[1::2]
    assert jd.decode_images(jd.webdataset(file), (8, 8))[0]["image"].shape == (8, 8, 3)


@pytest.mark.parametrize(
    ("field", "content", "message"),
    [
        ("cls", b"seven", "decimal number"),
        ("cls", b"", "decimal number"),
        ("cls", b"2147483648", "fits int32"),
        ("cls", None, "has no cls"),
        ("txt", b"\xff", "cannot be decoded"),
        ("txt.gz", b"plain", "cannot be decoded"),
        ("json", b"{", "cannot be decoded"),
        ("npy", npy(np.array([{}])), "never loads"),
        ("npy", npy(np.zeros(2))[:-1], "not an array of"),
        ("npy", npy(np.zeros(3)), r"float64\[3\], not float64\[2\]"),
    ],
)
def test_a_bad_field(shard, field, content, message):
    good = {"cls": b"1", "txt": b"a", "json": b"1", "npy": npy(np.zeros(2))}
    column = field.removesuffix(".gz")
    bad = {k: v for k, v in good.items() if k != column} | (
        {} if content is None else {field: content}
    )
    file = shard(
        (f"{n}.{k}", v) for n, each in enumerate([good, bad, good]) for k, v in each.items()
    )
    settings = {"fields": list(good), "shapes": {"npy": (2,)}}
    with pytest.raises(jd.DataError, match=message) as caught:
        jd.webdataset(file, **settings).to_numpy()
    error = caught.value
    assert (error.file, error.record, error.offset, error.column) == (str(file), 1, 4096, column)
    others = [name for name in good if name != column]
    assert len(jd.webdataset(file, **settings).select(*others).to_numpy()) == 3
    tolerant = jd.webdataset(file, on_error="substitute", **settings)
    [batch] = jd.Loader(tolerant, 3, remainder="pad", sharding="host")
    assert batch["row_mask"].tolist() == [True, False, True]


def test_a_field_that_few_samples_have_is_never_dropped_in_silence(shard, caplog):
    extras = [("0002.txt.gz", gzip.compress(b"a")), ("0002.npy", npy([7, 8])), ("0002.inx", b"5")]
    file = shard([*samples(range(3)), *extras])
    with pytest.raises(jd.DataError, match=r"Few of 3 samples .*'txt.gz': 1.*fill=.*fields="):
        jd.webdataset(file)
    assert list(jd.webdataset(file, fields=["cls"]).spec) == ["cls"]
    assert list(jd.webdataset(file, on_error="substitute").spec) == ["label", "image"]
    assert "Few of 3 samples" in caplog.text
    fill = {"txt": None, "npy": 0, "inx": -1}
    rows = check_dataset(jd.webdataset(file, fill=fill))
    assert [rows[name].tolist() for name in fill] == [
        [None, None, "a"],
        [[0, 0], [0, 0], [7, 8]],
        [-1, -1, 5],
    ]
    for wrong in ({"inx": 0.5}, {"inx": None}, {"inx": 1 << 40}, {"npy": [1, 2, 3]}, {"x": 0}):
        with pytest.raises((KeyError, ValueError), match="fill"):
            jd.webdataset(file, fill=fill | wrong)


@pytest.mark.parametrize(
    ("stray", "key", "field"),
    [("README.md", "README", "md"), ("take v2.5.jpg", "take v2", "5.jpg")],
)
def test_a_stray_or_dotted_name_is_shown(shard, monkeypatch, stray, key, field):
    file = shard([*samples(range(3)), (stray, b"?"), *samples([3])])
    with pytest.raises(jd.DataError, match=f"'{field}': 1.*README.*no dot in the key"):
        jd.webdataset(file)
    monkeypatch.setattr("jaxdata.formats.webdataset.source._FIRST_ROWS", 2)
    for settings in ({"fields": ["jpg"]}, {"counts": 5}):
        with pytest.raises(jd.DataError, match=rf"record 3.*key is '{key}', .* are \['{field}'\]"):
            jd.webdataset(file, **settings).to_numpy()


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
@pytest.mark.parametrize("place", [0, 2048, 4096])
def test_a_sample_of_links_is_not_lost_in_silence(shard, caplog, kind, place):
    link = tarfile.TarInfo("copy.jpg")
    link.type, link.linkname, content = kind, "0000.jpg", tar(samples(range(2)))
    file = shard(content[:place] + link.tobuf() + content[place:])
    with pytest.raises(jd.DataError, match=r"links.*{'jpg': 1}.*--hard-dereference"):
        jd.webdataset(file)
    assert len(jd.webdataset(file, fields=["cls"])) == 2 and not caplog.text
    assert len(jd.webdataset(file, on_error="substitute").to_numpy()["image"]) == 2
    assert "links" in caplog.text


def test_a_link_with_a_field_of_its_own_is_not_lost_in_silence(shard):
    link = tarfile.TarInfo("copy.png")
    link.type, link.linkname = tarfile.LNKTYPE, "0000.jpg"
    with pytest.raises(jd.DataError, match=r"links.*{'png': 1}"):
        jd.webdataset(shard(link.tobuf() + tar(samples([0]))), fields={"image": "jpg;png"})


def test_a_second_image_of_few_samples_is_not_lost_in_silence(shard):
    file = shard([*samples(range(4)), ("0003.png", b"mask")])
    with pytest.raises(jd.DataError, match=r"two images.*'png': 1.*fields="):
        jd.webdataset(file)
    masks = jd.webdataset(file, fields=["jpg", "png"], fill={"png": b""}).to_numpy()["png"]
    assert masks.tolist() == [b"", b"", b"", b"mask"]


def test_files_that_are_numbered_after_a_dot_are_not_one_sample(shard):
    with pytest.raises(jd.DataError, match=r"256 different fields.*no dot in the key"):
        jd.webdataset(shard((f"cat.{n}.jpg", b"x") for n in range(300)))


def test_a_field_twice(shard):
    with pytest.raises(jd.DataError, match="two 'cls'"):
        jd.webdataset(shard([("a.cls", b"1"), ("a.CLS", b"2")]))[0]


@pytest.mark.parametrize(
    ("damage", "whole", "message"),
    [
        (lambda good: good[: 3 * 2048 + 1540], 3, "truncated"),
        (lambda good: good[: 3 * 2048 + 1024], 3, "truncated"),
        (lambda good: good[: 3 * 2048 + 100], 2, "truncated"),
        (lambda good: good[:7168] + b"X" + good[7169:], 3, "header at byte 7,168 is damaged"),
        (lambda good: gzip.compress(good, 0)[:7400], 3, "truncated"),
    ],
)
def test_an_archive_that_breaks(shard, damage, whole, message):
    file = shard(damage(tar(samples(range(6)))))
    with pytest.raises(jd.DataError, match=message):
        jd.webdataset(file)
    labels = jd.webdataset(file, on_error="substitute").to_numpy()["label"]
    assert labels.tolist() == [*range(whole), 0]


def test_what_is_no_webdataset(shard):
    for content in (b"", b"<html>404</html>", b"<html>" * 1000, gzip.compress(b"text")):
        with pytest.raises(jd.DataError, match="no tar archive"):
            jd.webdataset(shard(content))
    stored = gzip.compress(tar(samples(range(3))), 0)
    with pytest.raises(jd.DataError, match="damaged"):
        jd.webdataset(shard(stored[:530] + b"X" + stored[531:]), on_error="substitute")
    with pytest.raises(ValueError, match="--sort=name"):
        jd.webdataset(shard((f"{n}.{field}", b"1") for field in "abc" for n in range(3)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fields": ["png"]}, r"No sample has a field 'png'. The fields are \['cls', 'jpg'\]"),
        ({"fields": "jpg"}, "fields must be like"),
        ({"fields": ["jpg;cls"]}, "different things"),
        ({"shapes": {"image": None}}, "the .npy columns are"),
        ({"on_error": "skip"}, "on_error must be"),
    ],
)
def test_bad_settings(shard, settings, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        jd.webdataset(shard(samples(range(2))), **settings)


def test_a_shard_that_changes(shard):
    dataset = jd.webdataset(shard(samples(range(9))))
    file = shard(samples(range(2)))
    with pytest.raises(jd.DataError, match="changed"):
        dataset.to_numpy()
    assert len(jd.webdataset(file)) == 2


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_over_http_with_faults(shard, tmp_path, wrap):
    for number in range(3):
        shard(wrap(tar(samples(range(200 * number, 200 * number + 200)))), f"{number}.tar")
    with WebServer(tmp_path, fault_rate=0.1) as server:
        options = {"headers": {"X-Job": "test"}}
        dataset = jd.webdataset(server.url + "/{0..2}.tar", storage_options=options)
        local = jd.webdataset(tmp_path / "*.tar")
        loaders = [jd.Loader(each, 50, shuffle=True, sharding="host") for each in (dataset, local)]
        assert_same(*map(list, loaders))
        assert len(server.requests) < 40


def test_sidecars_spare_the_scan(shard, monkeypatch):
    file = shard(samples(range(4)))
    write_sidecars(scan.INDEXER, expand(file))
    monkeypatch.delattr("jaxdata.formats.scanner.Scanner")
    assert jd.webdataset(file)[3]["label"] == 3


def test_a_gzipped_sample_past_the_limit_is_refused_before_it_is_inflated(shard):
    vast = tarfile.TarInfo("vast.jpg")
    vast.size = 1 << 32
    file = shard(gzip.compress(tar(samples(range(2)))[:4096] + vast.tobuf()))
    with pytest.raises(jd.DataError, match=r"offset 4096: .*limit of 4 GiB"):
        jd.webdataset(file)


def test_a_gzipped_field_inflates_up_to_its_limit(shard, monkeypatch):
    monkeypatch.setattr("jaxdata.formats.webdataset.fields._MOST_INFLATED_BYTES", 1000)
    dataset = jd.webdataset(shard((f"{n}.x.gz", gzip.compress(bytes(n))) for n in (1000, 1001)))
    assert dataset[0] == {"x": bytes(1000)}
    with pytest.raises(jd.DataError, match="limit of 1,000 bytes"):
        dataset[1]


def test_extended_headers_that_never_end_or_are_malformed(shard):
    first, described = tar(samples([0]))[:2048], tar([("ü.jpg", b"x")])
    sizeless = described.replace(b"path=", b"size=")
    shortened = described.replace(b"15 path=", b"14 path=").replace(b"jpg\n", b"jpg\0")
    for rest in (described[:1024] * 2000 + described, sizeless, shortened):
        with pytest.raises(jd.DataError, match="header at byte 2,048 is damaged"):
            jd.webdataset(shard(first + rest))


@pytest.mark.parametrize("field", ["Ü", "a;b", "\udcff", "\udcff" * 128, "x.gz.gz"])
def test_a_field_with_an_odd_name(shard, field):
    content = gzip.compress(b"x") if field.endswith(".gz") else b"x"
    row = jd.webdataset(shard([(f"a.{field}", content)]))[0]
    assert row == {field.removesuffix(".gz"): b"x"}


def as_tarfile_reads(content):
    """Each sample's fields, or `None` if the standard library does not reach the archive's end."""
    found, key = [], None
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                folder, _, name = member.name.partition("\0")[0].rpartition("/")
                stem, _, field = name.partition(".")
                if stem and field:
                    found += [{}] * (key != (key := (folder, stem)))
                    found[-1][field.lower()] = archive.extractfile(member).read()
            return None if any(content[archive.offset :]) else found
    except (tarfile.TarError, ValueError, OverflowError):
        return None


@pytest.mark.parametrize("kind", ["pax", "gnu", "headers", "gzip"])
def test_fuzz_tar(shard, monkeypatch, kind):
    monkeypatch.setenv("JAXDATA_CACHE", os.devnull)
    fields = {"cls": b"12", "npy": npy(np.arange(3)), "txt.gz": gzip.compress(b"a", mtime=0)}
    keys = ("a", "b") if kind == "headers" else ("ü", "b" * 101)
    members = [(f"{key}.{k}", v) for key in keys for k, v in (fields | {"x": key.encode()}).items()]
    content = tar(members, tarfile.GNU_FORMAT if kind == "gnu" else tarfile.PAX_FORMAT)
    good, headers = jd.webdataset(shard(content)).to_numpy(), headers_of(content)
    focus = np.add.outer(headers, np.r_[:8, 124:136, 156, 345, 512:600]).ravel()

    def with_checksums_that_tell(rng):
        if kind == "gzip":
            damaged = mutated(gzip.compress(content, mtime=0), rng)
        else:
            at = rng.choice(headers)
            header = mutated(content[at : at + 512], rng, np.r_[:8, 124:157], in_place=True)
            with contextlib.suppress(tarfile.HeaderError):
                tarfile.TarInfo.frombuf(header, "latin-1", "strict")
                return with_checksums_that_tell(rng)  # two changes have cancelled out
            damaged = content[:at] + header + content[at + 512 :]
        return assert_same(jd.webdataset(shard(damaged)).to_numpy(), good)

    def with_repaired_checksums(rng):
        damaged = mutated(content, rng, focus, [b"L", b"K", b"x", b"g", b"5", b".", b"/", b"size="])
        damaged = with_right_checksums(damaged, headers)
        rows = jd.webdataset(shard(damaged)).to_numpy()
        # tarfile applies a prefix to a GNU header too, where tar itself and we do not.
        others = [at for at in headers if not damaged.startswith(b"ustar\0", at + 257)]
        is_disputed = any(any(damaged[at + 345 : at + 346]) for at in others)
        if "x" in rows and not is_disputed and (expected := as_tarfile_reads(damaged)):
            assert list(rows["x"]) in ([sample.get("x") for sample in expected], list(good["x"]))

    if kind in ("headers", "gzip"):
        assert fuzz(with_checksums_that_tell, 10_000)
    else:
        assert fuzz(with_repaired_checksums, 15_000, "--sort=name")


def test_settings_of_the_wrong_form_and_unsorted_files(shard):
    file = shard([("a.npy", npy([1])), ("b.npy", npy([2])), ("a.cls", b"1"), ("b.cls", b"2")])
    with pytest.raises(TypeError, match="fields must be like"):
        jd.webdataset(file, fields={"image": ["jpg", "png"]})
    for shape in (1, (-1,)):
        with pytest.raises((TypeError, ValueError), match="shapes"):
            jd.webdataset(file, shapes={"npy": shape})
    with pytest.raises(jd.DataError, match="--sort=name"):
        jd.webdataset(file)[0]
