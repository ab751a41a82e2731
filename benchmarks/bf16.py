"""Whether bf16 tilts the verdict: a retrofit's held-out loss minus its control's, by the precision of the arithmetic.

    python -m benchmarks.bf16 EleutherAI/pythia-70m results --data book.txt --test other.txt

Both arms are trained in bf16 and in fp32 with the same seeds. Run it again to go on after an interruption.
fp16 needs a GPU, for which --card gives a simulated one.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean, stdev

if "--card" in sys.argv:  # before Transformers looks for devices
    from tests.simulated_gpu.simulate import plug_in

    plug_in("H100")

import torch

import diffattn
from benchmarks.markdown import table
from diffattn.data.encoding import Encoder
from diffattn.data.records import Text
from diffattn.devices.hardware import DTYPES
from diffattn.inference.subject import Subject
from diffattn.weights.opening import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="A text to train on.")
    parser.add_argument("--test", type=Path, required=True, help="Another text, whose start is scored.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, default=["fp32", "bf16"])
    parser.add_argument("--card", action="store_true")
    options = parser.parse_args()
    text = Text(options.test.read_text("utf-8")[: 4 * 16 * options.length])
    examples = list(Encoder(open_model(options.model).tokenizer).text(text, options.length))
    converted = options.output / "converted"
    if not converted.exists():
        diffattn.convert(options.model, converted)
    settings = {"data": options.data, "max_steps": options.steps, "batch_size": 1, "seq_len": options.length}

    def losses(precision: str, dtype: torch.dtype, seed: int) -> list[float]:
        retrofit, control = (options.output / f"{arm}-{precision}-{seed}" for arm in ("retrofit", "control"))
        own = settings | {"precision": precision, "seed": seed, "held_out_examples": 0}
        diffattn.finetune(converted, retrofit, **own)
        diffattn.finetune(options.model, control, match=retrofit, **own)
        return [Subject.load(open_model(one), dtype, False, None).mean_loss(examples) for one in (retrofit, control)]

    rows = []
    for precision, dtype in dict.fromkeys((own, DTYPES[kind]) for own in options.precisions for kind in ("fp32", own)):
        pairs = [losses(precision, dtype, seed) for seed in range(options.seeds)]
        gaps = [retrofit - control for retrofit, control in pairs]
        error = stdev(gaps) / len(gaps) ** 0.5
        rows.append(
            [precision, str(dtype), f"{fmean(pair[1] for pair in pairs):.4f}", f"{fmean(gaps):+.4f} ± {error:.4f}"]
        )
    print(table(["trained in", "scored in", "the control's loss", "retrofit minus control ± standard error"], rows))


if __name__ == "__main__":
    main()
