"""`oarlock run`: read the command line, and hand it to the launcher."""

import sys

import typer

from oarlock.cli.run_command import UsageError, check, parse

HELP = """Run a script on several processes: oarlock run -n 2 train.py ARGS...

\b
-n N                processes on this host (default 1), or cpu, gpu, auto
-m                  SCRIPT is a module, as in python -m
--max-restarts K    start all ranks again after a failure, up to K times

\b
On several hosts, run it on each, with torchrun's flags:
--nnodes N --node-rank I --master-addr ADDRESS --master-port PORT

Every other flag of torchrun is accepted too. All that follows SCRIPT goes to the script unchanged.
"""
# Flags are torchrun's to judge, and the script's arguments nobody's, so typer passes both on.
SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}


def run(context: typer.Context) -> None:
    try:
        command = parse(context.args)
        if {"-h", "--help"} & command.flags.keys():
            typer.echo(context.get_help())
            return
        check(command)
        from oarlock.cli.run_launcher import launch

        raise typer.Exit(launch(command))
    except UsageError as error:
        print(f"oarlock run: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
