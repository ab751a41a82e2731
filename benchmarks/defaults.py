"""Whether the defaults hold on several real models. docs/findings.md has the tables and their method.

    python -m benchmarks.defaults variants OUT --data FOLDER
    python -m benchmarks.defaults rates OUT --data FOLDER

FOLDER holds wikitext2-valid.txt and wikitext2-test.txt. Finished runs are kept in OUT, and are done again only
if the package or the data has changed.
"""

import argparse
import json
import shutil
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import mean
from typing import Any

import diffattn
from benchmarks.markdown import table
from diffattn.data.encoding import Encoder
from diffattn.data.records import Text
from diffattn.inference.subject import Subject
from diffattn.runs.fingerprints import digest_of
from diffattn.weights.inference import load_for_scoring, scoring_dtype
from diffattn.weights.opening import open_model

MODELS = ["EleutherAI/pythia-70m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
VARIANTS = ["split", "shared", "v2", "grouped"]  # `paper` gives up its exact start as it is trained
RATES = [5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3]
SEEDS = range(3)
MARGIN = 0.03
TRAINING_CHARS = 50_000
SCORED_CHARS = 30_000
SCORED_LEN = 256
ROOT = Path(diffattn.__file__).parents[1]
OTHER_TEXT = ROOT / "diffattn/evaluation/sample_text.txt"


@dataclass(frozen=True)
class Bench:
    """The runs of one model."""

    source: str
    out: Path
    training_text: str
    scored_text: str

    @property
    def name(self) -> str:
        return Path(self.source).name

    @property
    def scratch(self) -> Path:
        return self.out / f"{self.name}.models"

    def losses(self, folder: str | Path) -> dict[str, float]:
        """Of the model as it is saved."""
        checkpoint = open_model(folder)
        model = load_for_scoring(checkpoint, scoring_dtype([checkpoint]))
        encoder = Encoder(checkpoint.tokenizer, checkpoint.vocabulary)
        texts = {"held_out": self.scored_text, "other": OTHER_TEXT.read_text(encoding="utf-8")}
        return {
            key: Subject(model, encoder).mean_loss(list(encoder.text(Text(text), SCORED_LEN)))
            for key, text in texts.items()
        }

    def result(self, run: str, variant: str | None = None, **settings: Any) -> dict[str, Any]:
        path = self.out / f"{self.name}-{run}.json"
        if not path.exists():
            found = self.losses(self.source) if run == "source" else self._train(run, variant, settings)
            path.write_text(json.dumps(found) + "\n")
            print(self.name, run, found, flush=True)
        return json.loads(path.read_text())

    def _train(self, run: str, variant: str | None, settings: dict[str, Any]) -> dict[str, Any]:
        start = self.converted(variant) if variant else self.source
        data = [{"text": self.training_text}]
        tuned = diffattn.finetune(start, self.scratch / run, data=data, held_out_examples=0, **settings)
        chosen = {key: tuned.recipe[key] for key in ("lr", "max_steps", "batch_size", "pack_len")}
        found = self.losses(tuned.output) | chosen
        shutil.rmtree(tuned.output)
        return found

    def converted(self, variant: str) -> Path:
        folder = self.scratch / variant
        return folder if folder.exists() else diffattn.convert(self.source, folder, variant=variant).output

    def to_match(self) -> Path:
        """One step of the variant that trains the most parameters, which is enough for `--match` to count them."""
        rows = [{"text": self.training_text[:100]}]
        return diffattn.finetune(self.converted("split"), self.scratch / "match", data=rows, held_out_examples=0).output


def compare_variants(bench: Bench) -> tuple[list[str], list[str]]:
    """A row of the table, and the runs that lost."""
    source = bench.result("source")["held_out"]
    match = bench.to_match()
    controls = [bench.result(f"control-{seed}", seed=seed, match=match)["held_out"] for seed in SEEDS]
    row = [bench.name, f"{source:.3f}", f"{mean(controls):.3f}"]
    lost = []
    for variant in VARIANTS:
        losses = [bench.result(f"{variant}-{seed}", variant, seed=seed)["held_out"] for seed in SEEDS]
        gaps = [loss - control for loss, control in zip(losses, controls, strict=True)]
        row.append(f"{mean(gaps):+.3f} ({min(gaps):+.3f} to {max(gaps):+.3f})")
        if max(losses) >= source or max(gaps) > MARGIN:
            lost.append(f"{variant} on {bench.name}")
    return row, lost


def compare_rates(bench: Bench) -> list[str]:
    """The change in the loss on held-out text and on other text, under plain LoRA."""
    source = bench.result("source")
    results = [bench.result(f"lr-{rate}", lr=rate) for rate in RATES]
    return [bench.name, *(" / ".join(f"{found[key] - source[key]:+.2f}" for key in source) for found in results)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=["variants", "rates"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    options = parser.parse_args()
    valid, test = ((options.data / f"wikitext2-{name}.txt").read_text(encoding="utf-8") for name in ("valid", "test"))
    scored = valid[-SCORED_CHARS:] if options.study == "rates" else test[:SCORED_CHARS]  # no choice sees the test text
    package = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("diffattn*/**/*.py"))]
    out = options.out / f"{options.study}-{digest_of([package, valid, test])[:8]}"
    out.mkdir(parents=True, exist_ok=True)
    benches = [Bench(model, out, valid[:TRAINING_CHARS], scored) for model in options.models]
    if options.study == "rates":
        print(table(["model", *(f"{rate:.0e}" for rate in RATES)], list(map(compare_rates, benches))))
        return
    rows, lost = zip(*map(compare_variants, benches), strict=True)
    print(table(["model", "source", "control", *(f"`{variant}`" for variant in VARIANTS)], list(rows)))
    if any(lost):
        raise SystemExit(f"These lost to the source or to the control: {', '.join(chain(*lost))}.")


if __name__ == "__main__":
    main()
