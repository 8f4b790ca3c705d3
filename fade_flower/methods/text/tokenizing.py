"""A model's tokenizer as bytes, which travel and are saved with its weights."""

import json
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fade_flower.core.models.libraries.base import failing_as, quiet

# The bytes are a tokenizer.json, or else this mark and the files of a tokenizer in Python.
FILES_MARK = b"files:"
CONFIG = "tokenizer_config.json"
SPECIAL_FILES = "special_tokens_map.json", "added_tokens.json"


class Tokens(NamedTuple):
    ids: list[int]
    is_cut: bool


class Tokenizer(Protocol):
    def tokens(self, text: str) -> Tokens: ...

    def save(self, folder: str, special: Mapping[str, str]) -> None:
        """Write the tokenizer for transformers. `special` names its special tokens."""


def written(tokenizer: Any, folder: Path) -> bytes:
    """Return a tokenizer of transformers, read from this folder, as `tokenizer_from` takes it."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return str(tokenizer.backend_tokenizer.to_str()).encode()
    # The files that it came from, since BERTweet's loses its merges when it is saved again.
    paths = (folder / name for name in (*tokenizer.vocab_files_names.values(), *SPECIAL_FILES))
    files = {path.name: b64encode(path.read_bytes()).decode() for path in paths if path.is_file()}
    given = json.loads(path.read_bytes()) if (path := folder / CONFIG).exists() else {}
    config = {key: value for key, value in given.items() if not key.endswith(("_file", "auto_map"))}
    config["tokenizer_class"] = type(tokenizer).__name__
    return FILES_MARK + json.dumps({"files": files, "config": config}).encode()


@lru_cache(maxsize=1)
def tokenizer_from(content: bytes, length: int) -> Tokenizer:
    """Return a tokenizer that gives at most `length` tokens."""
    if content.startswith(FILES_MARK):
        return _InPython(**json.loads(content.removeprefix(FILES_MARK)), length=length)
    return _Compiled(content, length)


class _Compiled:
    """Wraps a tokenizer of the library `tokenizers`, as most models have."""

    def __init__(self, content: bytes, length: int) -> None:
        import tokenizers

        self._length, self._own = length, tokenizers.Tokenizer.from_buffer(content)
        self._own.no_padding()
        self._own.enable_truncation(length)
        self._own.encode_special_tokens = True  # A text that says [SEP] is only a text.

    def tokens(self, text: str) -> Tokens:
        encoding = self._own.encode(text)
        return Tokens(encoding.ids, bool(encoding.overflowing))

    def save(self, folder: str, special: Mapping[str, str]) -> None:
        from transformers import PreTrainedTokenizerFast

        own = type(self._own).from_str(self._own.to_str())
        own.no_truncation()
        PreTrainedTokenizerFast(
            tokenizer_object=own,
            model_max_length=self._length,
            split_special_tokens=True,
            **special,
        ).save_pretrained(folder)


class _InPython:
    """Wraps one of transformers' own classes, such as those of PhoBERT and the Japanese BERTs."""

    def __init__(self, files: Mapping[str, str], config: dict[str, Any], length: int) -> None:
        from transformers import AutoTokenizer

        self._files = files
        self._config = config | {"model_max_length": length, "split_special_tokens": True}
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder, {})
            with failing_as("cannot load its tokenizer"), quiet("transformers"):
                self._own = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def tokens(self, text: str) -> Tokens:
        found = self._own(text, truncation=True, return_overflowing_tokens=True)
        return Tokens(found["input_ids"], bool(found.get("overflowing_tokens")))

    def save(self, folder: str, special: Mapping[str, str]) -> None:
        for name, content in self._files.items():
            Path(folder, Path(name).name).write_bytes(b64decode(content))
        Path(folder, CONFIG).write_text(json.dumps(self._config, indent=2))
