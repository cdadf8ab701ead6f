"""Translated ResNet-18 and a transformer encoder beside Paddle's own CPU predictor, at one thread.

Paddle runs from the environments that `make paddle-environments` makes, or from the interpreters in PADDLE_PYTHONS.
This file is also the program that those interpreters run, so it imports torch and Paddle only where it uses them.
"""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WORK = {"resnet18": (1, 3, 224, 224), "encoder": (4, 128, 256)}
ROUNDS, CALLS = 7, 2
REPLY = "seconds "


def sample(name):
    return np.random.default_rng(0).standard_normal(WORK[name], np.float32)


def timed(call):
    """The best of a few calls, since the first finds the caches filled by another process."""
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def serve(folder):
    import paddle
    from paddle import inference, nn

    builders = {
        "resnet18": paddle.vision.models.resnet18,
        "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu"), 4),
    }
    predictors = {}
    for name, build in builders.items():
        model, prefix = build(), f"{folder}/{name}"
        model.eval()
        paddle.jit.save(model, prefix, [paddle.static.InputSpec([-1, *WORK[name][1:]], "float32", "x")])
        np.save(f"{prefix}.npy", model(paddle.to_tensor(sample(name))).numpy())
        for kernels in ("plain", "oneDNN"):
            config = inference.Config(
                prefix + (".pdmodel" if paddle.__version__ < "3" else ".json"), f"{prefix}.pdiparams"
            )
            config.set_cpu_math_library_num_threads(1)
            config.disable_glog_info()
            (config.enable_mkldnn if kernels == "oneDNN" else config.disable_mkldnn)()
            predictors[name, kernels] = inference.create_predictor(config)
    print(f"{REPLY}{paddle.__version__}", flush=True)
    for line in sys.stdin:
        name, kernels = line.split()
        predictor, x = predictors[name, kernels], sample(name)

        def call(predictor=predictor, x=x):
            predictor.get_input_handle("x").copy_from_cpu(x)
            predictor.run()
            return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

        print(f"{REPLY}{timed(call)}", flush=True)


def reply(process, log):
    for line in process.stdout:
        if line.startswith(REPLY):
            return line.removeprefix(REPLY).strip()
    sys.exit(f"Paddle stopped:\n{Path(log.name).read_text()[-2000:]}")


def compare(python, stack):
    import torch

    import oarlock as ol

    torch.set_num_threads(1)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    log = stack.enter_context(tempfile.NamedTemporaryFile("w", dir=folder))  # noqa: SIM115
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True, "bufsize": 1}
    process = stack.enter_context(subprocess.Popen([python, __file__, folder], **options))
    version = reply(process, log)

    def theirs(name, kernels):
        process.stdin.write(f"{name} {kernels}\n")
        return float(reply(process, log))

    for name in WORK:
        x, model = torch.from_numpy(sample(name)), ol.paddle.load(f"{folder}/{name}")
        ours = {"module": model, "frozen": model.frozen()}
        kernels = min(("plain", "oneDNN"), key=lambda kernels, name=name: theirs(name, kernels))
        times = {label: [] for label in (*ours, "Paddle")}
        with torch.no_grad():
            for module in ours.values():
                torch.testing.assert_close(module(x)[0].numpy(), np.load(f"{folder}/{name}.npy"), rtol=1e-3, atol=1e-3)
            for _ in range(ROUNDS):
                times["Paddle"].append(theirs(name, kernels))
                for label, module in ours.items():
                    times[label].append(timed(functools.partial(module, x)))
        ms = {label: statistics.median(samples) * 1000 for label, samples in times.items()}
        ratios = [f"{label} {ms[label]:.1f} ms ({ms[label] / ms['Paddle']:.2f}x its time)" for label in ours]
        print(f"{name} {list(WORK[name])}: Paddle {version} with {kernels} kernels {ms['Paddle']:.1f} ms;", *ratios)


def main():
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
    made = sorted(Path(__file__).resolve().parents[1].glob(".venv-paddle-*/bin/python"))
    pythons = os.environ.get("PADDLE_PYTHONS", "").split() or made
    if not pythons:
        print("Skipped: there is no Paddle to compare with. Run `make paddle-environments` first.")
    for python in pythons:
        with contextlib.ExitStack() as stack:
            compare(python, stack)


if __name__ == "__main__":
    serve(sys.argv[1]) if len(sys.argv) > 1 else main()
