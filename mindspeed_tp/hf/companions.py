"""The files that a Hugging Face model needs beside its weights and its config.json."""

from __future__ import annotations

import shutil
from pathlib import Path

_PATTERNS = """generation_config.json
    chat_template.jinja chat_template.json additional_chat_templates/*.jinja
    tokenizer.json tokenizer.*.json tokenizer_config.json added_tokens.json special_tokens_map.json
    *vocab.json vocab-*.json vocab.txt merges.txt vocab.bpe encoder.json bpe.codes dict.txt
    *tokenizer.model tokenizer.model.v*[0-9] *.tokenizer
    spiece.model sentencepiece*.model spm*.model *.spm
    tekken*.json tiktoken.model *.tiktoken
    byte_maps.json emoji.json normalizer.json word_pronunciation.json word_shape.json"""
#: Glob patterns for data files. None of them matches code or a pickle.
PATTERNS = _PATTERNS.split()


def find(folder: Path) -> list[Path]:
    for link in folder.iterdir():
        if not link.exists() and any(link.match(pattern) for pattern in PATTERNS):
            raise ValueError(f"{link} is a broken link. Download or copy the model again.")
    return sorted({file for pattern in PATTERNS for file in folder.glob(pattern) if file.is_file()})


def copy(source: Path, target: Path) -> None:
    for file in find(source):
        copied = target / file.relative_to(source)
        copied.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copied)
