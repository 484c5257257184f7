"""The one command. Each part is imported only when its subcommand runs."""

import sys

import typer

from sunfed.errors import InputError
from sunfed_cli import emulate, services

# What to install when an import fails.
_EXTRAS = {
    "emulator": ("amqtt", "pandas", "pvlib"),
    "coordinator": ("jinja2", "plotly", "scipy"),
    "learning": ("sklearn", "timm", "torch", "torch_pruning", "torchvision"),
    "board": ("onnx", "onnxruntime"),
}

app = typer.Typer(
    help="Federated learning for fleets that live on sunlight.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(emulate.emulate)
app.command()(services.coordinator)
app.command()(services.agent)


def main() -> None:
    try:
        app()
    except InputError as error:
        _refuse(str(error))
    except ModuleNotFoundError as error:
        for extra, modules in _EXTRAS.items():
            if error.name in modules:
                _refuse(f'{error.name} is not installed. In the sunfed folder, run: pip install ".[{extra}]"')
        raise


def _refuse(message: str) -> None:
    print(f"sunfed: {message}", file=sys.stderr)
    sys.exit(2)
