"""The tree's rules that import-linter cannot hold: torch's private names and patches, and the size of a folder."""

import ast
import collections
import re
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).parents[1] / "src" / "oarlock"
# The support files are copied into converted programs, where `torch` is not installed.
OUTSIDE = [p for p in sorted(SOURCE.rglob("*.py")) if not {"_torch", "support"} & set(p.relative_to(SOURCE).parts)]
GLOBAL_HOOK = re.compile(r"register_(module_\w+|optimizer_step_\w+|backend)$|add_safe_globals$")
OWNERS = (torch.ones(1), torch.nn.Module(), torch.optim.SGD([torch.ones(1)]), torch.amp.GradScaler("cpu"))
PRIVATE_ATTRIBUTES = {name for owner in OWNERS for name in dir(owner) if re.fullmatch(r"_[a-z]\w*", name)}
PRIVATE_ATTRIBUTES.remove("_apply")  # which subclasses of Module and ParallelStyle are meant to override


def is_private(path):
    return any(part.startswith("_") and not part.endswith("__") for part in path.split("."))


def breaches(source):
    """The private names of torch that a module reaches from its imports, and its changes to torch."""
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {each.asname or each.name: each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    imported = {name: path for name, path in imported.items() if path.split(".")[0] == "torch"}
    imported |= {"torch": "torch"} if any(name.startswith("torch.") for name in imported) else {}

    def path_of(node):
        if isinstance(node, ast.Attribute):
            return (owner := path_of(node.value)) and f"{owner}.{node.attr}"
        return imported.get(node.id) if isinstance(node, ast.Name) else None

    found = {path for path in imported.values() if is_private(path)}
    for node in ast.walk(tree):
        if (path := path_of(node)) and (is_private(path) or GLOBAL_HOOK.search(path)):
            found.add(path)
        elif getattr(node, "attr", None) in PRIVATE_ATTRIBUTES and getattr(node.value, "id", "") != "self":
            found.add(node.attr)
        elif path and not isinstance(node.ctx, ast.Load):
            found.add(f"{path} =")
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr" and path_of(node.args[0]):
            found.add(f"setattr({path_of(node.args[0])})")
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._C.x()",
        "import torch.nn\ntorch._dynamo",
        "from torch.utils._pytree import tree_map",
        "import torch.distributed as dist\ndist.distributed_c10d._world",
        "x._version",
        "from torch import nn\nnn.Module.to = None",
        "from torch import Tensor\nsetattr(Tensor, 'add', None)",
        "import torch\ntorch.optim.optimizer.register_optimizer_step_pre_hook(print)",
    ],
)
def test_each_kind_of_breach_is_found(source):
    assert breaches(source)


def test_private_names_and_patches_of_torch_stay_in_one_package():
    found = {str(path.relative_to(SOURCE)): breaches(path.read_text()) for path in OUTSIDE}
    assert len(found) > 100
    assert {name: names for name, names in found.items() if names} == {}


def test_a_folder_holds_about_a_dozen_files():
    sizes = collections.Counter(p.parent for p in SOURCE.rglob("*.py") if p.name != "__init__.py")
    del sizes[SOURCE / "paddle" / "operators"]  # a table of operators
    assert {str(folder.relative_to(SOURCE)): size for folder, size in sizes.items() if size > 14} == {}
