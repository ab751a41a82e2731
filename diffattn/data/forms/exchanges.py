"""Rows of one prompt and one reply: Alpaca's, prompt and completion, and questions without passages."""

from diffattn.data.forms import names
from diffattn.data.forms.answers import reply_of
from diffattn.data.forms.cells import decoded
from diffattn.data.forms.choices import Choices
from diffattn.data.forms.fields import Faulty, Fields, LeftOut, as_list, as_text
from diffattn.data.forms.passages import passage_texts
from diffattn.data.forms.turns import Turns, as_chat, is_turns, read_turns
from diffattn.data.records import Chat


def exchange(row: Fields) -> Chat:
    choices = Choices.of(row)
    before = history(row)
    prompt = before + asked(row, choices)
    if not any(turn["content"] for turn in prompt[len(before) :]):
        raise Faulty("its prompt is empty")
    if not choices and row.values.keys().isdisjoint(names.REPLY):
        raise ValueError("this row has no reply. If its `label` is the reply, add --columns completion=label")
    if is_turns(decoded(row.peek(*names.REPLY))):
        completion = read_turns(row, row.take(*names.REPLY), "completion")
    else:
        completion = [{"role": "assistant", "content": choices.answers(row)[0] if choices else reply_of(row)}]
    if row.peek(*names.REJECTED) == completion[-1]["content"]:
        raise LeftOut("its reply is the rejected one")
    return as_chat(row, prompt + completion, 0 if before else len(prompt))


def history(row: Fields) -> Turns:
    if is_turns(pairs := as_list(row.take("history"), "history")):
        return read_turns(row, pairs, "history")
    if any(len(as_list(pair, "history")) != 2 for pair in pairs):
        raise ValueError("`history` must be a list of pairs of a question and its answer.")
    return [
        {"role": role, "content": as_text(content, "history")}
        for pair in pairs
        for role, content in zip(("user", "assistant"), as_list(pair, "history"), strict=True)
    ]


def asked(row: Fields, choices: Choices | None = None) -> Turns:
    """The prompt's turns, or else the user's one turn, from every field that holds a part of it."""
    if is_turns(decoded(row.peek(*names.PROMPT))):
        return read_turns(row, row.take(*names.PROMPT), "prompt")
    if not (passages := passage_texts(row)) and not row.values.keys().isdisjoint(names.PASSAGES):
        row.account.note("the context is empty, so the prompt has none")
    elif not passages and not choices and row.key(*names.QUESTION):
        row.account.note("the question has no passages, and is taught closed-book", minor=True)
    prompt = row.text("prompt")
    parts = [row.text("instruction"), prompt, *passages, row.text(*names.QUESTION), row.text("input")]
    # A ready-made `prompt` often holds the other fields already.
    content = "\n\n".join(part for index, part in enumerate(parts) if part and (index == 1 or part not in prompt))
    return [{"role": "user", "content": choices.after(content) if choices else content}]
