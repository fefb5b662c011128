"""The `engine` key: the name of a shipped profile, or the path of a user's own."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from dprouter.config.mistakes import suggestion
from dprouter.config.text import absolute, keyword, quoted, text

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the profiles inside the package; a checkout has them beside it.
PROFILES = _PACKAGE / "engines" if (_PACKAGE / "engines").is_dir() else _PACKAGE.parent / "engines"


def _engine(value: object) -> str:
    word = text(value)
    names = ["auto", *sorted(path.stem for path in PROFILES.glob("*.yaml"))]
    for name in names:
        if _letters(name) == _letters(word) and "/" not in word:
            return name
    if os.path.isfile(path := absolute(word, value)):
        return path
    if "/" in word or word.endswith((".yaml", ".yml")):
        raise ValueError(f"there is no profile file at {quoted(value)}")
    raise ValueError(f"unknown engine {quoted(value)}; {suggestion(word, names)}")


def _letters(name: str) -> str:
    return re.sub(r"[_. ]", "", keyword(name))


Engine = Annotated[str, BeforeValidator(_engine)]
