"""Compare a table with the real signatures on both sides: `python -m oarlock.convert.check TARGET`.

The libraries are imported by `probe`, in another process, so this one still has no torch.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from oarlock.convert.rules.loading import SUPPORT, ConvertError, load_table, read_table
from oarlock.convert.rules.signature import Signature
from oarlock.convert.rules.table import Rule, Table

_SECONDS = 300


def probe(names: Iterable[tuple[str, str | None]], python: str, path: Iterable[Path] = ()) -> dict[str, dict]:
    request = json.dumps({"names": list(dict(names).items()), "path": [str(folder) for folder in (SUPPORT, *path)]})
    # As a script, it would see its own folder first on the path, and its siblings would hide real modules.
    script = (Path(__file__).parent / "probe.py").read_text()
    command = [python, "-B", "-c", "import sys; sys.path[:] = filter(None, sys.path)\n" + script]
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=_SECONDS, check=True)
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        reason = getattr(error, "stderr", None) or getattr(error, "strerror", None) or type(error).__name__
        raise ConvertError(f"cannot check the rules with {python}: {str(reason).strip()[-500:]}") from None


def _signature(found: dict) -> Signature | None:
    if (parameters := found["parameters"]) is None:
        return None

    def named(*kinds: str) -> tuple[str, ...]:
        return tuple(name for name, kind, _ in parameters if kind in kinds)

    return Signature(
        named("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"),
        named("KEYWORD_ONLY"),
        len(named("POSITIONAL_ONLY")),
        next(iter(named("VAR_POSITIONAL")), None),
        next(iter(named("VAR_KEYWORD")), None),
        {name: default for name, _, default in parameters if default is not None},
    )


def _text(signature: Signature) -> str:
    parts = [f"{name}={signature.defaults[name]}" if name in signature.defaults else name for name in signature.names]
    if signature.star or signature.keyword_only:
        parts.insert(len(signature.positional), f"*{signature.star or ''}")
    return ", ".join(parts + [f"**{signature.double_star}"] * bool(signature.double_star))


def _stated(field: str, stated: Signature, found: dict) -> Iterator[str]:
    if real := _signature(found):
        same = (stated.positional, set(stated.keyword_only)) == (real.positional, set(real.keyword_only))
        wrong = [
            name
            for name, value in stated.defaults.items()
            if value != "..." and real.defaults.get(name) not in (value, "...")
        ]
        if not same or wrong or bool(stated.star) != bool(real.star):
            yield f"{field} does not match the real argument list, which is: {_text(real)}"
    elif not found["callable"]:
        yield f"{field} is given for something that cannot be called"
    elif found["documented"]:
        for name in stated.names:
            if not re.search(rf"\b{name}\b", found["documented"]):
                yield f"{field} names {name}, which the real function does not document"


def _accepts(rule: Rule, source: Signature, target: Signature, name: str) -> Iterator[str]:
    """Whatever call the source takes, the target must take what the rule makes of it."""
    passed = {old: rule.rename.get(old, old) for old in source.names if old not in rule.removed}
    by_position = source.positional[: source.positional_only]
    for old, new in passed.items():
        if old in by_position:
            continue
        if new not in target.names[target.positional_only :]:
            if not target.double_star or old in rule.rename:
                yield f"{name} has no argument {new}: it takes ({_text(target)})"
        elif old in source.defaults and old not in rule.defaults:
            was, now = source.defaults[old], target.defaults.get(new)
            was = {repr(key): repr(value) for key, value in rule.values.get(old, {}).items()}.get(was, was)
            if now is None or (was != now and not {was, now} & {"...", "None"}):
                yield f"the default of {old} is {was}, and in {name} it is {now or 'absent'}: state it under `defaults`"
    places = rule.target_positions if rule.args else source.positional
    for place, old in enumerate(places):
        real = target.positional[place : place + 1]
        fits = real == (passed.get(old),) or (real and old in by_position) or (not real and target.star)
        if old in passed and not fits and (passed[old] in target.names or target.double_star or old in by_position):
            yield f"{name} does not take {passed[old]} in place {place + 1}: give `args` and `to_args: {_text(target)}`"
            break
    if source.star and not target.star:
        yield f"{name} does not take *{source.star}"
    supplied = {*passed.values(), *(rule.rename.get(old, old) for old in rule.defaults)}
    for new in supplied - {*passed.values(), *target.names}:
        yield f"defaults names {new}, which {name} does not take"
    for new in set(target.names[len(by_position) :]) - supplied - set(target.defaults):
        yield f"{name} needs {new}, which the rule does not supply"


def _names(rule: Rule) -> tuple[list[str], list[str]]:
    source, members = rule.source.removesuffix(".*"), ["", *(f".{member}" for member in rule.members or ())]
    targets = [rule.to + member for member in members] if rule.to else []
    return [source + member for member in members], [*targets, *filter(None, [rule.as_value])]


def _rule(rule: Rule, sources: dict[str, dict], targets: dict[str, dict]) -> Iterator[str]:
    source_names, target_names = _names(rule)
    probed = [(name, sources[name]) for name in source_names] + [(name, targets[name]) for name in target_names]
    if missing := [f"{name} does not exist ({found['error']})" for name, found in probed if "error" in found]:
        yield from missing
        return
    if rule.keep or rule.unsupported:
        return
    source = sources[rule.source]
    target = targets[rule.to] if rule.to else source
    if source["module"]:
        yield "it is a module: write a rule for each name in it"
    if source["callable"] and not target["callable"] and not rule.type_only:
        yield f"{rule.to} cannot be called"
    if rule.args:
        yield from _stated("args", rule.args, source)
    if rule.to_args:
        yield from _stated("to_args", rule.to_args, target)
    given, taken = _signature(source) or rule.args, _signature(target) or rule.to_args
    if rule.type_only:
        return
    if given and taken:
        yield from _accepts(rule, given, taken, rule.to or rule.source)
    elif target["callable"] and rule.rename:
        yield f"{rule.to} has no signature to check `rename` against: give `to_args`"
    if given and rule.as_value and (adapter := _signature(targets[rule.as_value])):
        yield from _accepts(Rule(rule.source), given, adapter, rule.as_value)


def check(
    table: Table, only: Table | None = None, python: str = sys.executable, path: Iterable[Path] = ()
) -> list[str]:
    """What is wrong with the table, or with its part `only`. The target's libraries are those of `python`."""
    only = only or table
    names = [_names(rule) for rule in only.rules.values()]
    aliases = {name for pair in only.aliases.items() for name in pair}
    methods = {f"torch.Tensor.{name}" for name in only.methods if name[0] != "_"}
    source_names = [
        (name, None) for name in sorted({*only.sources, *aliases}) + [n for found, _ in names for n in found]
    ]
    source_names += [(name.replace("torch.", "torch.distributed.tensor.D"), None) for name in methods]
    target_names = [
        (name, table.module_of(name)) for name in [*only.modules, *(n for _, found in names for n in found)]
    ]
    if python == sys.executable:
        sources = targets = probe([*target_names, *source_names], python, path)
    else:
        sources, targets = probe(source_names, sys.executable, path), probe(target_names, python, path)
    if absent := [name for name, _ in target_names if targets[name].get("absent")]:
        package = absent[0].partition(".")[0]
        return [
            f"{absent[0]} does not exist: there is no package {package}. If another environment has it, pass --python"
        ]
    problems = [f"{rule.source}: {text}" for rule in only.rules.values() for text in _rule(rule, sources, targets)]
    ruled = {name for found, _ in names for name in found}
    problems += [f"{name} does not exist" for name, _ in source_names if name not in ruled and "error" in sources[name]]
    return problems + [f"modules: {name} is not a module" for name in only.modules if not targets[name].get("module")]


def check_rules(table: Table, path: Path, python: str) -> None:
    """Refuse a user's table that fails the check. Its targets may be modules that lie beside it."""
    if problems := check(table, read_table(path), python, [path.resolve().parent]):
        raise ConvertError("\n  ".join([f"{path} does not match the installed libraries:", *problems]))


if __name__ == "__main__":
    found = check(load_table(sys.argv[1]), python=sys.argv[2] if len(sys.argv) > 2 else sys.executable)
    print(*found, f"{len(found)} problems", sep="\n")
    sys.exit(bool(found))
