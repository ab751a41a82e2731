"""How close a `paper` model with its norm fully on comes to a plain-LoRA control trained on the same text.

    python benchmarks/paper_ramp.py OUT --train wikitext2-valid.txt --test wikitext2-test.txt

Run it again to go on after an interruption. Without --test it shows only the held-out part of the training text,
which is what settings are chosen on.
"""

import argparse
import json
import logging
import math
import time
from pathlib import Path
from typing import Any

import diffattn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test")
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, help="By default one pass over the text.")
    parser.add_argument("--ramp", type=float, default=0.05)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--control-lr", type=float, default=1e-3)
    parser.add_argument("--lambda-lr", type=float, default=1e-3)
    parser.add_argument("--kl-weight", type=float, default=0.0)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("diffattn").setLevel(logging.INFO)
    converted, paper, control = (options.out / name for name in ("converted", "paper", "control"))

    if not converted.exists():
        diffattn.convert(options.source, converted, variant="paper")
    both: dict[str, Any] = {
        **{"data": options.train, "max_steps": options.steps, "seq_len": 256, "batch_size": 2},
        **{"kl_weight": options.kl_weight, "precision": "bf16", "attn_implementation": "eager"},
        **{"held_out_examples": 24, "eval_every": 100, "save_every": 50},
        "equal_steps": False,  # as in the run that docs/findings.md reports
    }
    started = time.perf_counter()
    diffattn.finetune(converted, paper, lr=options.lr, lambda_lr=options.lambda_lr, norm_ramp=options.ramp, **both)
    print(f"The paper arm took {(time.perf_counter() - started) / 60:.0f} minutes.")
    diffattn.finetune(options.source, control, lr=options.control_lr, match=paper, **both)
    for arm in (paper, control):
        entries = map(json.loads, (arm / "training_log.jsonl").read_text().splitlines())
        print(
            arm.name, *(f"{e['step']}: {math.exp(e['eval_loss']):.2f}" for e in entries if "eval_loss" in e), sep="  "
        )

    if options.test:
        settings: dict[str, Any] = {"text": options.test, "lengths": [256], "samples": 12, "ablation": False}
        models = [control, paper, options.source]
        results = diffattn.evaluate(models, options.out / "report", tasks=["perplexity"], **settings).results
        for name, means in results["means"].items():
            print(f"{name}: test perplexity {math.exp(means['perplexity.loss']):.2f}")
        low, high = map(math.exp, results["comparisons"][0]["measures"]["perplexity.loss"]["interval"])
        print(f"paper over control: {low:.3f} to {high:.3f} (95% interval)")


if __name__ == "__main__":
    main()
