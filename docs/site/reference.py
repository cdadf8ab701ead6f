"""A MkDocs hook that writes the reference: a page for each topic, with the docstring of every name in `__all__`."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

SUBPACKAGES = ("checkpoint", "hf", "lightning", "paddle", "rpc", "sparse", "static")
PACKAGES = ["oarlock", *(f"oarlock.{name}" for name in SUBPACKAGES)]
# For each page, its title, the subpackages that define its names, and its guides.
TOPICS = {
    "models": ("Models and plans", ["parallel"], ["models", "data", "zero", "pipelines", "planning"]),
    "checkpoints": ("Checkpoints", ["checkpoint"], ["checkpoints"]),
    "hf": ("Hugging Face", ["hf"], ["hugging-face"]),
    "lightning": ("Lightning", ["lightning"], ["lightning"]),
    "tensors": ("Tensors and meshes", ["tensor", "layout"], ["tensors", "operators", "torch-distributed"]),
    "collectives": ("Ranks and collectives", ["comm"], ["running", "collectives"]),
    "static": ("Static programs", ["static"], ["static"]),
    "rpc": ("RPC", ["rpc"], ["rpc"]),
    "sparse": ("Sparse tables", ["sparse"], ["sparse", "click-logs"]),
    "paddle": ("Paddle models", ["paddle"], ["paddle"]),
    "errors": ("Errors", ["errors"], ["running"]),
}
PAGE_OF = {package: page for page, (_, packages, _) in TOPICS.items() for package in packages}
CODE = re.compile(r"```.*?```|`[^`]*`", re.DOTALL)
DOCTEST = re.compile(r"^(?:Example:\n)?( *>>> .*(?:\n.+)*)", re.MULTILINE)


def _public() -> Iterator[tuple[str, str, Any]]:
    """Each public value once, with the first package and name that give it."""
    seen = set()
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in sorted(module.__all__, key=str.lower):
            if id(value := getattr(module, name)) not in seen:
                seen.add(id(value))
                yield package, name, value


class PublicNames(griffe.Extension):
    """Shows Griffe the lazy names, which it cannot find in the source, and fences the examples."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:  # to Markdown, a doctest's prompt starts a quotation
            obj.docstring.value = DOCTEST.sub(lambda m: f"```pycon\n{textwrap.dedent(m[1])}\n```", obj.docstring.value)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for package, name, value in _public():
            if inspect.isclass(value) or inspect.isroutine(value):
                module = pkg.modules_collection[package]
                module.set_member(name, griffe.Alias(name, f"{value.__module__}.{value.__name__}"))


def _page(title: str, guides: dict[str, str], paths: list[str]) -> str:
    links = (f"[{text.splitlines()[0].removeprefix('# ')}](../{name}.md)" for name, text in guides.items())
    # Classes also have members for the library's own use. Those for users are the ones that a guide names.
    code = " ".join(CODE.findall("".join(guides.values())))
    named = "|".join(sorted(set(re.findall(r"\b[A-Za-z]\w*", code))))
    entries = (f"::: {path}\n    options:\n      filters: ['^({named})$']" for path in paths)
    return "\n\n".join([f"# {title}", f"In the guides: {', '.join(links)}.", *entries])


def on_files(files: Files, config: MkDocsConfig) -> Files:
    paths: dict[str, list[str]] = {page: [] for page in TOPICS}
    for package, name, value in _public():
        home = value.__module__ if package == "oarlock" else package
        paths[PAGE_OF[home.split(".")[1]]].append(f"{package}.{name}")
    for page, (title, _, names) in TOPICS.items():
        guides = {name: files.src_uris[f"{name}.md"].content_string for name in names}
        files.append(File.generated(config, f"reference/{page}.md", content=_page(title, guides, paths[page])))
    return files
