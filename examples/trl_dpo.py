"""DPO with TRL on a converted model and its control, over two seeds: python examples/trl_dpo.py SOURCE OUT

It ends with the `diffattn evaluate` command that gives their verdict on pairs that neither has seen.
"""

import json
import random
import shlex
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import diffattn

source, out = sys.argv[1], Path(sys.argv[2])
converted = diffattn.convert(source, out / "converted").output


def pair(first: int, second: int) -> dict[str, list[dict[str, str]]]:
    return {
        "prompt": [{"role": "user", "content": f"Which is larger, {first} or {second}?"}],
        "chosen": [{"role": "assistant", "content": str(max(first, second))}],
        "rejected": [{"role": "assistant", "content": str(min(first, second))}],
    }


numbers = random.Random(0).sample(range(100, 1000), 320)
pairs = list(map(pair, numbers[::2], numbers[1::2]))
(out / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs[64:]))

on_gpu = torch.cuda.is_available()
command = ["diffattn", "evaluate", "--arm", f"source={source}"]
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["diff_mix"])
matched = diffattn.matched_lora(source, get_peft_model(AutoModelForCausalLM.from_pretrained(converted), lora))
for arm, start, adapter in (("retrofit", converted, lora), ("control", source, matched)):
    folders = [str(out / f"{arm}-{seed}") for seed in (0, 1)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        settings = {"num_train_epochs": 1, "learning_rate": 3e-4, "bf16": on_gpu, "use_cpu": not on_gpu}
        trainer = DPOTrainer(
            model=str(start),
            args=DPOConfig(str(out / "checkpoints"), seed=seed, save_strategy="no", **settings),
            train_dataset=Dataset.from_list(pairs[:64]),
            peft_config=adapter,
            callbacks=[diffattn.EqualSteps()],
        )
        trainer.train()
        trainer.model.merge_and_unload().save_pretrained(folder)
        trainer.processing_class.save_pretrained(folder)
    command += ["--arm", f"{arm}={','.join(folders)}"]

print(shlex.join([*command, "--test", str(out / "test.jsonl"), "--tasks", "none", "--out", str(out / "report")]))
