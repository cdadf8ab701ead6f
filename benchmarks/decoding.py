"""SmolLM2 in float32 under tensor parallel, beside one process: greedy decoding, and a forward and backward pass.

It downloads the model. Another model's name or folder may be given.
"""

import sys

import torch
import transformers
from timing import in_turns, on_two_ranks, one_process, report

import oarlock as ol

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT, TOKENS = 16, 24


def main(name: str = MODEL) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    split = ol.from_pretrained(name, ol.init_mesh(tp=2), dtype=torch.float32)
    ids = torch.randint(whole.config.vocab_size, (2, 64), generator=torch.Generator().manual_seed(0))

    def decode(model: transformers.PreTrainedModel) -> list[int]:
        return model.generate(ids[:1, :PROMPT], do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS).tolist()

    def differentiate(model: transformers.PreTrainedModel) -> None:
        model.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    if decode(split) != decode(whole):
        raise SystemExit("the ranks chose other tokens than one process")
    works = {f"{TOKENS} tokens after {PROMPT}": decode, "forward and backward on 2 x 64": differentiate}
    for title, work in works.items():
        peers = {"oarlock": lambda work=work: work(split), **one_process(lambda work=work: work(whole))}
        report(f"{name}, {title}", in_turns(peers, rounds=3, warmup=int(work is differentiate)))


if __name__ == "__main__":
    on_two_ranks()
    main(*sys.argv[1:])
