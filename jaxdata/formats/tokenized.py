"""`tokenize`: texts as token ids, by the tokenizer's own library."""

import copy
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from jaxdata.core.batches import Batch, cut, joined
from jaxdata.core.blame import BadRow
from jaxdata.core.request import Request
from jaxdata.core.source import Source, source_of
from jaxdata.core.view import Select, View
from jaxdata.errors import import_extra, whole_number
from jaxdata.formats.sharded import OBJECT_ROW
from jaxdata.hashing import digest
from jaxdata.indices import Array, Indices
from jaxdata.runtime.lazy import cached_property
from jaxdata.runtime.locks import Lock
from jaxdata.storage.urls import shown
from jaxdata.views.dataset import Dataset, SourceDataset

_TWO_BYTES = 1 << 16


def tokenize(
    ds: Dataset, tokenizer: Any, *, column: str = "text", eod: int | None = None
) -> Dataset:
    """Each text's ids, as the ragged `int32` column `"tokens"`. Nothing is padded or cut short.

    Args:
        ds: Examples with a column of text or of UTF-8 bytes, or bare texts.
        tokenizer: A name on the Hugging Face Hub, a `tokenizer.json` or its folder, or an object
            of tokenizers, transformers, tiktoken or SentencePiece.
        column: The column that holds the text. No other is read.
        eod: The id of a token to put after each text.

    Examples:
        >>> from tokenizers import Tokenizer, models
        >>> words = Tokenizer(models.WordPiece({"[UNK]": 0, "cat": 1, "##s": 2}))
        >>> jd.tokenize(jd.from_source(["cats"]), words, eod=0)[0]["tokens"].tolist()
        [1, 2, 0]
    """
    source = source_of(ds)
    if source.size and isinstance(source.spec, dict):
        source = Select(source, [column])
    eod = None if eod is None else whole_number("eod", eod)
    return SourceDataset(Tokenized(source, _encoder_of(tokenizer), column, eod))


class _Encoder(ABC):
    """Every id is below `bound`, and `key` stands for the tokenizer in a cache's name."""

    bound: int
    key: Any

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequence[Any]:
        """Each text's ids, as arrays or as lists."""


def _encoder_of(tokenizer: Any) -> _Encoder:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _loaded(tokenizer)
    packages = {kind.__module__.partition(".")[0] for kind in type(tokenizer).__mro__}
    if "transformers" in packages:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        is_plain = backend is not None and not tokenizer.split_special_tokens
        return _Tokenizers(backend) if is_plain else _Transformers(tokenizer)
    if "tokenizers" in packages:
        # From 1.0 on, this is an argument of encode, and no longer a setting.
        is_setting = hasattr(type(tokenizer), "encode_special_tokens")
        return _Tokenizers(tokenizer, is_setting and tokenizer.encode_special_tokens)
    if "tiktoken" in packages:
        return _Tiktoken(tokenizer)
    if "sentencepiece" in packages:
        return _SentencePiece(tokenizer)
    raise TypeError(
        "tokenizer must be a name, a tokenizer.json, or an object of tokenizers, transformers, "
        f"tiktoken or SentencePiece, not {type(tokenizer).__name__}. For another, use map_batch."
    )


def _loaded(name: str | os.PathLike[str]) -> Any:
    kind, path = import_extra("tokenizers", "tokenize").Tokenizer, os.fspath(name)
    is_name = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", name)
    if is_name and not os.path.exists(path):
        return kind.from_pretrained(name)
    path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no tokenizer file {shown(path)!r} on this machine.")
    try:
        return kind.from_file(path)
    except Exception as error:  # which is all that tokenizers 0.22 raises
        raise ValueError(
            f"{path} is no tokenizer.json ({error}). Open another kind of file with its own "
            "library, and pass that object to jd.tokenize."
        ) from None


class _Tokenizers(_Encoder):
    """Has a copy of its own, which neither pads nor truncates.

    Args:
        spells_out: Whether special tokens in a text count as plain text. The JSON does not say.
    """

    def __init__(self, tokenizer: Any, spells_out: bool = False) -> None:
        # A compiled one shows its settings only to pickle.
        text = tokenizer.to_str() if hasattr(tokenizer, "to_str") else tokenizer.__reduce__()[1][0]
        settings = json.loads(text) | {"padding": None, "truncation": None}
        if settings["model"].get("dropout"):
            raise ValueError("This tokenizer has dropout, so its tokens are random. Set that to 0.")
        self._settings, self._spells_out = json.dumps(settings), spells_out
        self.key = digest([settings, "spells out"] if spells_out else settings)
        self.bound = max(self._ready.get_vocab().values(), default=0) + 1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ready"}

    @cached_property
    def _ready(self) -> Any:
        tokenizer = import_extra("tokenizers", "tokenize").Tokenizer.from_str(self._settings)
        if self._spells_out:
            tokenizer.encode_special_tokens = True
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, texts: list[str]) -> Sequence[Any]:
        if hasattr(self._ready, "encode_batch_fast"):  # before tokenizers 1.0
            return [each.ids for each in self._ready.encode_batch_fast(texts)]
        return [np.from_dlpack(each.ids_dlpack) for each in self._ready.encode_batch(texts)]


class _Transformers(_Encoder):
    def __init__(self, tokenizer: Any) -> None:
        self.key, self.bound = tokenizer, max(tokenizer.get_vocab().values()) + 1
        self._lock = Lock()

    def encode(self, texts: list[str]) -> Sequence[Any]:
        with self._lock:  # A call changes its settings.
            return list(self.key(texts, verbose=False)["input_ids"])


class _Tiktoken(_Encoder):
    def __init__(self, encoding: Any) -> None:
        self._encoding, self.bound = encoding, encoding.n_vocab
        ranks = encoding._mergeable_ranks
        self.key = digest([encoding._pat_str, self.bound, {w.hex(): ranks[w] for w in ranks}])

    def encode(self, texts: list[str]) -> Sequence[Any]:
        return [self._encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]


class _SentencePiece(_Encoder):
    def __init__(self, processor: Any) -> None:
        # A copy, here or in a worker, forgets these settings.
        marks = processor.encode("", out_type=int)
        self._marks = {
            "add_bos": processor.bos_id() in marks,
            "add_eos": processor.eos_id() in marks,
        }
        self._processor, self.bound = copy.deepcopy(processor), processor.get_piece_size()
        self.key = processor.serialized_model_proto(), self._marks

    def encode(self, texts: list[str]) -> Sequence[Any]:
        plain = {"out_type": int, "enable_sampling": False, "reverse": False}
        return list(self._processor.encode(texts, **plain, **self._marks))


class Tokenized(View):
    runs_user_code = True

    def __init__(self, child: Source, encoder: _Encoder, column: str, eod: int | None) -> None:
        super().__init__([child])
        self._encoder, self._column, self._eod = encoder, column, eod
        self._bound = max(encoder.bound, (eod or 0) + 1)
        self.classes = None
        if self._bound > np.iinfo(np.int32).max:
            raise ValueError(f"eod={eod} does not fit an int32.")

    def key(self) -> tuple[Any, ...]:
        return "tokenize-1", self._encoder.key, self._eod

    @property
    def stored_dtypes(self) -> dict[str, str]:
        return {"tokens": "uint16"} if self._bound <= _TWO_BYTES else {}

    @cached_property
    def spec(self) -> Any:
        return {"tokens": OBJECT_ROW}

    def combine(self, batches: list[Batch], request: Request) -> Batch:
        texts = self._texts(batches[0])
        with request.report.stage("map"):
            ids = self._encoded(texts)
            lengths = np.fromiter(map(len, ids), np.int64, len(ids))
            flat = _joined(ids, lengths, self._eod)
        if flat.max(initial=0) >= self._bound:
            raise ValueError(f"The tokenizer gave {flat.max()}, which is not in its vocabulary.")
        return {"tokens": cut(flat, lengths + (self._eod is not None))}

    def _texts(self, column: Any) -> list[str]:
        # Bare bytes are likely to be records that nobody has parsed.
        takes_bytes = isinstance(column, dict)
        while isinstance(column, dict) and len(column) == 1:
            [column] = column.values()
        texts = column.tolist() if isinstance(column, np.ndarray) else [column]
        for row, text in enumerate(texts) if set(map(type, texts)) != {str} else ():
            if takes_bytes and isinstance(text, bytes):
                try:
                    texts[row] = text.decode()
                except UnicodeError as error:
                    problem = f"It is no UTF-8 text: {error}. Decode it in a map."
                    raise BadRow(row, problem, self._column) from None
            elif not isinstance(text, str):
                fill = f"Give the reader fill={ ({self._column: ''}) }"
                advice = fill if text is None else "Make it a str in a map"
                problem = f"It holds {text!r:.60}, which is no text. {advice}."
                raise BadRow(row, problem, self._column)
        return texts

    def _encoded(self, texts: list[str]) -> Sequence[Any]:
        try:
            return self._encoder.encode(texts)
        except (TypeError, UnicodeError):
            for row, text in enumerate(texts):
                if re.search("[\ud800-\udfff]", text):
                    problem = (
                        "It has half of a surrogate pair, which is no character. Replace that in a "
                        'map, as with text.encode(errors="replace").'
                    )
                    raise BadRow(row, problem, self._column) from None
            raise

    def describe(self) -> str:
        return f"{self.child.describe()}.tokenize"


def _joined(ids: Sequence[Any], lengths: Indices, eod: int | None) -> Array:
    if isinstance(ids[0], np.ndarray):
        end = np.array([eod], ids[0].dtype) if eod is not None else None
        parts = ids if end is None else [part for each in ids for part in (each, end)]
        return joined(parts).astype(np.int32)
    flat = np.fromiter(chain.from_iterable(ids), np.int32, lengths.sum())
    return flat if eod is None else np.insert(flat, lengths.cumsum(), eod)
