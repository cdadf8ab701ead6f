"""Find the parameters that hold one matrix for each expert, and say how "ep" and "tp" split them."""

import re
from collections.abc import Callable, Collection

from torch import Tensor, nn

from oarlock.errors import MeshError
from oarlock.layout import REPLICATE, Placement, Shard
from oarlock.parallel.experts.routed import Routed

_MIXTURE = re.compile("expert|moe|mixture", re.IGNORECASE)
_COUNT = re.compile(r"(\w+_)?(n|num)_(local_|routed_)?experts?")


def routed_stacks(model: nn.Module) -> dict[Tensor, tuple[Routed, int]]:
    """Those of modules that declare how they work, each with its module and its place among that one's stacks."""
    found = filter(None, map(Routed.of, model.modules()))
    places = [(routed, place) for routed in found for place in range(len(routed.form.stacks))]
    return {t: (routed, place) for routed, place in places if isinstance(t := routed.tensors[place], nn.Parameter)}


def stacks_of(model: nn.Module) -> list[Tensor]:
    """Those of modules that declare nothing go by names: a wrong guess costs time."""
    stacks = list(routed_stacks(model))
    for path, module in model.named_modules():
        names = f"{path.rpartition('.')[2]} {type(module).__name__}"
        counts = [n for key, n in vars(module).items() if type(n) is int and n > 1 and _COUNT.fullmatch(key)]
        for name, parameter in module.named_parameters(recurse=False):
            is_named = _MIXTURE.search(f"{names} {name}") and "shared" not in f"{names} {name}".lower()
            if parameter.ndim == 3 and len(parameter) > 1 and (is_named or len(parameter) in counts):
                stacks.append(parameter)
            elif parameter.ndim == 2 and is_named and any(len(parameter) % n == 0 < len(parameter) - n for n in counts):
                stacks.append(parameter)  # the matrices lie one below the other
    return list(dict.fromkeys(stacks))


def listed_experts(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the containers that have a module for each expert."""
    found = ((path, each) for path, each in model.named_modules() if isinstance(each, nn.ModuleList | nn.ModuleDict))
    return {
        path: each for path, each in found if "expert" in f"{path.rpartition('.')[2]} {type(each).__name__}".lower()
    }


def split_experts(model: nn.Module, parts: int, multiplied: Callable[[], Collection[Tensor]]) -> dict[Tensor, Shard]:
    """Each stack's placement along "ep". `multiplied` gives the parameters that the model is known never to index."""
    if not (stacks := stacks_of(model)):
        raise MeshError(f"parallelize: the mesh has ep={parts}, but {_lack(model)} Give those ranks to 'dp'.")
    routed = routed_stacks(model)
    whole = () if len(routed) == len(stacks) else multiplied()
    # Picking one expert from a stack that is split by expert would gather them all, each time.
    return {stack: Shard(0 if stack in routed or (stack in whole and stack.ndim == 3) else 1) for stack in stacks}


def split_inside(model: nn.Module, parts: int) -> dict[Tensor, Placement]:
    """The routed stacks' placements along "tp": the inner width where that can be split, and otherwise the experts."""
    splits: dict[Tensor, Placement] = {}
    for stack, (routed, place) in routed_stacks(model).items():
        form, down = routed.form, routed.tensors[1]
        shard = form.inner_splits(down.itemsize)[place] if form.splits_inside(down, parts) else Shard(0)
        splits[stack] = REPLICATE if shard is None else shard.canonical(stack.shape[shard.dim], parts)
    return splits


def _lack(model: nn.Module) -> str:
    if (path := next(iter(listed_experts(model)), None)) is not None:
        return (
            f"the experts in {path or 'the model'} are separate modules, and 'ep' splits only weights that are "
            "stacked, as one parameter of shape [experts, rows, columns]. With zero=3, 'dp' saves as much memory."
        )
    return "the model has no experts: no mixture in it has a parameter of shape [experts, rows, columns]."
