"""Engine profiles: all that dprouter knows about an engine, read from a YAML file."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Literal

import msgspec
from ruamel.yaml import YAML, YAMLError

from dprouter.config import ConfigError

_PACKAGE = Path(__file__).parents[1]
# The wheel carries the profiles inside the package; a checkout has them beside it.
PROFILES = _PACKAGE / "engines" if (_PACKAGE / "engines").is_dir() else _PACKAGE.parent / "engines"


class _Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Settings(_Section, frozen=True):
    """Arguments and variables. A group or variable with an unset `{placeholder}` is left out."""

    args: tuple[tuple[str, ...], ...] = ()
    env: dict[str, str] = {}


class Wire(_Section, frozen=True):
    """How the engine's HTTP API departs from OpenAI's."""

    health: str = "/health"
    # False for an engine that answers only to the model path it was launched with.
    takes_name: bool = True
    # Whether a stream can be asked for its token counts through `stream_options`.
    stream_usage: bool = True


class Profile(_Section, frozen=True):
    name: str
    program: str
    install: str
    weights: Literal["safetensors", "gguf"] = "safetensors"
    # `engine: auto` takes the installed profile with the lowest rank for the device.
    rank: dict[Literal["gpu", "cpu"], int] = {}
    launch: Settings
    gpu: Settings = Settings()
    cpu: Settings = Settings()
    wire: Wire = Wire()

    def uses(self, placeholder: str) -> bool:
        return f"{{{placeholder}}}".encode() in msgspec.json.encode(
            (self.launch, self.gpu, self.cpu)
        )


@functools.cache
def shipped_profiles() -> dict[str, Profile]:
    return {path.stem: _read(path) for path in sorted(PROFILES.glob("*.yaml"))}


def load_profile(engine: str) -> Profile:
    """Return a shipped profile by its name, or a user's own by its path."""
    return shipped_profiles().get(engine) or _read(Path(engine))


def _read(path: Path) -> Profile:
    try:
        return msgspec.convert(YAML(typ="safe").load(path), Profile)
    except (OSError, YAMLError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path}: not a usable engine profile: {error}") from error
