"""What collapsing does to tuned models, and its peak memory by depth.

    python -m benchmarks.collapse --runs RUN... --text FILE
    python -m benchmarks.collapse --depths 4 40

A RUN is the output of a `retrofit` on generated data.
"""

import argparse
import multiprocessing
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import diffattn
from benchmarks.long_rows import peak_megabytes
from diffattn.data.encoding import Encoder
from diffattn.data.overlap import TrainedOn
from diffattn.data.prepared import Prepared
from diffattn.data.records import Text
from diffattn.evaluation.comparison import CONFIDENCE, compare
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.inference.subject import Subject
from diffattn.runs.state import DATA_FOLDER
from diffattn.weights.inference import load_for_scoring
from diffattn.weights.loading import free_memory
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def study(run: Path, text: str, scratch: Path) -> None:
    """The model is collapsed on general text, and so has seen neither `text` nor the held-out examples."""
    tuned = open_model(run / "model")
    plain = open_model(diffattn.collapse(run / "model", scratch / "plain", tokens=4096, seq_len=256).output)
    encoder, data = Encoder(tuned.tokenizer), Prepared.at(run / DATA_FOLDER)
    if data is None:
        raise SystemExit(f"{run} has no prepared data. Run its command again.")
    ids = torch.tensor([piece.ids for piece in islice(encoder.text(Text(text), 512), 4)])
    held_out = HeldOut(data.held_out(TrainedOn(), scratch).examples())

    def load(checkpoint: Checkpoint) -> Any:
        free_memory()
        return load_for_scoring(checkpoint, torch.float32)

    def show(name: str, model: Any) -> None:
        found = model(ids.to(model.device)).logits.log_softmax(-1)
        kl, same = (
            (wanted.exp() * (wanted - found)).sum(-1).mean(),
            (wanted.argmax(-1) == found.argmax(-1)).float().mean(),
        )
        print(f"{tuned.variant}, {name}: KL {kl:.2g}, same top token {same:.1%}", flush=True)

    wanted = (model := load(tuned))(ids.to(model.device)).logits.log_softmax(-1)
    before = held_out.run(Subject(model, encoder)).scores["loss"]
    with diffattn.second_map(model, 0):
        show("second map off", model)
    show("the source", load(open_model(tuned.source["repo_id"] or SOURCE)))
    show(f"collapsed to {plain.config.model_type}", model := load(plain))
    after = held_out.run(Subject(model, encoder)).scores["loss"]
    print(
        f"held-out loss {sum(before) / len(before):.4f}:", compare(after, before, held_out.measures["loss"], CONFIDENCE)
    )


def make(depth: int, folder: Path) -> None:
    """Random layers of SmolLM2's shape with its whole vocabulary, whose second maps have moved a little."""
    config = AutoConfig.from_pretrained(SOURCE, num_hidden_layers=depth)
    model = diffattn.convert_model(AutoModelForCausalLM.from_config(config, dtype=torch.float32), verify=False)
    for name, parameter in model.named_parameters():
        parameter.data += 0.002 * torch.randn_like(parameter) * (".twin." in name)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SOURCE).save_pretrained(folder)


def peak(folder: Path) -> float:
    diffattn.collapse(folder, folder.with_name("plain"), all=True, tokens=1024, seq_len=128)
    return peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", nargs="+", type=Path, default=[])
    parser.add_argument("--text", type=Path, help="To measure the KL on, from its start.")
    parser.add_argument("--depths", nargs="+", type=int, default=[])
    options = parser.parse_args()
    for depth in options.depths:
        with (
            tempfile.TemporaryDirectory() as scratch,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            pool.apply(make, (depth, Path(scratch) / "model"))
            print(f"{depth} layers: peak {pool.apply(peak, (Path(scratch) / 'model',)):.0f} MB", flush=True)
    for run in options.runs:
        with tempfile.TemporaryDirectory() as scratch:
            study(run, options.text.read_text("utf-8")[:50_000], Path(scratch))


if __name__ == "__main__":
    main()
