"""`hf.Trainer` and `hf.wrap`: every rank runs the stock training loop as one process would, on a sharded model."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import transformers
from torch import Tensor, nn

from oarlock import comm
from oarlock.errors import MeshError, UnsupportedError
from oarlock.hf import arguments, trl_parts
from oarlock.hf.accelerator import ShardedAccelerator, act_as_one_process, spread, whole
from oarlock.hf.batches import batch_ranks
from oarlock.hf.checkpoints import Checkpointing, last_complete
from oarlock.parallel.auto import Parallelism
from oarlock.parallel.auto.roles import size_of
from oarlock.parallel.pipeline.running import forward_backward

Kind = TypeVar("Kind", bound=type)
_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class Trainer(Checkpointing):
    """The `Trainer` of `transformers`, with its arguments, for a sharded model. Every rank makes the same calls.

    A model that has not been through `ol.parallelize` is given to it. The global batch is
    `per_device_train_batch_size` times the ranks that split the batch, and losses and metrics are those of one process
    at that batch. The first rank logs. A checkpoint resumes on any mesh that has the same global batch.

    Raises:
        UnsupportedError: An option asks for another way to distribute, such as `fsdp` or `deepspeed`.
        MeshError: The model's mesh leaves out a rank of the job.

    Example:
        >>> import transformers
        >>> from oarlock import hf
        >>> config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2)
        >>> model = ol.parallelize(transformers.GPT2LMHeadModel(config), ol.init_mesh(dp=2), zero=3)
        >>> rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
        >>> args = transformers.TrainingArguments("run", per_device_train_batch_size=2)
        >>> len(hf.Trainer(model, args, train_dataset=rows).get_train_dataloader())
        2
    """

    takes_sharded_models = True
    _parallelism: Parallelism
    _window: Sequence[Any] = ()
    _losses: list[Tensor] | None = None

    def __init__(self, model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
            raise UnsupportedError(
                f"hf.Trainer needs a newer transformers than {transformers.__version__}: pip install -U transformers"
            )
        args = transformers.TrainingArguments("tmp_trainer") if args is None else args
        arguments.require_supported(args)
        self.args = arguments.for_one_process(args)
        if isinstance(model, nn.Module):
            self._spread(model)
        super().__init__(model, self.args, *others, **named)

    def _spread(self, model: nn.Module) -> nn.Module:
        self._parallelism = found = spread(model, getattr(self, "_parallelism", None))
        if len(found.mesh.ranks) != comm.world_size():
            raise MeshError(
                f"hf.Trainer: the model is on {found.mesh}, and the job has {comm.world_size()} ranks. Give the model "
                "a mesh of all of them, such as ol.init_mesh(dp=-1)."
            )
        if not self.args.accelerator_config.split_batches:
            self.args.batch_ranks = batch_ranks(found)
        if hasattr(self, "accelerator"):
            self.accelerator.parallelism = found
        return model

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._spread(super().call_model_init(trial))

    def create_accelerator_and_postprocess(self) -> None:
        if not hasattr(self.args, "batch_ranks"):
            raise UnsupportedError(
                f"hf.wrap: {type(self).__name__} calls Trainer.__init__ by name. Have it call super().__init__."
            )
        act_as_one_process(self.args.device)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = ShardedAccelerator
        if hasattr(self, "_parallelism"):
            self.accelerator.parallelism = self._parallelism
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **named: Any) -> Any:
        comm.barrier()  # the first rank may have been writing the checkpoint
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_complete(self.args.output_dir)
        output = super().train(resume_from_checkpoint, *others, **named)
        comm.barrier()
        return output

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        found = super().get_batch_samples(*args, **kwargs)
        # A subclass's own step may change a batch, or take two, so it gets them one at a time.
        is_stock = type(self).training_step is Trainer.training_step and "training_step" not in vars(self)
        self._window = found[0] if is_stock and size_of(self._parallelism.mesh, "pp") > 1 else []
        self._losses = []
        return found

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A pipeline runs all the batches of an optimizer's step at the first, as its microbatches."""
        step = super().training_step
        if self._window and inputs is self._window[0]:
            window, self._window = self._window, []
            self._losses = self._run_window(lambda batch: step(model, batch, *args, **kwargs), window)
        return whole(self._losses.pop(0) if self._losses else step(model, inputs, *args, **kwargs))

    def _run_window(self, step: Callable[[Any], Tensor], window: Sequence[Any]) -> list[Tensor]:
        reported: dict[int, Tensor] = {}
        self.accelerator.held_back = roots = list[Tensor]()

        def loss_fn(position: int) -> Tensor:
            reported[position] = step(window[position])
            root = functools.reduce(operator.add, roots)  # `compute_loss` may have called backward too
            roots.clear()
            return root

        try:
            forward_backward(loss_fn, range(len(window)))
        finally:
            self.accelerator.held_back = None
        return [reported[position] for position in range(len(window))]

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._agree()
        has_callbacks = any(getattr(self.control, flag) for flag in _FLAGS[2:])
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if has_callbacks:
            self._agree()

    def _agree(self) -> None:
        """A callback may decide on one rank alone, by a clock or a signal."""
        own = [flag for flag in _FLAGS if getattr(self.control, flag)]
        for flags in comm.group_of(tuple(range(comm.world_size()))).gather_json(own, "Trainer"):
            vars(self.control).update(dict.fromkeys(flags, True))

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        """Refused, since each rank would try other values."""
        raise UnsupportedError(
            "hf.Trainer has no hyperparameter_search, since each rank would try other values. Start a job for each "
            "trial, with its values as arguments."
        )


def wrap(cls: Kind) -> Kind:
    """A subclass of `cls` that does what `hf.Trainer` does, and takes the arguments of `cls`.

    Args:
        cls: A subclass of the `Trainer` of `transformers`, such as `trl.SFTTrainer` or `trl.DPOTrainer`.

    Raises:
        TypeError: `cls` is not one.

    Example:
        >>> import transformers
        >>> from oarlock import hf
        >>> issubclass(hf.wrap(transformers.Seq2SeqTrainer), hf.Trainer)
        True
    """
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer):
        raise TypeError(f"hf.wrap takes a subclass of transformers.Trainer, not {cls!r}: hf.wrap(trl.SFTTrainer)(...)")
    return _wrapped(cast(Any, cls))


@functools.cache
def _wrapped(cls: type) -> Any:
    if issubclass(cls, Trainer):
        return cls
    if cls is transformers.Trainer:
        return Trainer
    # Ours comes after `cls`, so that it gets the model that `cls` has loaded or given an adapter.
    return type(cls.__name__, (cls, Trainer), {"__doc__": cls.__doc__, **trl_parts.overrides(cls)})
