"""What a model's files say about it: how much it weighs, and its config."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import msgspec

Sizes = dict[str, int]  # by a file's path within its repository

# In order of preference: one is enough. The last is Mistral's own, usually a second copy.
WEIGHT_FORMATS = (
    r"(?!consolidated|.*\.(fp|bf)\d\d[.-]).+\.safetensors(\.index\.json)?",
    r"pytorch_model[^.]*\.bin(\.index\.json)?",
    r"consolidated.*\.safetensors(\.index\.json)?",
)
GGUF_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")

_TEXT_MODELS = ("text_config", "llm_config", "language_config")


class ModelFacts(msgspec.Struct, frozen=True):
    weight_bytes: int  # as stored; 0 if unknown
    config: dict[str, object] = {}

    def setting(self, key: str) -> object:
        """From the language model's part of the config, which a multimodal model nests."""
        parts = [*(self.config.get(name) for name in _TEXT_MODELS), self.config]
        return next((part[key] for part in parts if isinstance(part, dict) and key in part), None)

    @property
    def dtype(self) -> object:
        return self.setting("dtype") or self.setting("torch_dtype")

    @property
    def loaded_bytes(self) -> int:
        """Engines load a 32-bit checkpoint as 16-bit unless told not to."""
        return self.weight_bytes // 2 if self.dtype == "float32" else self.weight_bytes


def read_facts(model: Path) -> ModelFacts | None:
    """Look at a local folder or file. None for anything else, such as a hub id."""
    if not model.is_absolute() or not model.exists():
        return None
    if model.is_dir():
        sizes = {file.name: file.stat().st_size for file in model.iterdir() if file.is_file()}
        weights = {name: sizes[name] for name in weights_in("", sizes)}
        return ModelFacts(one_copy(weights), read_config(model / "config.json"))
    series = GGUF_SHARD.sub(r"-of-\2", model.name)
    shards = [f for f in model.parent.iterdir() if GGUF_SHARD.sub(r"-of-\2", f.name) == series]
    return ModelFacts(sum(shard.stat().st_size for shard in shards))


def read_config(path: Path) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError):
        # Some configs hold Infinity, which strict JSON can't carry and no check needs.
        config = json.loads(path.read_bytes(), parse_constant=lambda _: None)
        if isinstance(config, dict):
            return config
    return {}


def weights_in(folder: str, names: Collection[str]) -> list[str]:
    here = [name for name in names if os.path.dirname(name) == folder]
    for pattern in WEIGHT_FORMATS:
        found = [name for name in here if re.fullmatch(pattern, os.path.basename(name))]
        if not all(name.endswith(".json") for name in found):
            return found
    return []


def one_copy(weights: Sizes) -> int:
    """The size of the largest series of shards: some models hold their weights cut two ways."""
    series: Counter[str] = Counter()
    for name, size in weights.items():
        series[re.sub(r"\d+(?=-of-)" if "-of-" in name else r"\d+", "", name)] += size
    return max(series.values(), default=0)
