"""What a rule table says, and how a dotted name finds its rule. docs/convert.md describes the format."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from oarlock.convert.rules.signature import Signature

Literal = str | int | float | bool | None


@lru_cache(4096)
def prefixes(name: str) -> tuple[str, ...]:
    """`a.b.c`, `a.b`, `a`."""
    parts = name.split(".")
    return tuple(".".join(parts[:size]) for size in range(len(parts), 0, -1))


def within(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(prefix + ".")


@dataclass(frozen=True)
class Rule:
    source: str
    to: str | None = None
    keep: str | None = None
    unsupported: str | None = None
    args: Signature | None = None
    to_args: Signature | None = None
    rename: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, Literal] = field(default_factory=dict)
    values: dict[str, dict[Literal, Literal]] = field(default_factory=dict)
    wrap: dict[str, str] = field(default_factory=dict)
    drop: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    refuse: dict[str, str] = field(default_factory=dict)
    members: tuple[str, ...] | None = None
    as_value: str | None = None
    pure: bool = False
    type_only: bool = False
    note: str = ""

    @cached_property
    def target_positions(self) -> tuple[str, ...]:
        """The source's names for the target's positional parameters."""
        if self.to_args:
            back = {new: old for old, new in self.rename.items()}
            return tuple(back.get(name, name) for name in self.to_args.positional)
        return tuple(name for name in (self.args.positional if self.args else ()) if name not in self.removed)

    @cached_property
    def removed(self) -> frozenset[str]:
        return frozenset({*self.drop, *self.refuse})

    @cached_property
    def changed_keywords(self) -> frozenset[str]:
        """Parameters that cannot be passed by keyword as they stand."""
        return self.removed | {*self.rename, *self.changed_values}

    @cached_property
    def changed_values(self) -> frozenset[str]:
        # With `wrap: "{}"` the target takes the source's values too, so mapping them is optional.
        return frozenset(name for name in {*self.values, *self.wrap} if self.wrap.get(name) != "{}")

    @cached_property
    def changed_positions(self) -> frozenset[int]:
        """Places at which a positional argument cannot be passed as it stands."""
        return frozenset(
            place
            for place, name in enumerate(self.args.positional if self.args else ())
            if name in self.removed | self.changed_values or self.target_positions[place : place + 1] != (name,)
        )

    @property
    def changes_calls(self) -> bool:
        return bool(self.changed_keywords or self.changed_positions or self.defaults)


@dataclass(frozen=True)
class Method:
    """A tensor method or attribute, known by its name alone."""

    name: str
    unsupported: str
    when: str = "always"


@dataclass(frozen=True)
class Table:
    target: str
    sources: tuple[str, ...]
    modules: dict[str, str]
    aliases: dict[str, str]
    rules: dict[str, Rule]
    methods: dict[str, Method] = field(default_factory=dict)
    support: tuple[str, ...] = ()
    standalone: bool = False

    def canonical(self, name: str) -> str:
        for _ in range(len(self.aliases)):
            for prefix in prefixes(name):
                if prefix in self.rules:
                    return name
                if prefix in self.aliases:
                    name = self.aliases[prefix] + name[len(prefix) :]
                    break
            else:
                break
        return name

    def find(self, name: str) -> tuple[Rule, int] | None:
        """The rule for the longest prefix of a name, and how many attributes follow that prefix."""
        name = self.canonical(name)
        for rest, prefix in enumerate(prefixes(name)):
            if rule := self.rules.get(prefix) or self.rules.get(prefix + ".*"):
                return rule, rest
        return None

    def watches(self, name: str) -> bool:
        """Whether the name must not pass without a rule."""
        return any(within(self.canonical(name), source) for source in self.sources)

    @cached_property
    def namespaces(self) -> frozenset[str]:
        """Every dotted name that has a rule beneath it."""
        return frozenset(prefix for name in (*self.rules, *self.aliases) for prefix in prefixes(name)[1:])

    @cached_property
    def packages(self) -> frozenset[str]:
        return frozenset(name.partition(".")[0] for name in (*self.sources, *self.rules, *self.aliases))

    @cached_property
    def mentions(self) -> list[list[bytes]]:
        """A file can need a change only if it holds every word of one of these lists."""
        others = [name for name, rule in self.rules.items() if not rule.keep]
        others += [name for name, meaning in self.aliases.items() if meaning not in self.rules or meaning in others]
        names = {*self.sources, *(name for name in others if not any(within(name, top) for top in self.sources))}
        return [name.removesuffix(".*").encode().split(b".") for name in sorted(names)]

    def module_of(self, name: str) -> str:
        """The module to import in order to reach a target name."""
        return next((prefix for prefix in prefixes(name) if prefix in self.modules), name.partition(".")[0])
