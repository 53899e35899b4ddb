"""`jaxdata tokenize`."""

from argparse import Namespace
from typing import cast

from jaxdata.cli.report import Report
from jaxdata.cli.targets import Target, split_names, workers_in
from jaxdata.core.source import source_of
from jaxdata.formats.tokenized import tokenize as tokenized
from jaxdata.progress import always_shown
from jaxdata.rendering import counted
from jaxdata.views.cache.catalog import PREFIX
from jaxdata.views.cache.parts import PartStore
from jaxdata.views.cache.view import Cached


def tokenize(target: Target, arguments: Namespace) -> Report:
    workers, format = workers_in(arguments), target.format
    with always_shown():
        if workers and format.indexer and format.is_sharded:  # or this machine would scan them all
            listed = zip(
                target.files, (indexer := format.indexer()).listed(target.files), strict=True
            )
            indexer.indexes([file for file, summary in listed if summary is None], workers)
        splits = target.open()
        name, *others = split_names(splits, arguments.split)
        if others:
            raise ValueError(f"It has the splits {', '.join(splits)}. Choose one with --split.")
        if not (records := splits[name]):
            raise ValueError("The files hold no text.")
        if features := target.example_features(records):
            records = target.open(features=features)[name]
        texts = tokenized(records, arguments.tokenizer, column=arguments.column, eod=arguments.eod)
        settings = {"key": arguments.key, "storage_options": arguments.out_options}
        cache = source_of(texts.cache(arguments.out, workers=workers, **settings))
    store = cast(PartStore, cast(Cached, cache).store)
    is_alone = len(store.folder.files(PREFIX)) == 1
    path = str(store.folder if is_alone else store.folder / store.catalog.name)
    tokens = int(store.catalog.counts.sum())
    facts = {
        "path": path,
        "documents": cache.size,
        "tokens": tokens,
        "bytes": int(store.catalog.sizes.sum()),
        "parts": len(store.files),
    }
    amounts = counted(tokens, "token"), counted(cache.size, "document")
    return Report(facts, ["{} of {} are ready:".format(*amounts), f"jd.load({path!r})"])
