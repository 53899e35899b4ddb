from xml.etree import ElementTree

import numpy as np
import pytest

import jaxdata as jd

MARKUP = '<script>alert("&")</script>'
DATA = jd.from_arrays({MARKUP: np.zeros((16, 3), np.uint8)}, classes=[MARKUP, "$1 or $2", "\0"])


def facts(thing):
    table = ElementTree.fromstring(thing._repr_html_())
    assert {node.tag for node in table.iter()} <= {
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "code",
    }
    return dict(["".join(cell.itertext()) for cell in row] for row in table.find("tbody"))


def never(*_):
    raise AssertionError("A repr has read a row.")


class Unreadable(jd.Dataset):
    get_batch = never

    def __len__(self):
        return 8


def test_a_dataset():
    assert facts(DATA[:8]) == {
        "source": "from_arrays.subset",
        "size": "8 examples",
        "3 classes": f"{MARKUP}, $1 or $2, \\x00",
        f"column {MARKUP}": "uint8[3]",
    }


def test_a_loader():
    loader = jd.Loader(DATA, 8, shuffle=True, seed=5)
    list(loader)
    found = facts(loader)
    assert found.items() >= facts(DATA).items()
    assert (found["seed"], found["position"]) == ("5", "step 2, epoch 1")
    assert found["stats"].startswith("2 batches")


def test_splits_stay_unopened():
    found = facts(jd.Splits({MARKUP: DATA, "test": never}))
    assert found == {MARKUP: "Dataset from_arrays, 16 examples", "test": "opens on first use"}


@pytest.mark.parametrize(
    "dataset", [Unreadable(), DATA.map(never), DATA.map(never)[:4], DATA[:0].map(never)]
)
def test_no_row_is_read(dataset):
    assert "not known" in facts(dataset)["columns"]


def test_columns_show_once_they_are_known():
    mapped = DATA.map(lambda row: {"sum": np.float32(1)})
    assert "columns" in facts(mapped)
    assert mapped.spec["sum"].shape == ()
    assert facts(mapped)["column sum"] == "float32"


def test_large_and_endless_datasets_stay_short():
    wide = jd.from_arrays({f"c{n}": [0] for n in range(500)}, classes=list(map(str, range(20_000))))
    assert len(wide._repr_html_()) < 5000
    assert facts(wide)["20,000 classes"].endswith("and 19,990 more")
    assert facts(jd.mix([DATA, DATA], [1, 1]))["size"] == "endless"
