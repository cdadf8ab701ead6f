"""`oarlock convert`: read the command line, run the converter, and report."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from oarlock.errors import OarlockError

HELP = """Convert torch.distributed code in PATH, a file, a notebook or a folder, to oarlock or to Paddle.

Exit status: 0 complete, 1 some lines are marked for you to finish, 2 a file failed or the run was refused.
"""


def convert(
    path: Annotated[Path, typer.Argument(metavar="PATH")],
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="OUT", help="A new or empty folder.")] = None,
    to: Annotated[str, typer.Option(metavar="oarlock|paddle", help="The target.")] = "oarlock",
    diff: Annotated[bool, typer.Option("--diff", help="Print the changes. Alone, it writes nothing.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Write the findings as JSON.")] = None,
    in_place: Annotated[bool, typer.Option("--in-place", help="Overwrite the input.")] = False,
    rules: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own rules, over the built-in ones.")] = None,
    python: Annotated[
        str | None, typer.Option(metavar="EXE", help="The Python that has the target, to check --rules with.")
    ] = None,
) -> None:
    from oarlock.convert.output import write
    from oarlock.convert.project import Project
    from oarlock.convert.reporting import terminal
    from oarlock.convert.reporting.report import EXIT_STATUS, as_json, check_path, status
    from oarlock.convert.rules.loading import ConvertError, load_table

    try:
        if output and in_place:
            raise ConvertError("pass either -o or --in-place, not both")
        if not (output or in_place or diff or report):
            raise ConvertError("say where the result goes: -o OUT, --in-place, or --diff to only look")
        project = Project(path, load_table(to, rules))
        destination = project.destination(output) if output else project.source if in_place else None
        if report:
            report = Path(os.path.realpath(report))
            check_path(report, project, destination, rules)
        if rules:
            from oarlock.convert.check import check_rules

            check_rules(project.table, rules, python or sys.executable)
        project.convert()
        changes = b"".join(terminal.diff(project)) if diff else b""
        if destination:
            project.write(destination)
        if report:
            report.parent.mkdir(parents=True, exist_ok=True)
            write(report, as_json(project))
    except (OarlockError, OSError) as error:
        typer.echo(f"oarlock convert: {error}", err=True)
        raise typer.Exit(2) from None
    typer.echo(changes, nl=False)
    # With --diff, standard output is a patch and nothing else.
    typer.echo("\n".join(terminal.summary(project)), err=diff)
    raise typer.Exit(EXIT_STATUS[status(project)])
