"""The time and the memory that `oarlock plan` takes for two very large models, and what it predicts for them.

The arguments "llama" and "deepseek" each choose one. Nothing is downloaded, and nothing runs on a GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_405B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "use_cache": False,
    "vocab_size": 128256,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "use_cache": False,
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
CASES = {
    "llama": (LLAMA_405B, "--ranks 8192 --batch 2048 --length 8192 --layout tp=8,pp=16,dp=64"),
    "deepseek": (DEEPSEEK_V3, "--ranks 2048 --batch 15360 --length 4096 --layout pp=16,ep=64"),
}
CLUSTER = "--memory 80GB --flops 5e14 --bandwidth 300GB --network 45GB"


def main() -> None:
    for name in sys.argv[1:] or CASES:
        config, options = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            command = [sys.executable, "-c", "from oarlock.cli import main; main()", "plan", folder]
            start, child = time.perf_counter(), subprocess.Popen([*command, *options.split(), *CLUSTER.split()])
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{name}: oarlock plan failed")
        seconds = time.perf_counter() - start
        print(
            f"\n{name}: planned in {seconds:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU), "
            f"at a peak of {usage.ru_maxrss / 2**20:.2f} GiB\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
