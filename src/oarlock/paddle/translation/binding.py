"""Match one operator of a file to its rule in the table. Whatever the rule does not account for is a problem."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oarlock.paddle.description import Op, offsets_name, shown
from oarlock.paddle.interpreter.steps import Call, Operand
from oarlock.paddle.interpreter.values import Known
from oarlock.paddle.table import FOLDS, HINTS, NEUTRAL, Parameter, Rule


@dataclass
class Binder:
    """`offsets` gives, for each variable that has LoD, the variable that holds its offsets."""

    version: int
    known: Mapping[str, Known]
    offsets: dict[str, str]
    problems: list[str] = field(default_factory=list)

    def add_problem(self, op: Op, problem: str) -> None:
        self.problems.append(f"{shown(op.type)}: {problem}")

    def _variables(self, op: Op, source: str) -> list[str]:
        if source.startswith("lod("):
            names = op.inputs.get(source[4:-1], [])
            return [self.offsets[name] for name in names] if all(name in self.offsets for name in names) else []
        if source.startswith("var("):
            name = op.attrs.get(source[4:-1])
            return [name] if name and isinstance(name, str) else []
        return op.inputs.get(source, [])

    def _fill(self, call: Call, op: Op, parameter: Parameter) -> None:
        kind = parameter.kind
        attrs: dict[str, Any] = {**op.attrs, "version": self.version}
        for source in parameter.sources:
            names = self._variables(op, source)
            try:
                if names and kind.operand is None:
                    self.add_problem(op, f"a computed {shown(source)}")
                elif names and kind.operand and not kind.is_data and all(name in self.known for name in names):
                    values = [self.known[name] for name in names]
                    call.constants[parameter.name] = kind.operand(values[0] if len(values) == 1 else values, None)  # type: ignore[arg-type]
                elif names:
                    call.operands.append(Operand(parameter.name, tuple(names), kind))
                elif source in attrs and (attrs[source] != [] or source == parameter.sources[-1]):
                    call.constants[parameter.name] = kind.constant(attrs[source])
                else:
                    continue
            except (ValueError, OverflowError):
                self.add_problem(op, f"{shown(source)}={shown(repr(attrs.get(source, names)))}")
            return
        if parameter.required and parameter.nullable:
            call.constants[parameter.name] = None
        elif parameter.required:
            last = parameter.sources[-1]
            self.add_problem(op, f"input {last[4:-1]} without LoD" if last.startswith("lod(") else f"no {last}")

    def _check_unused(self, op: Op, rule: Rule) -> None:
        used = {source.split("(")[-1].rstrip(")") for p in rule.parameters for source in p.sources} | rule.ignores
        for slot in op.inputs:
            if slot not in used:
                self.add_problem(op, f"the input {shown(slot)}")
        for name, value in op.attrs.items():
            if name not in used and name not in HINTS and value not in NEUTRAL.get(name, ()):
                self.add_problem(op, f"{shown(name)}={shown(repr(value))}")
        if op.blocks:
            self.add_problem(op, "a block of operators")

    def _pass_on_offsets(self, op: Op, rule: Rule) -> None:
        """A result keeps the LoD of the first input that has one, and a list of results that of a list, by item.

        Paddle drops LoD where rows move or merge. A program that Paddle can run never asks for it afterwards.
        """
        sources = [names for p in rule.parameters for source in p.sources if (names := op.inputs.get(source))]
        first = next((self.offsets[name] for names in sources for name in names if name in self.offsets), None)
        for slot, names in op.outputs.items():
            by_item = len(names) > 1 and sources and len(sources[0]) == len(names)
            for index, name in enumerate(names):
                found = self.offsets.get(sources[0][index]) if by_item else first
                if found := offsets_name(name) if f"lod({slot})" in rule.outputs else found:
                    self.offsets[name] = found
                else:
                    self.offsets.pop(name, None)

    def bind(self, op: Op, rule: Rule) -> Call:
        outputs = [
            tuple(map(offsets_name, op.outputs.get(slot[4:-1], [])) if "(" in slot else op.outputs.get(slot, []))
            for slot in rule.outputs
        ]
        call = Call(op.type, rule.function, {}, [], outputs, rule.takes_run, FOLDS.get(rule.function))
        for parameter in rule.parameters:
            self._fill(call, op, parameter)
        self._check_unused(op, rule)
        self._pass_on_offsets(op, rule)
        return call
