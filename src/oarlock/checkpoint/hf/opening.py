"""`from_pretrained`: `transformers` builds the model on the meta device, and each rank reads its own shards."""

import contextlib
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from oarlock._util import files
from oarlock._util.progress import progress
from oarlock.checkpoint import async_save, meta_init
from oarlock.checkpoint.coordinator import Coordinator
from oarlock.checkpoint.format import index, reader, regions
from oarlock.checkpoint.format.reader import StoredTensor
from oarlock.checkpoint.hf import conversions, hub
from oarlock.checkpoint.hf.read import CONFIG, SafetensorsFiles
from oarlock.checkpoint.state import shards
from oarlock.checkpoint.state.targets import Targets
from oarlock.errors import CheckpointError
from oarlock.layout import Mesh
from oarlock.tensor.local import become

_PLACED = "oarlock places the weights. Leave it out, and give a mesh"
_REFUSED = {
    **dict.fromkeys(("device_map", "device_mesh", "distributed_config", "max_memory", "tp_plan", "tp_size"), _PLACED),
    **dict.fromkeys(("gguf_file", "quantization_config"), "quantized weights cannot be sharded. Leave it out"),
    **dict.fromkeys(("kernel_config", "use_kernels"), "the hub's kernels take no sharded tensors. Leave it out"),
    "state_dict": "it holds the whole model. Give that model to ol.parallelize",
}
_OTHERS = "Build any other model on the meta device, and call ol.parallelize and ol.load_state_dict."
_WHOLE = "Open the model with transformers, and give it to ol.parallelize."
_INDEPENDENT_STARTS = (True, False, "gaussian", "orthogonal", "eva")
"""The values of LoRA's `init_lora_weights` that leave the model's weights as its files have them."""
_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}
"""The class for each of peft's task types."""


def from_pretrained(
    name_or_folder: str | os.PathLike,
    mesh: Mesh | None = None,
    *,
    model_class: Any = None,
    example: Any = None,
    memory: float | None = None,
    zero: int | None = None,
    stages: Any = None,
    recompute: Any = None,
    **kwargs: Any,
) -> Any:
    """Open a `transformers` model as its own `from_pretrained` does, sharded as by `ol.parallelize`.

    Every rank must call it. Each reads only its own shards, onto `ol.device()`, and one on each host downloads.

    Args:
        name_or_folder: A model with safetensors weights, or a peft adapter, by its name on the hub or its folder.
        mesh: As for `ol.parallelize`, which chooses one if it is left out.
        model_class: Such as `transformers.AutoModelForSequenceClassification`. By default, the class that was saved.
        example: One whole batch, as for `ol.parallelize`.
        memory: What each rank may use, as for `ol.parallelize`.
        zero: The ZeRO stage, as for `ol.parallelize`.
        stages: Where a pipeline is cut, as for `ol.parallelize`.
        recompute: What backward computes again, as for `ol.parallelize`.
        **kwargs: For `from_pretrained` of `transformers`, such as `dtype`, `revision` or `num_labels`.

    Returns:
        The model, in eval mode.

    Raises:
        CheckpointError: On every rank, if a file is missing, damaged, pickled or quantized, or does not fit the model.

    Example:
        >>> import transformers
        >>> config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2)
        >>> ol.save_pretrained(transformers.GPT2LMHeadModel(config), "tiny")
        >>> model = ol.from_pretrained("tiny", ol.init_mesh(dp=2), zero=3)
        >>> model(torch.tensor([[1, 2, 3], [4, 5, 6]])).logits.shape
        torch.Size([2, 3, 50257])
    """
    from oarlock.parallel.auto import parallelize

    coordinator = Coordinator("from_pretrained", None)
    opening = _Opening(name_or_folder, model_class, kwargs)
    hosts = coordinator.step(opening.start)
    downloads = hosts.index(hosts[coordinator.index]) == coordinator.index
    coordinator.step(opening.download if downloads else lambda: None)
    with contextlib.ExitStack() as held:
        coordinator.on_first(lambda: opening.lock(held))
        found = coordinator.step(lambda: opening.build(downloads, quiet=coordinator.index > 0))
        for rank, (checksum, path) in enumerate(found):
            if checksum != found[0][0]:
                raise CheckpointError(
                    f"from_pretrained: rank 0 found one model at {found[0][1]}, and rank {rank} another at {path}. "
                    "Give every rank the same one."
                )
        parallelize(opening.model, mesh, example=example, memory=memory, zero=zero, stages=stages, recompute=recompute)
        with progress(f"loading {name_or_folder}", 1, first=coordinator.index == 0) as advance:
            coordinator.step(lambda: opening.fill(advance))
    return (opening.model, opening.report) if kwargs.get("output_loading_info") else opening.model


class _Opening:
    def __init__(self, name: Any, model_class: Any, kwargs: dict[str, Any]) -> None:
        self._name, self._class, self._kwargs = name, model_class, dict(kwargs)

    def start(self) -> str:
        async_save.wait()
        if not isinstance(self._name, str | os.PathLike) or not os.fspath(self._name):
            kind = type(self._name).__name__
            raise CheckpointError(f"got a {kind}. Give a name on the hub, or a folder. For a model, ol.parallelize.")
        for key, reason in _REFUSED.items():
            if self._kwargs.pop(key, None) not in (None, False):
                raise CheckpointError(f"{key} cannot be used: {reason}.")
        if self._kwargs.pop("use_safetensors", None) is False:
            raise CheckpointError("use_safetensors cannot be False. Pickles are not read, since they can run code.")
        try:
            import transformers
        except ImportError:
            raise CheckpointError("this needs transformers. Install it with: pip install 'oarlock[hf]'") from None
        self._library = transformers
        self._name = os.path.expanduser(self._name)
        self._options = {key: self._kwargs.pop(key) for key in hub.OPTIONS if key in self._kwargs}
        self._forces = self._options.pop("force_download", False)
        return socket.gethostname()

    def download(self) -> None:
        self._locate(self._options | {"force_download": self._forces})

    def lock(self, held: contextlib.ExitStack) -> None:
        held.enter_context(files.locked(self._files.path.parent, exclusive=False))

    def _locate(self, options: dict[str, Any]) -> None:
        given = hub.Repository(self._name, options)
        self._adapter = given.adapter()
        self._base = base = given if self._adapter is None else given.base_of(self._adapter)
        config = self._kwargs.get("config")
        if isinstance(config, self._library.PreTrainedConfig):
            self._fields = config.to_dict()
        elif (
            path := (base if config is None else hub.Repository(os.fspath(config), options)).find(CONFIG, True)
        ) is None:
            raise CheckpointError(f"{config or base.name} has no {CONFIG}. {_OTHERS}")
        else:
            self._fields = index.read_json(path)
        if "_diffusers_version" in self._fields:
            raise CheckpointError(f"{base.name} is a model of diffusers. {_OTHERS}")
        if self._fields.get("quantization_config"):
            raise CheckpointError(f"{base.name} is quantized, and cannot be sharded. Open the unquantized model.")
        self._files = base.weights(self._kwargs.get("variant"), self._fields.get("transformers_weights"))
        base.options = {key: value for key, value in base.options.items() if key != "force_download"}

    def _saved_class(self) -> Any:
        if (task := _TASKS.get((self._adapter or {}).get("task_type") or "")) is not None:
            return getattr(self._library, task)
        names = self._fields.get("architectures") or ["AutoModel"]
        # A model that brings its own code is reached through the Auto class that names it.
        own = [key for key, to in self._fields.get("auto_map", {}).items() if str(to).endswith(f".{names[0]}")]
        for name in [*own, names[0]] if self._kwargs.get("trust_remote_code") else [names[0], *own]:
            if (found := getattr(self._library, name, None)) is not None:
                return found
        raise CheckpointError(
            f"{self._base.name} was saved as {names[0]}, which this transformers lacks. Upgrade that, or give a "
            "class, as in model_class=transformers.AutoModelForCausalLM."
        )

    def build(self, is_located: bool, quiet: bool) -> tuple[str, str]:
        """Make the model, with values for only the tensors that the files lack."""
        if is_located:  # before the lock, and so perhaps before another job's save
            self._files = SafetensorsFiles(self._files.path)
        else:
            self._locate(self._options)
        kind = self._saved_class() if self._class is None else self._class
        if not (isinstance(kind, type) and any(b.__module__.startswith("transformers.") for b in kind.__mro__)):
            raise CheckpointError(f"model_class is {kind!r}, which is no class of transformers. {_OTHERS}")
        kwargs: dict[str, Any] = self._kwargs | self._base.options | {"device_map": "meta", "output_loading_info": True}
        kwargs["use_kernels"] = False
        adapter_name, adapter_kwargs = kwargs.pop("adapter_name", "default"), kwargs.pop("adapter_kwargs", None)
        with conversions.without_bars(), _quiet(quiet), self._base.without_adapter() as name:
            self.model, self.report = kind.from_pretrained(name, **kwargs)  # type: ignore[attr-defined]
        self.model.name_or_path = self.model.config.name_or_path = self._base.name
        vars(self.model).pop("hf_device_map", None)
        self._match(quiet)
        if self._adapter is not None:
            with conversions.without_bars(), _quiet(quiet):
                self._add_adapter(adapter_name, adapter_kwargs)
        return self._files.checksum, str(self._files.path)

    def _match(self, quiet: bool) -> None:
        model, saved = self.model, dict(self._files.tensors)
        for file in getattr(type(model.config), "extra_files", ()):
            if self._base.find(file):
                saved |= self._base.weights(None, file).tensors
        if extra := next((name for name in saved if name.endswith("_extra_state")), None):
            raise CheckpointError(f"{extra} is a module's extra state. Load this model with ol.load_state_dict.")
        stored = conversions.stored_for(model, saved, self._kwargs.get("key_mapping"))
        _settle_ties(model, stored, quiet)
        slots = list(meta_init.slots_of(model))
        self._stored = {shards.identity(slot.tensor): stored[slot.name] for slot in slots if slot.name in stored}
        rest = {slot.name for slot in slots if shards.identity(slot.tensor) not in self._stored}
        rest -= {slot.name for slot in slots if slot.key in vars(slot.module)}
        if (unset := conversions.initialise(model, rest)) and not quiet:
            warnings.warn(
                f"from_pretrained: neither the files nor the model's _init_weights give {', '.join(unset[:5])} "
                "a value. It is zero.",
                stacklevel=2,
            )
        self._name_stored()

    def _name_stored(self) -> None:
        """Sharding keeps the tensors' names, but not their memory."""
        self._by_name: dict[str, StoredTensor] = {}
        for slot in meta_init.slots_of(self.model):
            if slot.tensor.is_meta and slot.key not in vars(slot.module):
                if (stored := self._stored.get(shards.identity(slot.tensor))) is None:
                    raise CheckpointError(f"{slot.name} is made from other weights, which no rank holds. {_WHOLE}")
                self._by_name[slot.name] = stored

    def _add_adapter(self, name: str, adapter_kwargs: dict[str, Any] | None) -> None:
        """An adapter is small, so the library reads it whole, and it is sharded with the model."""
        if (how := (self._adapter or {}).get("init_lora_weights", True)) not in _INDEPENDENT_STARTS:
            raise CheckpointError(f"the adapter starts by {how}, which changes whole weights of the model. {_WHOLE}")
        self.model.hf_device_map = {"": "cpu"}
        options = self._options | (adapter_kwargs or {})
        report = self.model.load_adapter(self._name, adapter_name=name, adapter_kwargs=options)
        del self.model.hf_device_map
        if report.missing_keys:  # peft knows names that transformers does not, such as DoRA's
            from peft import load_peft_weights, set_peft_model_state_dict

            for tensor in map(self.model.get_parameter_or_buffer, report.missing_keys):
                become(tensor, shards.empty_like(tensor, torch.device("cpu")))
            left: Any = set_peft_model_state_dict(self.model, load_peft_weights(self._name, "cpu", **options), name)
            report.missing_keys &= set(left.missing_keys)
        if report.missing_keys:
            raise CheckpointError(f"the adapter in {self._name} lacks {min(report.missing_keys)}. Save it again.")
        self.report = report.to_dict()
        self._name_stored()

    def fill(self, advance: Callable[[float], None]) -> None:
        targets, total = Targets(), 0
        for slot in meta_init.slots_of(self.model):
            if slot.name in self._by_name:
                total += 0 if slot.tensor in targets else shards.local_size(slot.tensor)
                targets.add(slot.tensor, self._by_name[slot.name], slot.name)
        with reader.reporting(lambda count: advance(count / max(total, 1))):
            targets.fill()


def _settle_ties(model: nn.Module, stored: dict[str, StoredTensor], quiet: bool) -> None:
    """Where the files hold both of a declared pair, `transformers` ties them only if they are equal."""
    declared = getattr(model, "all_tied_weights_keys", {})
    for follower, leader in list(declared.items()):
        if follower in stored and leader in stored:
            one, other = stored[leader], stored[follower]
            if one.shape == other.shape and reader.are_equal(one, other, regions.whole(one.shape)):
                owner, _, key = follower.rpartition(".")
                setattr(model.get_submodule(owner), key, model.get_parameter_or_buffer(leader))  # type: ignore[operator]
            else:
                del declared[follower]


@contextlib.contextmanager
def _quiet(is_quiet: bool) -> Iterator[None]:
    """The first rank's report of missing and unused weights is enough."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(max(level, logging.ERROR * is_quiet))
    try:
        yield
    finally:
        logging.set_verbosity(level)
