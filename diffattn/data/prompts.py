"""The one prompt for questions about passages, in training and in evaluation."""

import re

from diffattn.data.records import Chat, Question

NO_ANSWER = "unanswerable"


def as_chat(row: Question, prompt: str) -> Chat:
    slots = {"{context}": "\n\n".join(passage.text for passage in row.passages), "{question}": row.question}
    # In one pass, so that braces in the prompt or the data stay text.
    content = re.sub(r"\{context\}|\{question\}", lambda slot: slots[slot[0]], prompt)
    answers = row.answers or [NO_ANSWER]
    system = [{"role": "system", "content": row.system}] if row.system else []
    turns = [*system, {"role": "user", "content": content}, {"role": "assistant", "content": answers[0]}]
    return Chat(turns, answers=answers, choices=row.choices)
