"""What all subcommands share: exit statuses, messages and options."""

from __future__ import annotations

import errno
import json
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from mrc_driver.config import NicConfig

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

Out = Annotated[Path, typer.Option(metavar="DIR", help="The output folder.", readable=False)]
Preset = Annotated[str, typer.Option(help="tiny, 100g, 200g, 400g, 800g or 1600g.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Change a parameter, such as planes, data_width, qps, mpr, evs or trace.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead, for scripts.")]


def shipped_folder(in_checkout: str, in_wheel: str) -> Path:
    """A checkout's own, or the copy that the wheel puts beside this package."""
    site = Path(__file__).parents[1]
    is_checkout = site.name == "cli" and (site.parent / "pyproject.toml").is_file()
    return site.parent / in_checkout if is_checkout else site / in_wheel


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def stop(message: object, status: int) -> NoReturn:
    # Amaranth warns of every block that a command which stops early leaves unelaborated.
    warnings.simplefilter("ignore")
    print(f"mrc: {message}", file=sys.stderr)
    raise typer.Exit(status)


def chosen_config(preset: str, settings: list[str] | None) -> NicConfig:
    from mrc_driver import config

    for setting in settings or ():
        if "=" not in setting:
            stop(f"--set takes NAME=VALUE, not {setting!r}", BAD_INPUT)
    changes = dict(setting.split("=", 1) for setting in settings or ())
    return config.preset(preset).with_settings(changes)


@contextmanager
def one_message() -> Iterator[None]:
    """Turn what can go wrong into a message and an exit status."""
    from mrc_driver.config import ConfigError
    from mrc_sim.errors import InputError, Violation

    # So that `kill`, `timeout` and a closed terminal clean up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except (InputError, ConfigError) as error:
        stop(error, BAD_INPUT)
    except Violation as error:
        stop(error, FAILED)
    except BrokenPipeError:
        raise
    except OSError as error:
        if not error.filename and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            stop(f"a working file in {tempfile.gettempdir()}: {error.strerror}", BAD_INPUT)
        stop(f"{error.filename}: {error.strerror}" if error.filename else error, BAD_INPUT)
    except KeyboardInterrupt:
        stop("interrupted", INTERRUPTED)
