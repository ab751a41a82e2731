"""Runs the pretraining study. Each part goes on where it stopped, and two parts can run side by side.

python -m benchmarks.pretraining text OUT --books FOLDER
python -m benchmarks.pretraining recall OUT
python -m benchmarks.pretraining midway OUT
python -m benchmarks.pretraining summary OUT
"""

import argparse
import gc
import logging
from pathlib import Path

from benchmarks.pretraining.protocol import pretrain_on_recall, pretrain_on_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["text", "recall", "midway", "summary"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--books", type=Path, help="a folder of text files in Latin-1, for `text`")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the tokens of every run")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("diffattn").setLevel(logging.INFO)
    arguments.out.mkdir(parents=True, exist_ok=True)
    gc.freeze()  # or each collection between two models would walk through all the libraries
    if arguments.part == "text":
        if arguments.books is None:
            parser.error("`text` needs --books")
        pretrain_on_text(arguments.out, arguments.books, arguments.scale)
    elif arguments.part == "recall":
        pretrain_on_recall(arguments.out, arguments.scale)


if __name__ == "__main__":
    main()
