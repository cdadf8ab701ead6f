"""An argument list as a rule writes it: the inside of a `def`'s brackets."""

import ast
from dataclasses import dataclass


@dataclass(frozen=True)
class Signature:
    positional: tuple[str, ...]
    keyword_only: tuple[str, ...]
    positional_only: int
    star: str | None
    double_star: str | None
    defaults: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "Signature":
        match ast.parse(f"def f({text}): pass").body:
            case [ast.FunctionDef(args=found, body=[ast.Pass()])]:
                pass
            case _:
                raise SyntaxError("not an argument list")
        positional = [*found.posonlyargs, *found.args]
        pairs = [
            *zip(reversed(positional), reversed(found.defaults), strict=False),
            *zip(found.kwonlyargs, found.kw_defaults, strict=True),
        ]
        return cls(
            tuple(arg.arg for arg in positional),
            tuple(arg.arg for arg in found.kwonlyargs),
            len(found.posonlyargs),
            found.vararg.arg if found.vararg else None,
            found.kwarg.arg if found.kwarg else None,
            {arg.arg: ast.unparse(value) for arg, value in pairs if value},
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.positional + self.keyword_only
