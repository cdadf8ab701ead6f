"""Write docs/convert-coverage.md from the tables: `python -m oarlock.convert.coverage`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

from oarlock.convert.rules.loading import TARGETS, load_table
from oarlock.convert.rules.table import Rule, Table

_OPENING = """\
# What the converter covers

Generated from the rule tables by `python -m oarlock.convert.coverage`. [Converting code](convert.md) explains them.
A leading dot stands for `torch.distributed.`, and `*` for every name in a module."""


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name.replace('torch.distributed.', '.')}`" for name in names)


def _changes(rule: Rule) -> str:
    parts = [f"`{old}` becomes `{new}`." for old, new in rule.rename.items()]
    parts += [f"Passes `{name}={value!r}`." for name, value in rule.defaults.items()]
    for opening, names in (("Drops", rule.drop), ("Marks", rule.refuse), ("Members:", rule.members or ())):
        parts += [f"{opening} {_code(names)}."] * bool(names)
    parts += [f"Calls `{rule.as_value}` instead in a file that mentions {_code(rule.unless)}."] * bool(rule.unless)
    return " ".join([*parts, rule.note]).strip()


def _by_reason(title: str, pairs: Iterable[tuple[str, str | None]]) -> Iterator[str]:
    groups = defaultdict(list)
    for name, reason in pairs:
        if reason:
            groups[reason].append(name)
    if groups:
        yield f"\n### {title}\n\n| Names | Reason |\n| --- | --- |"
        yield from (f"| {_code(names)} | {reason} |" for reason, names in groups.items())


def _section(table: Table) -> Iterator[str]:
    rules = table.rules.values()
    converted = [rule for rule in rules if not rule.keep and not rule.unsupported]
    yield f"\n## To {table.target}\n"
    yield textwrap.fill(
        f"{len(converted)} rules convert a name, {sum(bool(rule.keep) for rule in rules)} keep one, and "
        f"{sum(bool(rule.unsupported) for rule in rules)} mark one with advice. "
        f"Any other name in {_code(table.sources)} is marked.",
        120,
    )
    yield "\n### Converted\n\n| Source | Target | Changes |\n| --- | --- | --- |"
    yield from (f"| {_code([r.source])} | `{r.to or r.source}` | {_changes(r)} |" for r in converted)
    yield from _by_reason("Kept", ((rule.source, rule.keep) for rule in rules))
    yield from _by_reason("Marked", ((rule.source, rule.unsupported) for rule in rules))
    yield from _by_reason("Marked tensor methods", ((m.name, m.unsupported) for m in table.methods.values()))


def page() -> str:
    return "\n".join([_OPENING, *(line for target in TARGETS for line in _section(load_table(target)))]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
