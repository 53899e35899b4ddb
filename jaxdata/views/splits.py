"""The named parts of a dataset."""

from collections.abc import Callable, Iterator, Mapping

from jaxdata.rendering import html_facts
from jaxdata.views.dataset import Dataset

_OTHER_NAMES = {"valid": ("validation", "val", "dev")}


class Splits(Mapping[str, Dataset]):
    """Datasets by name, each opened when it is first used.

    `splits.train` is `splits["train"]`. `valid` also finds a split named "validation", "val" or
    "dev".

    Args:
        splits: For each name, a dataset or a function that opens one.
        missing: For a name that is not there, advice to add to the error.
    """

    def __init__(
        self,
        splits: Mapping[str, Dataset | Callable[[], Dataset]],
        missing: Mapping[str, str] | None = None,
    ) -> None:
        self._splits = dict(splits)
        self._missing = dict(missing or {})

    def _stored_name(self, name: str) -> str | None:
        return next((n for n in (name, *_OTHER_NAMES.get(name, ())) if n in self._splits), None)

    def __getitem__(self, name: str) -> Dataset:
        stored = self._stored_name(name)
        if stored is None:
            advice = self._missing.get(name, "")
            raise KeyError(f"There is no split {name!r}, only {list(self)}. {advice}".strip())
        split = self._splits[stored]
        if not isinstance(split, Dataset):
            split = self._splits[stored] = split()
        return split

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._stored_name(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)

    def __repr__(self) -> str:
        return f"<Splits {', '.join(self)}>"

    def _repr_html_(self) -> str:
        facts = {
            name: repr(split).strip("<>") if isinstance(split, Dataset) else "opens on first use"
            for name, split in self._splits.items()
        }
        return html_facts("Splits", facts)

    @property
    def train(self) -> Dataset:
        """The split "train"."""
        return self["train"]

    @property
    def valid(self) -> Dataset:
        """The split "valid", "validation", "val" or "dev"."""
        return self["valid"]

    @property
    def test(self) -> Dataset:
        """The split "test"."""
        return self["test"]
