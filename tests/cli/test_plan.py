"""`oarlock plan`, on configs that the tests write."""

import copy
import json
import re

import pytest
import torch
import transformers as hf
from typer.testing import CliRunner

import oarlock as ol
from oarlock.cli import app
from tests.oracle import assert_same
from tests.parallel.auto.common import CLOSE, gradients

LLAMA = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
LLAMA |= {"num_attention_heads": 4}


def plan(folder, words="--ranks 2", **fields):
    (folder / "config.json").write_text(json.dumps(LLAMA | fields))
    return CliRunner().invoke(app, ["plan", str(folder), "--length", "16", *words.split()])


@pytest.mark.ranks(2)
def test_every_layout_that_is_printed_runs_and_gives_one_processes_gradients(tmp_path):
    (folder := tmp_path / str(ol.rank())).mkdir(parents=True)
    result = plan(folder, "--ranks 2 --batch 4 --layout pp=2,microbatches=4,recompute=1 --layout cp=2,zero=3")
    sections = result.stdout.split("\n\n")[1:]
    assert [section.split()[0] for section in sections] == ["1.", "2.", "3.", "Yours:", "Yours:"]
    plain, ids = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder)), torch.randint(64, (4, 16))
    fresh = copy.deepcopy(plain)
    plain(ids, labels=ids).loss.backward()
    for section in sections:
        count = int(found[1]) if (found := re.search(r"in (\d+) microbatches", section)) else 1
        microbatches = [{"input_ids": part, "labels": part} for part in ids.chunk(count)]
        names = {"ol": ol, "model": copy.deepcopy(fresh), "microbatches": microbatches}
        exec("\n".join(line.strip() for line in section.splitlines()[2:]), names)
        if count == 1:
            names["model"](ids, labels=ids).loss.backward()
        assert_same(gradients(names["model"]), gradients(plain), section, **CLOSE)


def test_the_page_has_each_layout_and_a_pipelines_timeline(tmp_path):
    result = plan(
        tmp_path, f"--ranks 2 --batch 4 --layout pp=2,microbatches=4,schedule=1F1B --html {tmp_path}/a/b.html"
    )
    page = (tmp_path / "a/b.html").read_text()
    headlines = re.findall(r"^\S+ .*: \S+ \wiB a rank, \S+ s a step$", result.stdout, re.MULTILINE)
    assert re.findall("<h2>(.*?)</h2>", page) == headlines != []
    assert "prediction" in result.stdout
    assert page.rpartition("<h2>")[2].count('class="step ') == 2 * 4 * 2


def test_the_least_memory_that_it_names_is_enough(tmp_path):
    refused = plan(tmp_path, "--ranks 1 --memory 1KB")
    least = int(re.search(r"would fit with (\d+) bytes", refused.stderr)[1])
    assert [plan(tmp_path, f"--ranks 1 --memory {size}").exit_code for size in (least - 2, least)] == [1, 0]
    assert "does not fit" in plan(tmp_path, "--ranks 1 --memory 1KB --layout dp=1").stdout


def test_a_config_cannot_have_code_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    fields = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "architectures": ["Model"]}
    fields |= {"_attn_implementation": "someone/kernel", "attn_implementation": "someone/kernel"}
    assert plan(tmp_path, "--ranks 1", **fields).stdout.startswith("LlamaForCausalLM")
    assert "no model's own code is run" in plan(tmp_path, **fields, model_type="own").stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("fields", "title"),
    [
        ({"model_type": "t5", "d_model": 32, "d_ff": 32, "num_layers": 1}, "T5ForConditionalGeneration"),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, "BertForSequenceClassification"),
        (
            {"model_type": "vit", "image_size": 32, "torch_dtype": "bfloat16"},
            "bfloat16, and a batch of 1 x 3 x 32 x 32",
        ),
    ],
)
def test_other_kinds_of_model(tmp_path, fields, title):
    result = plan(tmp_path, "--ranks 1", **fields)
    assert result.exit_code == 0
    assert title in result.stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("words", "fields", "said"),
    [
        ("--memory lots", {}, "such as 80GB"),
        ("--flops nan", {}, "above 0"),
        ("--dtype int8", {}, "Give one of"),
        ("--layout tp=3", {}, "has 3 ranks"),
        ("--layout xp=2", {}, "Give name=value"),
        ("--layout zero=4", {}, "from 0 to 3"),
        ("--layout schedule=1f1b", {}, "has no pipeline"),
        ("--layout pp=2,schedule=fast", {}, "no schedule 'fast'"),
        ("--layout ep=2", {}, "has no experts"),
        ("--layout microbatches=3", {}, "cannot be 3 microbatches"),
        ("--layout pp=2,stages=4", {"num_hidden_layers": 1}, "too few for 4 stages"),
        ("", {"num_hidden_layers": 10**9}, "at most 10000"),
        ("", {"hidden_size": "wide"}, "describes no model"),
        ("", {"model_type": None}, "model_type None"),
    ],
)
def test_bad_input_is_named(tmp_path, words, fields, said):
    result = plan(tmp_path, f"--ranks 2 {words}", **fields)
    assert (result.exit_code, result.stdout) == (1, "")
    assert said in result.stderr


def test_a_folder_with_no_config(tmp_path):
    assert "has no config.json" in CliRunner().invoke(app, ["plan", str(tmp_path), "--ranks", "2"]).stderr
