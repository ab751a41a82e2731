"""Convert a model, fine-tune it, load it again and ask it something. `make demo` runs this."""

import argparse
import logging
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn

QUESTION = """Answer the question from the passages, in a few words. If they do not answer it, say: unanswerable

Lena Berg rents locker number 412.

Omar Berg rents locker number 958.

Omar Costa rents locker number 207.

Omar Berg was born in Turin.

Question: Which locker does Omar Berg rent?"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("demo"))
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("diffattn").setLevel(logging.INFO)

    converted = diffattn.convert(options.source, options.out / "converted", overwrite=True)
    print(f"Converted. The logits differ from the source's by at most {converted.logit_difference:.2g}.")

    tuned = diffattn.finetune(
        converted.output,
        options.out / "tuned",
        max_steps=options.steps,
        seq_len=256,
        batch_size=2,
        held_out_examples=32,
        overwrite=True,
    )
    print(f"\nHeld-out loss: {tuned.loss_before:.3f} before, {tuned.loss_after:.3f} after")
    print("Plain fine-tuning lowers it too. Only a control can show what the second map adds.")
    print("\nlayer      λ  distance between the groups")
    for layer in diffattn.inspect(tuned.output).layers:
        print(f"{layer.layer:5}  {layer.lambda_mean:.3f}  {layer.distance:.3%}")

    model = AutoModelForCausalLM.from_pretrained(tuned.output, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(tuned.output)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    answer = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1] :]
    print(f"\n{QUESTION}\n{type(model).__name__}: {tokenizer.decode(answer, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
