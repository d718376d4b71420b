"""Text to token ids and back, from a model's tokenizer.json or GGUF file."""

from __future__ import annotations

import json
import logging
import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kodkod.checkpoint.folder import lacks_tokenizer
from kodkod.checkpoint.gguf.files import gguf_at
from kodkod.errors import KodkodError
from kodkod.system.files import is_present, read_json, read_optional_json, read_text

if TYPE_CHECKING:  # imported where it is used, so that a synthetic model runs without it
    import tokenizers

    from kodkod.checkpoint.gguf.model import GgufModel

logger = logging.getLogger(__name__)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SUBWORD_PREFIX = re.compile(r'"continuing_subword_prefix"\s*:\s*"[^"]')
_SPECIAL_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FOLDED = "A\uff21\u212a"  # what lower case, NFKC and NFC change
# Tokens that stand in for the one before a stretch of text, by whether that one is matched in normalized text.
_ANCHORS = {normalized: str(secrets.randbits(128)) for normalized in (False, True)}
_MOST_TOKENS = 2**22  # tables are made with an entry for every id
_CHARACTERS_PER_TOKEN = 6  # more than most text has
_CUT_TOKENS = 64  # beside a cut in a text, which it may change


class Tokenizer:
    """A model's tokenizer, with the habits that its configuration files describe. Threads may share one."""

    special_tokens: Mapping[str, str]
    misfits: Sequence[str] = ()  # the texts of tokens that the files declare, but that cannot have their ids
    suppressed_ids: Sequence[int] = ()  # that the model's publisher says must never be sampled

    def __init__(self, folder: Path) -> None:
        ends, habit = self._read_gguf(model) if (model := gguf_at(folder)) else self._read_folder(folder)
        # Its cache of words takes megabytes in each thread, outlives the tokenizer, and saves only 0.5 us a token.
        if resize := getattr(self._backend.model, "_resize_cache", None):
            resize(0)
        self.size: int = max(self._backend.get_vocab(with_added_tokens=True).values()) + 1
        if self.size > _MOST_TOKENS:
            raise KodkodError(
                f"{self._path} is damaged: it has a token with the id {self.size - 1}. Download it again."
            )
        self.eos_ids: frozenset[int] = frozenset([*ends, *self._special_id("eos_token")])

        opening = self._opening()
        self._bos = opening or self._special_id("bos_token")
        self._adds_bos = habit if isinstance(habit, bool) else bool(opening)
        if model and not self._adds_bos and self.eos_ids.issuperset(self._bos):
            self._bos = []  # the converter names an end token where the model has no BOS

        decoder = self._backend.decoder
        self._decoders = set(_component_types(json.loads(decoder.__getstate__()))) if decoder else set()
        added = self._backend.get_added_tokens_decoder()
        self._entries = added
        self.added_texts: Mapping[int, str] = {token: entry.content for token, entry in added.items()}
        self.added_ids: frozenset[int] = frozenset(added)
        named = self.special_tokens.values()
        self.special_ids: frozenset[int] = frozenset(
            token for token, entry in added.items() if entry.special or entry.content in named
        )
        with _blaming(self._path):
            folds = self._backend.normalizer and _FOLDED not in self._backend.normalizer.normalize_str(_FOLDED)
        # Whether text can match an added token that it equals only in another case, or in another form of Unicode.
        self.folds_added_tokens = bool(folds) and any(entry.normalized for entry in added.values())
        self._plain_backends: dict[frozenset[int], tokenizers.Tokenizer] = {}
        self._alphabet = _byte_alphabet()
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_bos: bool | None = None, *, parse_special: bool = True) -> list[int]:
        """The ids of `text`. `add_bos=None` follows the tokenizer's habit.

        Without `parse_special`, the text of a special token is encoded like any other text.
        The result never opens with two BOS tokens, and a model that has no BOS token gets none.
        """
        backend = self._backend if parse_special else self._plain_backend(self.special_ids)
        return self._opened(self._ids(backend, without_lone_surrogates(text)), add_bos)

    def encode_pieces(self, pieces: Sequence[str], controls: frozenset[int], add_bos: bool | None = None) -> list[int]:
        """Like `encode` for the joined `pieces`, but an added token in `controls` is text if it spans two of them."""
        if len(pieces) == 1:
            return self.encode(pieces[0], add_bos=add_bos)
        pieces = list(map(without_lone_surrogates, pieces))
        text, cuts = "".join(pieces), list(accumulate(map(len, pieces)))
        with _blaming(self._path):
            encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        found, unknown = encoding.ids, self._special_id("unk_token")
        ids: list[int] = []
        # Control tokens divide a text into stretches that are encoded apart, so only one with a false token changes.
        before, first, start, spoiled = None, 0, 0, False
        for index in (index for index, token in enumerate(found) if token in controls):
            span = encoding.token_to_chars(index)
            assert span is not None
            token, (left, right) = found[index], span
            spelling = text[left:right]
            if token in unknown and spelling.strip() != self.added_texts[token]:
                continue
            next_cut = cuts[bisect_right(cuts, right - len(spelling.lstrip()), hi=len(cuts) - 1)]
            if next_cut < left + len(spelling.rstrip()):
                spoiled = True
                continue
            ids += self._plain_ids(text[start:left], controls, before, token) if spoiled else found[first:index]
            ids.append(token)
            before, first, start, spoiled = token, index + 1, right, False
        ids += self._plain_ids(text[start:], controls, before, None) if spoiled else found[first:]
        return self._opened(ids, add_bos)

    def encode_plain(
        self, text: str, controls: frozenset[int], most: int, *, keep_end: bool = False, opens: bool = False
    ) -> list[int]:
        """The `most` first ids of `text`, or its last, with no added token of `controls` among them. Unless it `opens`
        a text, SentencePiece puts no space before it. Not much more of a long text is encoded than is kept."""
        hidden, span = controls & self.added_ids, _CHARACTERS_PER_TOKEN * (most + _CUT_TOKENS)
        backend = self._plain_backend(hidden)
        while True:
            part = without_lone_surrogates(text[-span:] if keep_end else text[:span])
            ids = self._ids(backend, part) if opens else self._ids(backend, _ANCHORS[True] + part)[1:]
            if span >= len(text) or len(ids) >= most + _CUT_TOKENS:
                ids = self._spelled_out(ids, hidden)
                return ids[max(len(ids) - most, 0) :] if keep_end else ids[:most]
            span *= 2

    def token_id(self, text: str) -> int | None:
        """The id of the token that the vocabulary spells so, if there is one."""
        token: int | None = self._backend.token_to_id(text)
        return token

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        """The text of `ids`."""
        kept = [token for token in ids if token not in self.special_ids] if skip_special else list(ids)
        with _blaming(self._path):
            text: str = self._backend.decode_batch([kept], skip_special_tokens=False)[0]
        return text

    def token_bytes(self, token: int) -> bytes:
        """The bytes that `token` adds in mid-text. It may be part of a character. Unknown ids add none."""
        if not 0 <= token < self.size:
            return b""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _read_folder(self, folder: Path) -> tuple[Iterable[int], object]:
        """Reads the backend and the named tokens. Returns the end tokens, and what the files say of adding BOS."""
        self._path = folder / "tokenizer.json"
        self._backend = _read_backend(self._path)
        settings = read_optional_json(folder / "tokenizer_config.json")
        self.special_tokens = _special_tokens(read_optional_json(folder / "special_tokens_map.json"), settings)
        self.misfits = _add_declared_tokens(self._backend, folder, settings)
        _keep_whole(self._backend, self.special_tokens.values())
        config = folder / "generation_config.json"
        self.suppressed_ids = _suppressed(read_optional_json(config).get("suppress_tokens"), config)
        return _configured_eos(folder), settings.get("add_bos_token")

    def _read_gguf(self, model: GgufModel) -> tuple[Iterable[int], object]:
        from kodkod.text.gguf.backend import read_tokenizer

        with _blaming(model.path):
            read = read_tokenizer(model.keys)
        self._path, self._backend, self.special_tokens = model.path, read.backend, read.special_tokens
        self.suppressed_ids = _suppressed(
            model.keys.numbers("tokenizer.ggml.suppress_tokens", _MOST_TOKENS), model.path
        )
        return read.ends, read.adds_bos

    def _ids(self, backend: tokenizers.Tokenizer, text: str) -> list[int]:
        with _blaming(self._path):  # only the batch methods release the GIL
            ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _opened(self, ids: list[int], add_bos: bool | None) -> list[int]:
        width, start = len(self._bos), 0
        while width and ids[start : start + width] == self._bos:
            start += width
        if start or (self._adds_bos if add_bos is None else add_bos):
            return self._bos + ids[start:]
        return ids

    def _plain_ids(self, text: str, controls: frozenset[int], before: int | None, after: int | None) -> list[int]:
        """The ids that `text` has between two added tokens, with none of `controls` among them."""
        if after is not None and self._entries[after].lstrip:
            text = text.rstrip()
        if before is None:
            ids = self._ids(self._plain_backend(controls), text)
        else:  # SentencePiece may put a space before the start of a text, but not after a token
            entry = self._entries[before]
            text = _ANCHORS[entry.normalized] + (text.lstrip() if entry.rstrip else text)
            ids = self._ids(self._plain_backend(controls), text)[1:]
        return self._spelled_out(ids, controls)

    def _spelled_out(self, ids: list[int], controls: frozenset[int]) -> list[int]:
        """The ids with `controls` in their characters, since the model's own vocabulary may hold such a token too."""
        made = controls.intersection(ids).difference(self._special_id("unk_token"))
        return [part for token in ids for part in (self._characters(token) if token in made else (token,))]

    def _characters(self, token: int) -> list[int]:
        """The tokens for each character of an added token, or else for each of its bytes."""
        ids: list[int | None] = []
        for char in self.added_texts[token]:
            is_piece = self._backend.token_to_id(char) is not None
            ids += map(self._backend.token_to_id, [char] if is_piece else map("<0x{:02X}>".format, char.encode()))
        return [found for found in ids if found is not None]

    def _plain_backend(self, hidden: frozenset[int]) -> tokenizers.Tokenizer:
        """A second backend, which reads the `hidden` tokens as text. The library's switch is for all threads."""
        import tokenizers

        if hidden not in self._plain_backends:
            backend = tokenizers.Tokenizer(self._backend.model)
            for stage in ("normalizer", "pre_tokenizer"):
                if (component := getattr(self._backend, stage)) is not None:
                    setattr(backend, stage, component)
            added = sorted(self._backend.get_added_tokens_decoder().items())
            for token, entry in added:
                entry.special = token in hidden
            anchors = [tokenizers.AddedToken(text, normalized=normalized) for normalized, text in _ANCHORS.items()]
            backend.add_tokens([entry for _, entry in added] + anchors)
            backend.encode_special_tokens = True
            self._plain_backends[hidden] = backend
        return self._plain_backends[hidden]

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            if token in self.added_texts:
                return self.added_texts[token].encode()
            try:
                return bytes(map(self._alphabet.__getitem__, piece))
            except KeyError:
                return piece.encode()
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes([int(byte[1], 16)])
        # Decoders drop the space before a text's first token, so look at the second of two.
        with _blaming(self._path):
            once: str = self._backend.decode([token], skip_special_tokens=False)
            twice: str = self._backend.decode([token, token], skip_special_tokens=False)
        return twice[len(once) :].encode()

    def _special_id(self, name: str) -> list[int]:
        token = self._backend.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None
        return [] if token is None else [token]

    def _opening(self) -> list[int]:
        """The ids that tokenizer.json itself puts before a text."""
        with _blaming(self._path):
            encoding = self._backend.encode("a", add_special_tokens=True)
        mask = encoding.special_tokens_mask
        opening = list(encoding.ids[: mask.index(0) if 0 in mask else 1])
        if max(opening, default=0) >= self.size:
            raise KodkodError(f"{self._path} opens every text with a token that it does not have. Download it again.")
        return opening


def without_lone_surrogates(text: str) -> str:
    """Replace the half of a pair that is left where a client cuts by UTF-16 units. No tokenizer takes one."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Blame the file for the library's faults. It checks little until it is used, and then raises a bare Exception, or
    panics, which is no Exception at all and has no class to import."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise KodkodError(
            f"{path} cannot be read as a tokenizer ({error}). Download it again, or upgrade the tokenizers package."
        ) from error


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    import tokenizers

    from kodkod.text.tekken import restore_pattern

    if not path.parent.is_dir():
        raise KodkodError(f"There is no model folder at {path.parent}. Check the path.")
    if not is_present(path):
        raise lacks_tokenizer(path.parent)
    text = read_text(path)
    if _SUBWORD_PREFIX.search(text):
        _check_merges(path)
    with _blaming(path):
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
        restore_pattern(backend, path.parent)
    if not backend.get_vocab_size():
        raise KodkodError(f"{path} has an empty vocabulary. Download it again.")
    # Files saved during training keep these settings, which would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _check_merges(path: Path) -> None:
    """Refuse merges that lack the prefix. The library cuts it off unseen, and inside a character that is fatal."""
    match read_json(path):
        case {"model": {"continuing_subword_prefix": str(prefix), "merges": list(merges)}}:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
            if not all(isinstance(pair, list) and pair and str(pair[-1]).startswith(prefix) for pair in pairs):
                raise KodkodError(
                    f"{path} is damaged: its merges lack its continuing_subword_prefix. Download it again."
                )


def _add_declared_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: Mapping[str, Any]) -> list[str]:
    """Add the tokens, such as an end token, that a fine-tune declares outside tokenizer.json. Returns the misfits."""
    import tokenizers

    try:
        declared = {int(n): {"content": text} for text, n in read_optional_json(folder / "added_tokens.json").items()}
        declared |= {int(n): entry for n, entry in (settings.get("added_tokens_decoder") or {}).items()}
        tokens = {
            n: tokenizers.AddedToken(entry["content"], **{key: entry[key] for key in _MATCHING_FLAGS if key in entry})
            for n, entry in sorted(declared.items())
        }
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise KodkodError(
            f"The added tokens in tokenizer_config.json or added_tokens.json in {folder} are damaged ({error!r}). "
            "Download those files again."
        ) from error
    # The library gives a new token the next free id, and no other. Each call goes over all the tokens that it has.
    present, free = _added_texts(backend) | {""}, backend.get_vocab_size()
    fitting, misfits = [], {}
    for number, token in tokens.items():
        if token.content in present:
            continue
        known = backend.token_to_id(token.content)
        if number == (free if known is None else known):
            fitting.append(token)
            present.add(token.content)
            free += known is None
        else:
            misfits[token.content] = f"{token.content} as {number}"
    with _blaming(folder / "tokenizer.json"):
        backend.add_tokens(fitting)
    if misfits:
        some = ", ".join(list(misfits.values())[:5])
        logger.warning(
            f"Added tokens whose ids do not fit {folder / 'tokenizer.json'} are ignored: {some}. "
            "If the model needs them, take all the tokenizer's files from its original repository."
        )
    return list(misfits)


def _keep_whole(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> None:
    """Register special tokens that are only in the ordinary vocabulary, or a template's would be cut into pieces."""
    missing = sorted(set(texts) - _added_texts(backend))
    backend.add_special_tokens([text for text in missing if backend.token_to_id(text) is not None])


def _added_texts(backend: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _special_tokens(*sources: Mapping[str, Any]) -> dict[str, str]:
    """The named special tokens. Later sources win."""
    found = {}
    for source in sources:
        for name in _SPECIAL_NAMES:
            value = source.get(name)
            text = value.get("content") if isinstance(value, dict) else value
            if isinstance(text, str) and text:
                found[name] = text
    return found


def _configured_eos(folder: Path) -> Iterator[int]:
    config = read_optional_json(folder / "config.json")
    text = config.get("text_config") or config.get("llm_config")
    for source in (config, text, read_optional_json(folder / "generation_config.json")):
        value = source.get("eos_token_id") if isinstance(source, dict) else None
        tokens = value if isinstance(value, list) else [value]
        yield from (token for token in tokens if type(token) is int and 0 <= token < _MOST_TOKENS)


def _suppressed(tokens: object, path: Path) -> list[int]:
    if tokens is None:
        return []
    if not isinstance(tokens, list) or not all(type(token) is int and token >= 0 for token in tokens):
        raise KodkodError(f"{path} is damaged: its suppress_tokens is not a list of token ids. Download it again.")
    return tokens


def _component_types(decoder: Mapping[str, Any]) -> Iterator[str]:
    yield decoder["type"]
    for inner in decoder.get("decoders", ()):
        yield from _component_types(inner)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100 up."""
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    visible = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return visible | {chr(0x100 + rank): byte for rank, byte in enumerate(hidden)}
