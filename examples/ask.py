"""Load a model as any other and ask it something: python examples/ask.py MODEL"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn  # noqa: F401 (registers the model classes; without it, pass trust_remote_code=True)

QUESTION = """Answer the question from the passages, in a few words. If they do not answer it, say: unanswerable

Lena Berg rents locker number 412.

Omar Berg rents locker number 958.

Omar Costa rents locker number 207.

Question: Which locker does Omar Berg rent?"""

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": QUESTION}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
answer = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1] :]
print(f"\n{QUESTION}\n{type(model).__name__}: {tokenizer.decode(answer, skip_special_tokens=True)}")
