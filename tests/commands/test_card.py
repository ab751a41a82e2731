"""`--dry-run --card` plans for GPUs that this machine lacks, and needs no weights."""

import json
import shutil

import pytest

import diffattn
from diffattn.devices.hardware import Hardware
from tests.support.processes import cli, cli_error

pytestmark = pytest.mark.slow

ROWS = [
    {"question": f"Who keeps {n}?", "context": f"Ann {n} keeps {n}. " * 9, "answer": f"Ann {n}"} for n in range(200)
]
SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers".split()
SHAPES = {"1B": (2048, 8192, 32, 8, 16), "70B": (8192, 28672, 64, 8, 80)}
RUN = {"data": ROWS, "dry_run": True, "max_steps": 1000, "batch_size": 32, "seq_len": 1024}


@pytest.fixture
def config(tmp_path):
    def write(shape):
        raw = {"model_type": "llama", "vocab_size": 128256, "max_position_embeddings": 8192, "dtype": "bfloat16"}
        (tmp_path / f"{shape}.json").write_text(json.dumps(raw | dict(zip(SIZES, SHAPES[shape], strict=True))))
        return tmp_path / f"{shape}.json"

    return write


def test_the_card_decides_the_plan_and_its_hours(config, out):
    options = RUN | {"control": True, "tasks": "qa", "samples": 2}
    one, eight, old = (diffattn.retrofit(config("1B"), out, card=card, **options) for card in ("H100", "h100x8", "T4"))
    assert [result.model.recipe["precision"] for result in (one, old)] == ["bf16", "fp16"]
    flops = sum(arm["tokens"] * arm["flops_per_token"] for arm in one.results["arms"])
    assert one.estimate.training_gpu_hours == pytest.approx(flops / (0.4 * 989e12) / 3600)
    assert eight.estimate.training_gpu_hours == one.estimate.training_gpu_hours < old.estimate.training_gpu_hours / 10
    assert 0 < eight.estimate.scoring_gpu_hours / 8 < one.estimate.scoring_gpu_hours
    assert one.estimate.scoring_memory == pytest.approx(2 * one.results["arms"][0]["parameters"], rel=0.01)
    assert "ddp" in eight.estimate.assumptions[0] and not out.exists() and Hardware.detect().ranks == 1


def test_a_model_that_fits_no_card_is_shared_among_them(config, out):
    estimate = diffattn.finetune(config("70B"), out, card="H100x8", **RUN).estimate
    assert "fsdp2" in estimate.assumptions[0] and 17e9 < estimate.training_memory < estimate.memory
    assert estimate.disk > 140e9


def test_each_command_says_what_it_would_take(zoo, config, tmp_path, out):
    folder = shutil.copytree(zoo.source("llama"), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    printed = cli("finetune", folder, out, "--dry-run", "--card", "L4")
    assert "On 1 × L4" in printed and "It assumes" in printed and "no tokenizer" not in printed
    assert "GPU-hours" in cli("pretrain", "830m", out, "--tokens", "10B", "--dry-run", "--card", "A100-80Gx8")
    assert "do not fit" in cli("convert", config("70B"), out, "--dry-run", "--card", "H100")
    assert "weights" in cli_error("finetune", folder, out, "--dry-run")
    assert "Add --dry-run" in cli_error("finetune", zoo.source("llama"), out, "--card", "L4")
    assert "one of T4" in cli_error("retrofit", folder, out, "--dry-run", "--card", "H100x0")
