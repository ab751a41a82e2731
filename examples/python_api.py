"""The stages one by one, with a control: python examples/python_api.py SOURCE OUT [STEPS]"""

import logging
import sys
from pathlib import Path

import diffattn

source = sys.argv[1]
out = Path(sys.argv[2])
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 30

logging.basicConfig(format="%(message)s")
logging.getLogger("diffattn").setLevel(logging.INFO)  # shows the progress

converted = diffattn.convert(source, out / "converted", variant="shared")
print(f"The logits differ from the source's by at most {converted.logit_difference}.")

tuned = diffattn.finetune(converted.output, out / "tuned", max_steps=steps)
control = diffattn.finetune(source, out / "control", max_steps=steps, match=tuned.output)

evaluation = diffattn.evaluate([control.output, tuned.output], out / "report", tasks=["perplexity"])
print(*evaluation.verdicts, sep="\n")
