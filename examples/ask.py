"""Load a model as any other, and ask it questions about passages: python examples/ask.py MODEL [QUESTIONS]

The questions are drawn at random, so the count of right answers shows whether the last one was luck.
"""

import random
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn  # noqa: F401 (registers the model classes; without it, pass trust_remote_code=True)

INSTRUCTION = "Answer the question from the passages, in a few words. If they do not answer it, say: unanswerable"
# The demo's training data has facts of these kinds, but none of these people or towns.
PEOPLE = ["Alice Moreno", "Ben Okafor", "Clara Weiss", "David Tanaka", "Eva Larsen", "Felix Romano"]
FACTS = [
    ("{} rents locker number {}.", "Which locker does {} rent?", [str(number) for number in range(100, 1000)]),
    ("{} was born in {}.", "Where was {} born?", ["Madrid", "Cairo", "Dublin", "Lima", "Vienna", "Seoul"]),
    ("{} joined the club in {}.", "When did {} join the club?", [str(year) for year in range(1950, 2020)]),
]


def draw(rng: random.Random) -> tuple[str, str]:
    """A question about one of three passages, and its answer."""
    passages = []
    questions = []
    for who, (fact, question, values) in zip(rng.sample(PEOPLE, 3), rng.sample(FACTS, 3), strict=True):
        value = rng.choice(values)
        passages.append(fact.format(who, value))
        questions.append((question.format(who), value))
    question, answer = rng.choice(questions)
    return "\n\n".join([INSTRUCTION, *passages, f"Question: {question}"]), answer


model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
count = int(sys.argv[2]) if len(sys.argv) > 2 else 20
rng = random.Random(0)
right = 0
for _ in range(count):
    prompt, answer = draw(rng)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1] :]
    reply = tokenizer.decode(tokens, skip_special_tokens=True).strip()
    right += reply == answer
print(f"\n{right} of {count} questions were answered exactly. The last one, whose answer is {answer}:")
print(f"\n{prompt}\n{type(model).__name__}: {reply}")
