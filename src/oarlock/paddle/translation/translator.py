"""Turn a program's description into steps, and list everything in it that cannot be translated."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.errors import UnsupportedError
from oarlock.paddle import operators, table
from oarlock.paddle.description import Block, Description, Op, PaddleFileError, Variable, offsets_name, shown, walk
from oarlock.paddle.interpreter.control_flow import Body, Branch, Loop, Select
from oarlock.paddle.interpreter.steps import Call, Operand, Step, release_early
from oarlock.paddle.interpreter.values import Known, Run, kind_of
from oarlock.paddle.translation import lookups, training
from oarlock.paddle.translation.binding import Binder

_FIRST_WITH_0D = 2006000
_CONTROL_ATTRIBUTES = {"is_scalar_condition": True}


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x


def _at_least_1d(x: Any) -> Any:
    return Known(x.items, x.dtype) if type(x) is Known else x.reshape(1) if x.dim() == 0 else x


def _postprocess(function: Callable[[Any], Any], name: str) -> Call:
    return Call(function.__name__, function, {}, [Operand("x", (name,), kind_of(Any))], [(name,)])


class Translation:
    """Steps for the forward part, and for a training program also for the loss's gradient and the update."""

    def __init__(
        self,
        description: Description,
        fetch: Sequence[str] | None = None,
        rings: Mapping[int, Sequence[int]] | None = None,
        tables: Mapping[str, int] | None = None,
    ) -> None:
        self._source, self.rings = description, dict(rings or {})
        description, self.table_ids, unsure, self.why_no_step = lookups.rewrite(description, tables or {})
        self.description = description
        self.parts = parts = training.split(description)
        operators.tables.annotate(description, parts.loss is not None)
        ops = list(walk([*parts.forward, *parts.seed, *parts.update]))
        self._write_counts = Counter(name for op in ops for name in op.writes)
        self._read = {name for op in ops for name in (*op.reads, *(n for block in op.blocks for n in block.results))}
        self.feeds = self._find_feeds()
        self.fetches = self._find_fetches(fetch)
        self._read.update(self.fetches)
        counted_by = {name for op in ops if op.type == lookups.LOOKUP for name in op.attrs.get("counted_by", ())}
        self.cut_counts = counted_by - self._read - {feed.name for feed in self.feeds}
        self._defined = {variable.name for variable in (*self.feeds, *description.stored)}
        self._write_counts.update(self._defined)
        self.known: dict[str, Known] = {}
        self.updated: set[str] = set()
        modes = [op.attrs.get("is_test", False) for op in ops if self._has_mode(op)]
        self.saved_for_inference = all(modes) and not parts.loss
        offsets = {feed.name: offsets_name(feed.name) for feed in self.feeds if feed.lod_level}
        nested = [f"{shown(feed.name)}: LoD of {feed.lod_level} levels" for feed in self.feeds if feed.lod_level > 1]
        self._binder = Binder(description.version, self.known, offsets, parts.problems + nested + unsure)

        self.forward = self._steps(parts.forward)
        self._need_defined("its outputs include", [*self.fetches, *filter(None, [parts.loss])])
        self._defined.update(name + training.GRADIENT for name in parts.trained)
        self.seed, self.update = self._steps(parts.seed), self._steps(parts.update)
        problems = sorted(Counter(self._binder.problems).items())
        self.unsupported = [text if count == 1 else f"{text} ({count} times)" for text, count in problems]

        later = [*self.seed, *self.update]
        stored = {variable.name for variable in description.stored}
        keep = {*self.fetches, *stored, *filter(None, [parts.loss]), *(name for step in later for name in step.reads)}
        release_early(self.forward, keep)
        self.read = {name for step in (*self.forward, *later) for name in step.reads} | set(self.fetches)
        self.state = [variable for variable in description.stored if variable.name in self.read]
        self.rewritten = sorted(stored.intersection(name for step in self.forward for name in step.writes))

    def __reduce__(self) -> tuple[Any, ...]:
        # Steps hold closures, so a copy is translated anew.
        return Translation, (self._source, self.fetches, self.rings, self.table_ids)

    def check(self) -> None:
        if self.unsupported:
            listed = "".join(f"\n  {problem}" for problem in self.unsupported)
            raise UnsupportedError(f"{self.description.path} uses what oarlock cannot translate:{listed}")

    def variable(self, name: str) -> Variable:
        return self.description.variables.get(name) or Variable(name)

    def _rule(self, op: Op) -> table.Rule | None:
        return table.find(op.type, self.description.pir)

    def _has_mode(self, op: Op) -> bool:
        rule = self._rule(op)
        return rule is not None and any(parameter.name == "is_test" for parameter in rule.parameters)

    def _find_feeds(self) -> list[Variable]:
        if self.description.feeds is not None:
            return [self.variable(name) for name in self.description.feeds]
        # An attribute can name a variable too, as a sparse table's label does.
        named = {value for op in self.parts.forward for value in op.attrs.values() if isinstance(value, str)}
        first_use = [name for op in walk(self.parts.forward) for name in op.reads] + sorted(named)
        used = [self.variable(name) for name in dict.fromkeys(first_use)]
        return [variable for variable in used if variable.is_data and not variable.persistable]

    def _find_fetches(self, fetch: Sequence[str] | None) -> list[str]:
        if fetch is not None:
            if unknown := [shown(name) for name in fetch if name not in self.description.variables]:
                raise PaddleFileError(f"{self.description.path} has no variable {', '.join(unknown)} to fetch.")
            return list(fetch)
        if self.description.fetches is not None:
            return self.description.fetches
        if self.parts.loss:
            return [self.parts.loss]
        unread: dict[str, None] = {}
        for op in self.parts.forward:
            for inner in walk([op]):
                for name in inner.reads:
                    unread.pop(name, None)
            rule = self._rule(op)
            written = op.writes if rule is None else [n for slot in rule.outputs[:1] for n in op.outputs.get(slot, [])]
            unread.update(dict.fromkeys(name for name in written if self.variable(name).dtype))
        return list(unread)

    def _need_defined(self, reader: str, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self._defined]:
            if self._binder.problems:
                return
            raise PaddleFileError(
                f"{self.description.path}: {reader} {shown(missing[0])}, which nothing writes, so it is damaged."
            )

    def _steps(self, ops: list[Op]) -> list[Step]:
        steps = []
        for op in ops:
            if op.type in ("if", "while", "conditional_block", "select_input"):
                steps.append(self._control(op))
            elif rule := self._rule(op):
                steps.extend(self._calls(op, rule))
            else:
                self._binder.problems.append(f"the operator {shown(op.type)}")
                for block in op.blocks:
                    self._body(block)
            self._defined.update(op.writes)
        return steps

    def _calls(self, op: Op, rule: table.Rule) -> list[Step]:
        before = len(self._binder.problems)
        call = self._binder.bind(op, rule)
        self._need_defined(f"{shown(op.type)} reads", [name for name in call.reads if not name.endswith("@offsets")])
        for slot, names in op.outputs.items():
            if slot not in rule.outputs and any(name in self._read and name not in op.reads for name in names):
                self._binder.add_problem(op, f"use of its output {shown(slot)}")
        ring = call.constants.get("ring_id", 0)
        if ring and ring not in self.rings:
            self._binder.add_problem(op, f"ring_id={ring}, unless its ranks are given, as in rings={{{ring}: [0, 1]}}")
        if self.saved_for_inference and "is_test" in call.constants:
            call.constants["is_test"] = False  # so that the module's own mode decides
        self.updated.update(
            name for operand in call.operands if operand.parameter in rule.updates for name in operand.names
        )
        if before == len(self._binder.problems) and self._fold(call):
            return []
        steps: list[Step] = [call]
        for variable in map(self.variable, call.writes):
            if variable.shape == (1,) and variable.dtype and self.description.version < _FIRST_WITH_0D:
                steps.append(_postprocess(_at_least_1d, variable.name))
            # Export marks everything as stopped, so the mark counts only in a training program.
            if variable.stop_gradient and self.parts.loss and not variable.persistable:
                steps.append(_postprocess(_detached, variable.name))
        return steps

    def _fold(self, call: Call) -> bool:
        """Constant folding: compute a value at load time, if its variable is never written again."""
        if not call.fold or len(call.writes) != 1 or self._write_counts[call.writes[0]] != 1:
            return False
        if not all(name in self.known for name in call.reads):
            return False
        try:
            value = call.folded(self.known, Run(torch.device("cpu")))
        except (ArithmeticError, LookupError, ValueError, TypeError):
            return False  # it may sit on a path that is never taken
        if type(value) is Known:
            (variable,) = map(self.variable, call.writes)
            self.known[variable.name] = _at_least_1d(value) if variable.shape == (1,) else value
        return type(value) is Known

    def _body(self, block: Block, targets: Sequence[str] = ()) -> Body:
        self._defined.update(block.args)
        steps = self._steps(block.ops)
        return Body(steps, block.results, targets)

    def _control(self, op: Op) -> Step:
        for name, value in op.attrs.items():
            if name not in table.HINTS and _CONTROL_ATTRIBUTES.get(name, ...) != value:
                self._binder.add_problem(op, f"{shown(name)}={shown(repr(value))}")
        step = self._pir_control(op) if self.description.pir else self._legacy_control(op)
        if step is None:
            raise PaddleFileError(
                f"{self.description.path}: a {op.type} operator has the wrong form, so it is damaged."
            )
        if not isinstance(step, Select):
            self._need_defined(f"{op.type} reads", op.inputs.get("Cond", op.inputs.get("Condition", [])))
        return step

    def _pir_control(self, op: Op) -> Step | None:
        match op.type, op.reads, op.blocks:
            case "if", [condition], [_, _] if all(len(block.results) == len(op.writes) for block in op.blocks):
                outer = [name for inner in walk([op]) for name in inner.writes if name in self._defined]
                then, otherwise = (self._body(block, op.writes) for block in op.blocks)
                return Branch(op.type, condition, then, otherwise, list(dict.fromkeys(op.writes + outer)))
            case "while", [_, *starts], [block] if len(starts) == len(block.args) == len(block.results) - 1:
                if len(starts) != len(op.writes):
                    return None
                carried = [f"%condition{id(op)}", *block.args]
                enter, leave = Body([], op.reads, carried), Body([], block.args, op.writes)
                return Loop(op.type, carried[0], enter, self._body(block, carried), leave)
        return None

    def _legacy_control(self, op: Op) -> Step | None:
        match op.type, op.inputs, op.blocks:
            case "conditional_block", {"Cond": [condition]}, [block]:
                body = self._body(block)
                visible = [name for name in op.outputs.get("Out", []) if name in body.writes]
                return Branch(op.type, condition, body, Body(), visible)
            case "while", {"Condition": [condition]}, [block]:
                body = self._body(block)
                if condition not in body.writes and not self._binder.problems:
                    raise PaddleFileError(
                        f"{self.description.path}: a loop never changes its condition, so it is damaged."
                    )
                return Loop(op.type, condition, Body(), body, Body())
            case "select_input", {"Mask": [index], "X": choices}, [] if len(op.writes) == 1:
                self._need_defined("select_input reads", op.reads)
                return Select(op.type, index, choices, op.writes[0])
        return None
