"""Put the file, the variables and the flags together, and validate the result."""

from pathlib import Path

from pydantic import ValidationError

from dprouter.config import overrides
from dprouter.config.document import Document
from dprouter.config.mistakes import ConfigError, Location, Mistake, Origins
from dprouter.config.schema import Config
from dprouter.config.section import Written, mistakes_in


def load_config(
    path: Path | None,
    *,
    model: str | None = None,
    gpus: str | None = None,
    host: str | None = None,
    port: int | None = None,
) -> Config:
    """Flags win over variables, and those over the file. `ConfigError` lists every mistake."""
    data: Written = {}
    mistakes: list[Mistake] = []
    origins = Origins()
    if path is not None:
        document = Document(path)
        data, mistakes = document.data, document.mistakes
        origins = Origins(str(path), document.lines)

    flags = overrides.from_flags(model=model, gpus=gpus, host=host, port=port)
    for override in (*overrides.from_variables(), *flags):
        if location := overrides.apply(override, data):
            origins.overrides[location] = override.source
    if path is None and ("models", 0, "model") not in origins.overrides:
        raise ConfigError("nothing to serve: pass a config file or --model, or set DPROUTER_MODEL")

    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        # A value with an unset variable would fail again as a bad number, URL or GPU.
        unreadable = {_key(mistake.location) for mistake in mistakes if mistake.line is None}
        mistakes += [
            found for found in mistakes_in(error) if _key(found.location) not in unreadable
        ]
    if mistakes:
        raise origins.error(mistakes)
    config._origins = origins
    return config


def _key(location: Location) -> Location:
    """The key that holds a list item."""
    return _key(location[:-1]) if location and isinstance(location[-1], int) else location
