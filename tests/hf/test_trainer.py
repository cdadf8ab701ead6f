import contextlib
import copy
import io
import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from transformers import TrainingArguments

import oarlock as ol
from oarlock import hf
from tests.hf.common import (
    arguments,
    assert_same_logs,
    history,
    llama,
    options_for,
    own,
    padding,
    rows,
    sequences,
    timeless,
    tokenizer,
    weights,
)
from tests.pool import Pool

slow = pytest.mark.slow


def stock(folder, model, batch, options=None, **named):
    args = arguments(own(folder), batch, **options or {})
    return transformers.Trainer(model, args, **{"data_collator": padding(), "train_dataset": rows(11)} | named)


def ours(folder, model, batch, options=None, **named):
    args = arguments(folder / "run", batch, **options or {})
    return hf.Trainer(model, args, **{"data_collator": padding(), "train_dataset": rows(11)} | named)


def trained(trainer, **named):
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(**named)
    return trainer


def spread(model, zero=None, **sizes):
    return ol.parallelize(model, ol.init_mesh(**sizes), zero=zero)


def accuracy(prediction):
    assert type(prediction.predictions) is np.ndarray
    return {"accuracy": (prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]).mean()}


def compare_runs(folder, sizes, zero):
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "weight_decay": 0.1, "eval_strategy": "epoch"}
    options |= {"include_num_input_tokens_seen": "non_padding"}
    named = {"eval_dataset": rows(5, seed=1), "compute_metrics": accuracy}
    want = trained(stock(folder, llama(), 4, options, **named))
    expected = want.predict(rows(7, seed=2))
    ranks = sizes.get("dp", 1) * sizes.get("dp_replicate", 1)
    with ol.record() as log:
        got = trained(ours(folder, spread(llama(), zero, **sizes), 4 // ranks, options, **named))
    assert_same_logs(history(got), history(want))
    assert "cp" in sizes or not log.fallbacks
    predicted = got.predict(rows(7, seed=2))
    assert_same_logs([timeless(predicted.metrics)], [timeless(expected.metrics)])
    torch.testing.assert_close(predicted[:2], expected[:2], rtol=1e-3, atol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "zero"), [("dp", 0), ("dp", 2), ("dp", 3), ("tp", 0), ("pp", 0), pytest.param("cp", 0, marks=slow)]
)
def test_logs_metrics_and_predictions_are_one_processs(name, zero, tmp_path):
    compare_runs(tmp_path, {name: 2}, zero)


@slow
@pytest.mark.ranks(4)
def test_two_mesh_dimensions(tmp_path):
    compare_runs(tmp_path, {"dp": 2, "tp": 2}, 3)
    compare_runs(tmp_path, {"dp_replicate": 2, "dp": 2}, 3)
    compare_runs(tmp_path, {"pp": 2, "dp": 2}, 1)


def test_one_process(tmp_path):
    compare_runs(tmp_path, {"dp": 1}, None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [
        {"activation_checkpointing": True},
        {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True},
        pytest.param({"label_smoothing_factor": 0.1, "optim": "adafactor"}, marks=slow),
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_give_one_processs_losses(options, tmp_path):
    want = history(trained(stock(tmp_path, llama(), 4, options)))
    assert_same_logs(history(trained(ours(tmp_path, spread(llama(), 3, dp=2), 2, options))), want)


@pytest.mark.ranks(2)
def test_workers_that_draw_give_one_processs_losses(tmp_path):
    options = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork", "max_steps": 2}
    named = {"data_collator": padding(mlm=True, mlm_probability=0.5)}
    want = history(trained(stock(tmp_path, llama(), 4, options, **named)))
    assert_same_logs(history(trained(ours(tmp_path, llama(), 2, options, **named))), want)


def bf16_on_torchs_own_group(folder):
    """Here the arguments see the job, and start torch's process group."""
    options = {"bf16": True, "use_cpu": True, "max_steps": 2}
    want = history(trained(stock(folder, llama(), 4, options)))
    exact = history(trained(stock(folder, llama(), 4, {"max_steps": 2})))
    args = TrainingArguments(**options_for(folder / "run", 2, **options))
    assert torch.distributed.is_initialized() and args.world_size == 2
    trainer = hf.Trainer(spread(llama(), 3, dp=2), args, data_collator=padding(), train_dataset=rows(11))
    got = history(trained(trainer))
    assert_same_logs(got, want, rel=2e-2)
    assert got[0]["loss"] == pytest.approx(want[0]["loss"], rel=1e-5) != exact[0]["loss"]


@slow
def test_bf16(tmp_path):
    with Pool(2) as pool:
        pool.run(bf16_on_torchs_own_group, (tmp_path,))


@pytest.mark.ranks(2)
def test_a_plain_model_is_parallelized_and_one_rank_logs(tmp_path):
    options = {"data_seed": 3}
    want = history(trained(stock(tmp_path, llama(), 4, options)))
    assert_same_logs(history(trained(ours(tmp_path, None, 2, options, model_init=lambda: llama()))), want)
    trainer = ours(tmp_path, llama(), 2, options)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        trainer.train()
    assert_same_logs(history(trainer), want)
    assert all(map(ol.is_dist, trainer.model.parameters()))
    assert output.getvalue().count("'loss'") == (6 if ol.rank() == 0 else 0)


@pytest.mark.ranks(2)
def test_a_callback_on_one_rank_stops_all(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.is_world_process_zero and state.global_step == 2

    assert trained(ours(tmp_path, llama(), 2, callbacks=[Stop()])).state.global_step == 2


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(11))


@pytest.mark.ranks(2)
def test_streams(tmp_path):
    options = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 4}
    named = {"train_dataset": Stream(), "eval_dataset": Stream()}
    want = history(trained(stock(tmp_path, llama(), 4, options, **named)))
    assert_same_logs(history(trained(ours(tmp_path, spread(llama(), dp=2), 2, options, **named))), want)
    resumed = ours(tmp_path, spread(llama(), tp=2), 4, options, **named)
    got = history(trained(resumed, resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-4")))
    assert (got[4]["step"], got[4]["loss"]) == (5, pytest.approx(want[4]["loss"], rel=1e-4))


def with_lora(model):
    import peft

    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_checkpoints_rotate_and_the_best_is_loaded_and_saved(adapt, tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "max_steps": 4, "metric_for_best_model": "score"}
    named = {"eval_dataset": rows(3, seed=1), "processing_class": tokenizer()}
    scores = itertools.cycle([1, 3, 2, 0])
    named["compute_metrics"] = lambda _: {"score": next(scores)}
    want = trained(stock(tmp_path, adapt(llama()), 4, options, **named))
    want.save_model(saved := tmp_path / f"saved-{ol.rank()}")
    got = trained(ours(tmp_path, adapt(spread(llama(), 3, dp=2)), 2, options, **named))
    assert_same_logs(history(got), history(want), rel=1e-3)
    kept = [sorted(path.name for path in folder.iterdir()) for folder in (tmp_path / "run", own(tmp_path))]
    assert kept[0] == kept[1] == ["checkpoint-2", "checkpoint-4"]
    torch.testing.assert_close(weights(got.model), weights(want.model), rtol=1e-3, atol=1e-3)
    got.save_model(tmp_path / "out")
    assert {p.name for p in (tmp_path / "out").iterdir()} == {p.name for p in saved.iterdir()}
    assert type(torch.load(tmp_path / "out" / "training_args.bin", weights_only=False)) is TrainingArguments
    if adapt is with_lora:
        loaded = sys.modules["peft"].PeftModel.from_pretrained(llama(), tmp_path / "out")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(weights(loaded), weights(got.model), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_each_adapter_is_resumed_from_its_own_file(tmp_path):
    def make():
        model = with_lora(spread(llama(), 3, dp=2))
        model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
        model.set_adapter("second")
        return ours(tmp_path, model, 2, {"save_strategy": "steps", "save_steps": 1, "max_steps": 2})

    want = trained(make())
    got = trained(make(), resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    torch.testing.assert_close(weights(got.model), weights(want.model))
    ol.load_state_dict(model := make().model, tmp_path / "run" / "checkpoint-2")
    torch.testing.assert_close(weights(model), weights(want.model))


@pytest.mark.ranks(2)
def test_a_tuned_prompt_is_resumed(tmp_path):
    import peft

    def make():
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = peft.get_peft_model(spread(llama(), 3, dp=2), config)
        return ours(tmp_path, model, 2, {"save_strategy": "steps", "save_steps": 1, "max_steps": 2})

    want = trained(make())
    got = trained(make(), resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-1"))
    torch.testing.assert_close(weights(got.model), weights(want.model))


def bert():
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **sizes))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", [pytest.param("lora", marks=slow), "random masks and dropout"])
def test_a_run_resumed_on_another_mesh_has_the_losses_of_one_never_stopped(case, tmp_path):
    options, named = {"save_strategy": "steps", "save_steps": 1, "warmup_steps": 2}, {}
    if case != "lora":
        options["train_sampling_strategy"], named["data_collator"] = (
            "group_by_length",
            padding(mlm=True, mlm_probability=0.5),
        )

    def make(batch, zero=None, **sizes):
        model = spread(with_lora(llama()) if case == "lora" else bert(), zero, **sizes)
        return ours(tmp_path, model, batch, options, **named)

    want = history(trained(make(2, 3, dp=2)))[:-1]
    for step, trainer in ((1, lambda: make(4, tp=2)), (3, lambda: make(2, 1, dp=2)), (5, lambda: make(4, tp=2))):
        got = trained(trainer(), resume_from_checkpoint=str(tmp_path / "run" / f"checkpoint-{step}"))
        assert_same_logs(history(got)[:-1], want, rel=2e-4)
    with pytest.raises(ol.CheckpointError, match="saved with 4 rows a step, and there are 2 now"):
        make(2, tp=2).train(resume_from_checkpoint=True)


@pytest.mark.ranks(2)
def test_a_stock_checkpoint_resumes_and_one_cut_short_is_passed_over(tmp_path):
    want = history(trained(stock(tmp_path, llama(), 4, {"save_strategy": "steps", "save_steps": 4})))
    if ol.rank() == 0:
        shutil.copytree(own(tmp_path), tmp_path / "run")
        (tmp_path / "run" / "checkpoint-6" / "trainer_state.json").unlink()
    ol.barrier()
    got = trained(ours(tmp_path, spread(llama(), 3, dp=2), 2), resume_from_checkpoint=True)
    assert_same_logs(history(got)[:-1], want[:-1])
    assert got.state.log_history[-1]["train_loss"] == pytest.approx((want[4]["loss"] + want[5]["loss"]) / 2, rel=1e-4)


class Weighted(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["x"])
        loss = torch.nn.functional.cross_entropy(outputs["logits"], inputs["labels"], torch.tensor([1.0, 2.0, 5.0]))
        return (loss, outputs) if return_outputs else loss


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 3))

    def forward(self, x, labels=None):
        return {"logits": self.layers(x)}


@pytest.mark.ranks(2)
def test_a_subclass_with_its_own_loss_trains_any_module_on_a_table(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"x": torch.randn(11, 2).tolist(), "label": [i % 3 for i in range(11)]})
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True, "optim": "sgd"}
    options |= {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_on_start": True}
    named = {"train_dataset": table, "eval_dataset": table, "compute_metrics": lambda p: {"sum": p.predictions.sum()}}
    want = trained(Weighted(Classifier(), arguments(own(tmp_path), 4, **options), **named))
    got = trained(hf.wrap(Weighted)(spread(Classifier(), 3, dp=2), arguments(tmp_path / "run", 2, **options), **named))
    assert_same_logs(history(got), history(want))
    torch.testing.assert_close(weights(got.model), weights(want.model))


@pytest.mark.ranks(2)
def test_each_rank_reads_its_own_rows(tmp_path):
    read = []

    class Noted(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            read.append(index)
            return rows(8)[index]

    options = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}
    trained(ours(tmp_path, spread(llama(), dp=2), 2, options, train_dataset=Noted()))
    assert read == [[0, 1, 4, 5], [2, 3, 0, 6, 7]][ol.rank()]


@pytest.mark.ranks(2)
def test_a_subclass_generates(tmp_path):
    def predictions(kind, folder, batch):
        torch.manual_seed(1)
        config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
        config.decoder_start_token_id = 0
        model, data = transformers.T5ForConditionalGeneration(config), sequences(5)
        options = {"predict_with_generate": True, "generation_max_length": 4}
        args = arguments(folder, batch, transformers.Seq2SeqTrainingArguments, **options)
        collate = transformers.DataCollatorForSeq2Seq(tokenizer())
        trainer = kind(model, args, data_collator=collate)
        found = trainer.predict([{"input_ids": ids, "labels": ids[1:]} for ids in data])
        return found.predictions, found.label_ids, found.metrics["test_loss"]

    want = predictions(transformers.Seq2SeqTrainer, own(tmp_path), 4)
    got = predictions(hf.wrap(transformers.Seq2SeqTrainer), tmp_path, 2)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("fsdp", True), ("deepspeed", "zero.json"), ("torch_compile", True), ("optim", "paged_adamw_8bit")],
)
def test_options_that_cannot_hold_are_refused(name, value, tmp_path):
    setattr(args := TrainingArguments(tmp_path), name, value)
    with pytest.raises(ol.UnsupportedError, match=f"cannot take {name}="):
        hf.Trainer(llama(), args)


def test_wrap_takes_only_trainers():
    assert hf.wrap(transformers.Trainer) is hf.wrap(hf.Trainer) is hf.Trainer
    with pytest.raises(TypeError, match=r"subclass of transformers\.Trainer"):
        hf.wrap(dict)


@pytest.mark.ranks(2)
def test_stock_trainers_show_the_line_to_write(tmp_path):
    import accelerate

    model, args = spread(llama(), dp=2), arguments(tmp_path, 2)
    with pytest.raises(ol.UnsupportedError, match=r"from oarlock import hf\n    trainer = hf\.Trainer\("):
        transformers.Trainer(model, args)
    with pytest.raises(ol.UnsupportedError, match=r"hf\.wrap\(Seq2SeqTrainer\)"):
        transformers.Seq2SeqTrainer(model, arguments(tmp_path, 2, transformers.Seq2SeqTrainingArguments))
    with pytest.raises(ol.UnsupportedError, match=r"loader = ol\.shard_dataloader"):
        accelerate.Accelerator().prepare(model, torch.optim.SGD(model.parameters()))


@slow
def test_libraries_are_imported_by_the_program_alone_and_guarded_then():
    code = """if True:
        import sys, torch, oarlock as ol
        from oarlock import hf
        model = ol.shard_layer(torch.nn.Linear(2, 2), ol.init_mesh(dp=1))
        assert not {"transformers", "accelerate", "trl", "peft"} & set(sys.modules)
        import accelerate
        accelerate.Accelerator().prepare(model)
    """
    assert "need no preparing" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
