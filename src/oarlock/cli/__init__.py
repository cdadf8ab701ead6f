"""The `oarlock` command: one module a subcommand, each importing torch only when it runs."""

import typer

from oarlock.cli import convert, inspect, plan, run

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("run", help=run.HELP, context_settings=run.SETTINGS, add_help_option=False)(run.run)
app.command("plan", help=plan.HELP)(plan.plan)
app.command("convert", help=convert.HELP)(convert.convert)
app.command("inspect", help=inspect.HELP)(inspect.inspect)


@app.callback()
def _oarlock() -> None:
    """Write PyTorch for one device, run it on many."""


def main() -> None:
    app()
