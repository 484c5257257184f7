"""The one command. Each part is imported only when its subcommand runs."""

import atexit
import gc
import importlib
import logging
import os
import pkgutil
import sys

import typer

from sunfed import extras
from sunfed.errors import InputError, Restart
from sunfed_cli import commands

app = typer.Typer(
    help="Federated learning for fleets that live on sunlight.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name)(importlib.import_module(f"{commands.__name__}.{_module.name}").command)


def main() -> None:
    atexit.register(gc.freeze)  # spares a search for cycles in memory that the system is about to take back
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or each idle thread spins for a tenth of a second
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # or it reads every installed package's metadata
    try:
        app()
    except InputError as error:
        _refuse(str(error))
    except Restart as error:
        logging.getLogger("sunfed").warning("%s. Starting again", error)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    except ModuleNotFoundError as error:
        _refuse(extras.remedy(error))
    except OSError as error:
        if error.filename is None:
            raise
        _refuse(f"{error.filename!s:.300}: {error.strerror}. Check that path, and that this user may use it.")


def _refuse(message: str) -> None:
    print(f"sunfed: {message}", file=sys.stderr)
    sys.exit(2)
