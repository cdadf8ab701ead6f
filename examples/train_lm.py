"""Train an unmodified `transformers` language model on several processes.

    oarlock run -n 2 examples/train_lm.py --tp 2
    oarlock run -n 4 examples/train_lm.py --dp 2 --tp 2 --model distilbert/distilgpt2 --text book.txt --steps 20
    oarlock run -n 2 examples/train_lm.py --plan auto
    oarlock run -n 2 --max-restarts 3 examples/train_lm.py --zero 3 --save run --resume

With no --model it trains a small GPT-2 over characters, and with no --text on the manual that ships with Python.
A run may be resumed on any number of ranks, and with another --tp, --plan or --zero.
On SIGTERM or Ctrl-C it finishes the step, saves if it has --save, and exits.
"""

import argparse
import contextlib
import io
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import webencodings
from huggingface_hub import snapshot_download
from rich.console import Console
from rich.progress import Progress, TextColumn
from torch.utils.data import DataLoader, RandomSampler

import oarlock as ol

MAX_TEXT_BYTES = 256 << 20
SETTINGS = ("model", "batch", "length", "lr", "dropout", "seed")
"""The options that decide the losses, so that a resumed run must keep them."""


@dataclass
class Run:
    model: Any
    optimizer: torch.optim.Optimizer
    mesh: ol.ProcessMesh
    windows: torch.Tensor
    decode: Callable[[list[int]], str]
    settings: dict[str, Any]
    step: int = 0

    def state(self) -> dict[str, Any]:
        objects = {"model": self.model, "optimizer": self.optimizer, "random": torch.default_generator}
        return {**objects, "step": self.step, "settings": self.settings}


def say(line: str) -> None:
    if ol.rank() == 0:
        print(line, flush=True)


def tensor_parallel_plan(model: Any) -> dict[str, dict[str, ol.Shard]]:
    """Split the first layer of attention and of the MLP by columns, the second by rows, and the vocabulary."""
    config = model.config
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if config.model_type == "gpt2":  # its layers hold [in, out] weights, with query, key and value fused
        plan = {
            "*.c_attn.*": ol.Shard(-1, groups=3, unit=head),
            "*.attn.c_proj.weight": ol.Shard(0, unit=head),
            "*.c_fc.*": ol.Shard(-1),
            "*.mlp.c_proj.weight": ol.Shard(0),
            "*.wte.weight": ol.Shard(0),
        }
    elif any(".gate_proj." in name for name in names) and any(".q_proj." in name for name in names):  # like Llama
        queries = head * config.num_attention_heads // config.num_key_value_heads
        plan = {
            "*.q_proj.*": ol.Shard(0, unit=queries),
            "*.[kv]_proj.*": ol.Shard(0, unit=head),
            "*.o_proj.weight": ol.Shard(1, unit=queries),
            "*.gate_proj.*": ol.Shard(0),
            "*.up_proj.*": ol.Shard(0),
            "*.down_proj.weight": ol.Shard(1),
            "*.embed_tokens.weight": ol.Shard(0),
        }
    else:
        raise ValueError(f"no tensor-parallel plan for {config.model_type}. Add one here, or use --dp alone.")
    return {pattern: {"tp": shard} for pattern, shard in (plan | {"lm_head.weight": ol.Shard(0)}).items()}


def local_bytes(model: torch.nn.Module) -> int:
    return sum((p.to_local() if ol.is_dist(p) else p).nbytes for p in model.parameters())


def read_text(path: Path | None) -> str:
    """UTF-8, or UTF-16 with its byte-order mark, with any line ends."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over {MAX_TEXT_BYTES >> 20} MB, and every rank reads it whole. Give a part of it.")
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_weights(name: str) -> Path | None:
    """The folder of the model's safetensors files, if it has any."""
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns="model*.safetensors*"))
    return folder if any(folder.glob("model*.safetensors")) else None


def load_model(
    name: str | None, text: str, length: int, on_meta: bool
) -> tuple[Any, list[int], Callable[[list[int]], str]]:
    """The model, the text as its tokens, and the function that decodes tokens."""
    if name is not None:
        tokenizer, kind = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModelForCausalLM
        if on_meta:
            with torch.device("meta"):
                model = kind.from_config(transformers.AutoConfig.from_pretrained(name), dtype=torch.float32)
            with contextlib.suppress(OSError):  # many models have none
                model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        else:
            model = kind.from_pretrained(name, dtype=torch.float32)
        return model, tokenizer(text)["input_ids"], tokenizer.decode
    letters = sorted(set(text))
    codes = {letter: code for code, letter in enumerate(letters)}
    config = transformers.GPT2Config(
        vocab_size=max(len(letters), 1), n_positions=length, n_embd=128, n_layer=3, n_head=4, bos_token_id=None
    )
    config.eos_token_id, config.activation_function = None, "gelu_pytorch_tanh"
    model = transformers.GPT2LMHeadModel(config)
    return model, [codes[letter] for letter in text], lambda ids: "".join(letters[i] for i in ids)


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{value} is below 1")
    return value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tp", type=positive, default=1, help="ranks that split the weights (default: 1)")
    parser.add_argument("--dp", type=positive, default=-1, help="ranks that split the batch (default: the rest)")
    parser.add_argument("--plan", choices=["hand", "auto"], default="hand", help="auto asks ol.plan (default: hand)")
    parser.add_argument("--memory", type=positive, metavar="BYTES", help="the cap a rank, for --plan auto")
    parser.add_argument("--zero", type=int, choices=range(4), nargs="?", const=1, help="ZeRO's stage (alone: 1)")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the latest checkpoint here")
    parser.add_argument("--save-every", type=positive, default=10, metavar="STEPS", help="default: 10, and at the end")
    parser.add_argument("--resume", nargs="?", const=True, metavar="FOLDER", help="alone: --save's, if it has one yet")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="write the trained model for from_pretrained")
    parser.add_argument("--model", help="a Hugging Face model's name or folder")
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--steps", type=positive, help="default: 600, or 20 with --model")
    parser.add_argument("--batch", type=positive, help="sequences a step, over all ranks (default: 8, or 4)")
    parser.add_argument("--length", type=positive, default=64, help="tokens a sequence (default: 64)")
    parser.add_argument("--lr", type=float, help="AdamW's learning rate (default: 1e-3, or 5e-5)")
    parser.add_argument("--dropout", action="store_true", help="keep the model's dropout on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plain", action="store_true", help="leave the model unsharded, to compare losses")
    small = parser.parse_known_args()[0].model is None
    parser.set_defaults(steps=600 if small else 20, batch=8 if small else 4, lr=1e-3 if small else 5e-5)
    return parser.parse_args()


def check(options: argparse.Namespace) -> None:
    if not options.lr > 0:
        raise ValueError(f"--lr is {options.lr}. Give a number above 0.")
    if options.plain and (options.zero or options.plan == "auto"):
        raise ValueError("--plain shards nothing, so it takes neither --zero nor --plan auto.")
    if options.memory and options.plan != "auto":
        raise ValueError("--memory is the planner's cap. Add --plan auto.")
    if options.resume is True and options.save is None:
        raise ValueError("--resume needs a folder. Give it one, or add --save FOLDER.")


def choose_plan(model: Any, mesh: ol.ProcessMesh, options: argparse.Namespace) -> Any:
    if options.plan == "hand":
        return tensor_parallel_plan(model) if options.tp > 1 else None
    ids = torch.zeros(options.batch, options.length, dtype=torch.int64)
    return ol.plan(model, mesh, kwargs={"input_ids": ids, "labels": ids, "use_cache": False}, memory=options.memory)


def prepare(options: argparse.Namespace) -> Run:
    mesh = ol.init_mesh(dp=options.dp, tp=options.tp)
    torch.manual_seed(options.seed)
    text = read_text(options.text)
    weights = None if options.plain or options.model is None else find_weights(options.model)
    model, tokens, decode = load_model(options.model, text, options.length, on_meta=weights is not None)
    longest = min(len(tokens), getattr(model.config, "max_position_embeddings", len(tokens)))
    if not 2 <= options.length <= longest:
        raise ValueError(f"--length is {options.length}, but the text and the model allow from 2 to {longest} tokens.")
    model.train(options.dropout)
    if not options.plain:
        ol.shard_layer(model, mesh, choose_plan(model, mesh, options))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    if options.zero:
        optimizer = ol.shard_optimizer(optimizer, stage=options.zero, dim="dp")
    if weights is not None:  # only now, so that each rank reads no more than its own part
        ol.load_state_dict(model, weights)
    settings = {name: getattr(options, name) for name in SETTINGS}
    settings["text"] = f"{len(text):,} characters with CRC {zlib.crc32(text.encode()):08x}"
    return Run(model, optimizer, mesh, torch.tensor(tokens).unfold(0, options.length, 1), decode, settings)


def resume(run: Run, options: argparse.Namespace) -> None:
    folder = options.save if options.resume is True else Path(options.resume)
    if options.save and folder.resolve() == options.save.resolve() and not ol.checkpoint.exists(folder):
        say(f"no checkpoint in {folder} yet: starting from the beginning")
        return
    ol.load_state_dict(saved := {"settings": dict(run.settings)}, folder)
    for name, value in run.settings.items():
        if saved["settings"][name] != value:
            raise ValueError(f"--{name} is {value}, but {folder} was saved with {saved['settings'][name]}. Keep it.")
    ol.load_state_dict(state := run.state(), folder)
    run.step = state["step"]
    say(f"resumed from {folder} after {run.step} steps")


def remaining_batches(run: Run, options: argparse.Namespace) -> Any:
    order = torch.Generator().manual_seed(options.seed)
    sampler = RandomSampler(run.windows, replacement=True, num_samples=options.steps * options.batch, generator=order)
    # A loader draws a seed when it starts. From the default generator, that would shift dropout at each resumption.
    loader = DataLoader(run.windows, options.batch, sampler=list(sampler)[run.step * options.batch :], generator=order)
    if options.plain or options.plan == "auto":  # a planned model places its own inputs
        return loader
    return ol.shard_dataloader(loader, run.mesh, dim="dp")


def train(run: Run, options: argparse.Namespace) -> None:
    model, optimizer, saving = run.model, run.optimizer, None
    ol.stop_requested()  # from the first call on, a signal no longer ends the process
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[status]}"))
    console = Console(stderr=True)
    shown = ol.rank() == 0 and console.is_terminal
    progress = Progress(*columns, console=console, disable=not shown, redirect_stdout=sys.stdout.isatty())
    start, rate = time.perf_counter(), 0.0
    with progress, ol.record() as log:
        task = progress.add_task("training", total=options.steps, completed=run.step, status="")
        for count, ids in enumerate(remaining_batches(run, options), start=1):
            optimizer.zero_grad()
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            run.step += 1
            log.collectives.clear()
            rate = count * ids.numel() / (time.perf_counter() - start)
            progress.update(task, advance=1, status=f"loss {loss.item():.3f}, {rate:,.0f} tokens/s")
            if options.steps <= 50 or run.step == 1 or run.step % (options.steps // 10) == 0:
                say(f"step {run.step} loss {loss.item():.6f}")
            stopping = ol.stop_requested()
            if options.save and (stopping or run.step % options.save_every == 0 or run.step == options.steps):
                saving = ol.save_state_dict(run.state(), options.save, background=True)
            if stopping:
                break
    if saving is not None:
        saving.result()
    say(f"tokens per second: {rate:,.0f}")
    say(f"fallbacks: {', '.join(sorted(set(log.fallbacks))) or 'none'}")


def main() -> None:
    options = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the sample may hold characters that the terminal lacks
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        check(options)
        run = prepare(options)
        if options.resume is not None:
            resume(run, options)
        held, whole = local_bytes(run.model), sum(p.nbytes for p in run.model.parameters())
        say(f"parameter bytes per rank: {held:,} of {whole:,} ({held / whole:.0%})")
        train(run, options)
        if run.step < options.steps:
            say(f"stopped after {run.step} steps" + (f", saved in {options.save}" if options.save else ""))
            return
        if options.export:
            ol.save_pretrained(run.model, options.export)
            if options.model is not None and ol.rank() == 0:
                transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(options.export)
    except (OSError, ValueError, ol.CheckpointError) as error:
        sys.exit(f"train_lm: {error}" if ol.rank() == 0 else 1)
    prompt = run.windows[:1, : max(options.length // 8, 1)]
    sample = run.model.eval().generate(prompt, max_length=options.length, do_sample=True, top_k=5, pad_token_id=0)
    say(f"sample: {run.decode(sample[0].tolist())}")


if __name__ == "__main__":
    main()
