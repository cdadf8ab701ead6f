"""The `oarlock` command: one module a subcommand, each importing torch only when it runs."""

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _oarlock() -> None:
    """Write PyTorch for one device, run it on many."""


def main() -> None:
    app()
