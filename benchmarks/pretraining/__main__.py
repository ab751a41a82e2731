"""Runs the pretraining study. Each part goes on where it stopped, and two parts can run side by side.

python -m benchmarks.pretraining text OUT --books FOLDER
python -m benchmarks.pretraining recall OUT
python -m benchmarks.pretraining midway OUT
python -m benchmarks.pretraining summary FOLDER

Each part leaves its figures in OUT/results, and `summary` prints the tables from such a folder.
"""

import argparse
import gc
import json
import logging
from pathlib import Path
from typing import Any

from benchmarks.pretraining.protocol import pretrain_on_recall, pretrain_on_text
from benchmarks.pretraining.summary import tables, with_figures
from benchmarks.pretraining.two_maps import collapse_all, convert_midway


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["text", "recall", "midway", "summary"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--books", type=Path, help="a folder of text files in Latin-1, for `text`")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the tokens of every run")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("diffattn").setLevel(logging.INFO)
    part, out = arguments.part, arguments.out
    if part == "summary":
        print("\n".join(f"## {name}\n\n{table}" for name, table in tables(out).items()))
        return
    if part == "text" and arguments.books is None:
        parser.error("`text` needs --books")
    (out / "results").mkdir(parents=True, exist_ok=True)
    gc.freeze()  # or each collection between two models would walk through all the libraries
    found: Any
    if part == "midway":
        found = convert_midway(out, arguments.scale)
    else:
        if part == "text":
            results = pretrain_on_text(out, arguments.books, arguments.scale)
        else:
            results = pretrain_on_recall(out, arguments.scale)
        found = {"pretrain": {"arms": with_figures(results)}, "collapsed": collapse_all(out, part)}
    rounded = json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.6g}"))
    (out / f"results/{part}.json").write_text(json.dumps(rounded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
