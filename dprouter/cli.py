"""The commands. Each imports what it needs, so that `--help` is quick."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="One pinned inference engine per GPU, behind one OpenAI-compatible endpoint.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[
    Path | None, typer.Argument(help="The config file. --model can stand in for it.")
]
Model = Annotated[str | None, typer.Option(help="A hub id, a folder or a GGUF file.")]
Gpus = Annotated[str | None, typer.Option(help="Such as 2,3 or 0-3 or all or none.")]
Host = Annotated[str | None, typer.Option(help="The address to listen on.")]
Port = Annotated[int | None, typer.Option(help="The port to listen on; 0 picks a free one.")]

ByConfig = Annotated[Path | None, typer.Option(help="Find the gateway by its config file.")]
ByStateDir = Annotated[Path | None, typer.Option(help="Find the gateway by its state folder.")]
ByUrl = Annotated[str | None, typer.Option(help="Find the gateway by its URL.")]


@app.command()
def serve(
    config: ConfigFile = None,
    model: Model = None,
    gpus: Gpus = None,
    host: Host = None,
    port: Port = None,
) -> None:
    """Start the engines and serve. SIGTERM or Ctrl-C drains; a second one stops at once."""
    from dprouter.pid1 import leave_an_init_behind

    leave_an_init_behind()
    from dprouter import app
    from dprouter.config import ConfigError, load_config
    from dprouter.diagnosis.finding import Problem
    from dprouter.instance import InstanceError

    with _exit_on(ConfigError, code=2), _exit_on(Problem, InstanceError, code=1):
        settings = load_config(config, model=model, gpus=gpus, host=host, port=port)
        raise typer.Exit(app.serve(settings, config and config.resolve()))


@app.command()
def wait(
    config: ByConfig = None,
    state_dir: ByStateDir = None,
    url: ByUrl = None,
    timeout: Annotated[float | None, typer.Option(help="Give up after so many seconds.")] = None,
) -> None:
    """Print the gateway's URL once every replica is ready."""
    from dprouter.client import Locator, wait_until_ready
    from dprouter.instance import InstanceError

    with _exit_on(InstanceError, code=1):
        print(wait_until_ready(Locator(config, state_dir, url), timeout))


@contextlib.contextmanager
def _exit_on(*kinds: type[Exception], code: int) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        print(error, file=sys.stderr)
        raise typer.Exit(code) from None


def main() -> None:
    app(prog_name="dprouter")
