"""`jaxdata inspect`."""

import math
from argparse import Namespace
from typing import Any

import numpy as np

from jaxdata import features as F
from jaxdata.cli.report import Report, in_bytes
from jaxdata.cli.targets import Target, files_of, split_names
from jaxdata.display.columns import Columns, by_name, cells, label_column
from jaxdata.errors import DataError
from jaxdata.rendering import brief, counted, first_few, text_table
from jaxdata.views.dataset import Dataset
from jaxdata.views.summary import column_types


def inspect(target: Target, arguments: Namespace) -> Report:
    splits = target.open()
    names = split_names(splits, arguments.split)
    format = target.format.name
    facts: dict[str, Any] = {"format": format, "python": target.python(), "splits": []}
    lines = [f"format: {format}"]
    failures = []
    for name in names:
        lines += ["", f"[{name}]"] if name else []
        try:
            dataset = splits[name]
            if features := target.example_features(dataset):
                facts["features"] = F.as_source(features)
                facts["python"] = target.python(features="features")
                dataset = target.open(features=features)[name]
            split = _describe(dataset, arguments.rows)
        except (DataError, FileNotFoundError) as error:
            # People often fetch only some of a dataset's splits.
            failures.append(error)
            split = Report({"error": str(error)}, [f"cannot be read: {error}"])
        facts["splits"].append({"name": name or None} | split.facts)
        lines += split.lines
    if len(failures) == len(names) > 0:
        raise failures[0]
    lines += ["", "import jaxdata as jd"]
    if "features" in facts:
        lines += ["from jaxdata import features as F", ""]
        lines += f"features = {facts['features']}".split("\n")
    return Report(facts, [*lines, f"data = {facts['python']}"])


def _describe(dataset: Dataset, rows: int) -> Report:
    files, size, classes = files_of(dataset), len(dataset), dataset.classes
    nbytes = sum(file.size for file in files)
    types = column_types(dataset.spec) if size else {}
    columns = by_name(dataset[:rows].to_numpy()) if size and rows else {}
    facts = {
        "records": size,
        "files": len(files) or None,
        "bytes": nbytes if files else None,
        "columns": types,
        "classes": None if classes is None else list(classes),
        "samples": _samples(columns),
    }
    lines = [f"records: {size:,}"]
    if files:
        each = f", {in_bytes(nbytes / size)} a record" if size else ""
        lines.append(f"size: {in_bytes(nbytes)} in {counted(len(files), 'file')}{each}")
    if classes:
        lines.append(f"classes: {len(classes):,} ({first_few(classes)})")
    sections = {"columns": list(types.values())} if types else {}
    for number, row in enumerate(cells(columns, label_column(columns), classes)):
        sections[f"record {number}"] = row
    for title, values in sections.items():
        lines += [f"{title}:", *text_table(("", *pair) for pair in zip(types, values, strict=True))]
    return Report(facts, lines)


def _samples(columns: Columns) -> list[dict[str, Any]]:
    def for_json(value: Any) -> Any:
        plain = value.item() if isinstance(value, np.number | np.bool_) else value
        is_number = isinstance(plain, int | float) and math.isfinite(plain)
        return plain if is_number or plain is None else brief(value)

    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, map(for_json, row), strict=True)) for row in rows]
