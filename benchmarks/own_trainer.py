"""A retrofit's held-out loss minus its matched control's, when TRL trains both, with and without equal steps.

python -m benchmarks.own_trainer EleutherAI/pythia-70m --data book.txt --test other.txt
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import diffattn
from benchmarks.markdown import table


def pieces(path: Path, tokenizer: Any, count: int, length: int) -> Dataset:
    ids = tokenizer(path.read_text("utf-8")[: 8 * count * length]).input_ids[: count * length]
    return Dataset.from_dict({"input_ids": [ids[start : start + length] for start in range(0, len(ids), length)]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="A text to train on.")
    parser.add_argument("--test", type=Path, required=True, help="Another text, whose start is scored.")
    parser.add_argument("--rate", type=float, default=5e-4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    tokenizer, on_gpu = AutoTokenizer.from_pretrained(options.model), torch.cuda.is_available()
    train = pieces(options.data, tokenizer, options.steps, options.length)
    test = pieces(options.test, tokenizer, 24, options.length)
    settings: dict[str, Any] = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "learning_rate": options.rate}
    settings |= {"bf16": on_gpu, "use_cpu": not on_gpu, "gradient_checkpointing": False, "save_strategy": "no"}

    def adapted(is_converted: bool, lora: LoraConfig) -> Any:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        return get_peft_model(diffattn.convert_model(model) if is_converted else model, lora)

    def loss(is_converted: bool, lora: LoraConfig, callbacks: list[Any], seed: int) -> float:
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as scratch:
            arguments = SFTConfig(scratch, seed=seed, report_to="none", disable_tqdm=True, **settings)
            parts = {"train_dataset": train, "eval_dataset": test, "processing_class": tokenizer}
            trainer = SFTTrainer(adapted(is_converted, lora), arguments, callbacks=callbacks, **parts)
            trainer.train()
            return float(trainer.evaluate()["eval_loss"])

    lora = LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear", modules_to_save=["diff_mix"])
    matched, seeds = diffattn.matched_lora(options.model, adapted(True, lora)), range(options.seeds)
    controls = [loss(False, matched, [], seed) for seed in seeds]
    rows = []
    for name, callbacks in (("with equal steps", [diffattn.EqualSteps()]), ("without", [])):
        gaps = [loss(True, lora, callbacks, seed) - controls[seed] for seed in seeds]
        rows.append([name, f"{fmean(controls):.3f}", f"{fmean(gaps):+.3f}", ", ".join(f"{gap:+.3f}" for gap in gaps)])
    print(table(["retrofit", "the control's loss", "retrofit minus control", "by seed"], rows))


if __name__ == "__main__":
    main()
