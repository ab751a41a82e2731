"""Rows of one prompt and one reply: Alpaca's, prompt and completion, and questions without passages."""

from dataclasses import replace

from diffattn.data.forms import names
from diffattn.data.forms.answers import replies_of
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
    if not choices and not row.has(*names.REPLY):
        raise ValueError("this row has no reply. If its `label` is the reply, add --columns completion=label")
    answers = []
    if is_turns(decoded(row.peek(*names.REPLY))):
        completion = read_turns(row, row.take(*names.REPLY), "completion")
    else:
        answers = choices.answers(row) if choices else replies_of(row)
        completion = [{"role": "assistant", "content": answers[0]}]
    if row.peek(*names.REJECTED) == completion[-1]["content"]:
        raise LeftOut("its reply is the rejected one")
    chat = as_chat(row, prompt + completion, 0 if before else len(prompt))
    return (
        replace(chat, answers=answers, choices=choices.spelled_as(answers) if choices else []) if answers[1:] else chat
    )


def history(row: Fields) -> Turns:
    items = as_list(row.take("history"), "history")
    if is_turns(items):
        return read_turns(row, items, "history")
    turns = []
    for item in items:
        pair = as_list(item, "history")
        if len(pair) != 2:
            raise ValueError("`history` must be a list of pairs of a question and its answer.")
        turns.append({"role": "user", "content": as_text(pair[0], "history")})
        turns.append({"role": "assistant", "content": as_text(pair[1], "history")})
    return turns


def asked(row: Fields, choices: Choices | None = None) -> Turns:
    """The prompt's turns, or else the user's one turn, from every field that holds a part of it."""
    if is_turns(decoded(row.peek(*names.PROMPT))):
        return read_turns(row, row.take(*names.PROMPT), "prompt")
    passages = passage_texts(row)
    if not passages and row.has(*names.PASSAGES):
        row.account.note("the context is empty, so the prompt has none")
    elif not passages and not choices and row.key(*names.QUESTION):
        row.account.note("the question has no passages, and is taught closed-book", minor=True)
    prompt = row.text("prompt")
    instruction = row.text("instruction")
    after = [*passages, row.text(*names.QUESTION), row.text("input")]
    # A ready-made `prompt` often holds the other fields already.
    parts = ["" if instruction in prompt else instruction, prompt, *(part for part in after if part not in prompt)]
    content = "\n\n".join(filter(None, parts))
    return [{"role": "user", "content": choices.after(content) if choices else content}]
