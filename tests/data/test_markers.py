"""A unique marker in each field of a random row ends in the example or in the report, and is taught only if good."""

import json
import random
from collections import Counter

import pytest

from diffattn import DataError
from tests.support.rows import TEMPLATES, Lesson


class Maker:
    def __init__(self, rng):
        self.rng, self.excuses, self.good, self.bad = rng, {}, [], []

    def mark(self, *excuses, taught=None):
        """`excuses` are the words of the notes that would account for its absence."""
        marker = f"m{len(self.excuses)}x"
        self.excuses[marker] = excuses
        if taught is not None:
            (self.good if taught else self.bad).append(marker)
        return marker

    def maybe(self, make):
        return make() if self.rng.random() < 0.4 else {}

    def stray(self, path=""):
        key = self.rng.choice(["note", "Remark", "id", "extra_text"])
        return self.maybe(lambda: {key: self.mark(f"`{path}{key.lower()}` is not used")})

    def said(self, role, text):
        content = self.rng.choice([text, text, [{"type": "text", self.rng.choice(["text", "value"]): text}]])
        turn = self.rng.choice([{"role": role, "content": content}, {"from": role, "value": content}])
        return turn | self.stray("messages.")

    def answer(self, good):
        turn = self.said("assistant", self.mark(taught=good))
        key = self.rng.choice(["reasoning", "thinking", "reasoning_content"])
        turn |= self.maybe(lambda: {key: self.mark("thought", taught=None if good else False)})
        return turn if good else turn | self.rng.choice([{"weight": 0}, {"train": False}, {"label": "false"}])

    def round_trip(self):
        arguments = {self.mark(taught=True): self.mark(taught=True)}
        call = {"name": self.mark(taught=True), "arguments": self.rng.choice([arguments, json.dumps(arguments)])}
        spellings = [
            {"role": "assistant", "tool_calls": [{"function": call}]},
            {"role": "assistant", "function_call": call},
        ]
        turn = self.rng.choice([*spellings, {"from": "function_call", "value": json.dumps(call)}])
        return [turn, self.said(self.rng.choice(["tool", "observation"]), self.mark(taught=False))]

    def chat(self):
        turns = [self.said("system", self.mark("system text", taught=False))] if self.rng.random() < 0.5 else []
        for left in reversed(range(self.rng.choice([1, 2, 3, 11]))):
            turns += [
                self.said("user", self.mark(taught=False)),
                *(self.round_trip() if self.rng.random() < 0.15 else []),
            ]
            turns.append(self.answer(good=not left or self.rng.random() < 0.5))
        tools = self.maybe(lambda: {"tools": [{key: self.mark("tool definitions") for key in ("name", "description")}]})
        return {"messages": turns} | tools | self.stray()

    def question(self):
        key, text = self.rng.choice([("paragraphs", "paragraph_text"), ("ctxs", "text"), ("positive_ctxs", "text")])
        passages = [
            {text: self.mark(taught=False), "title": self.mark(taught=False)} | self.stray(f"{key}.") for _ in range(3)
        ]
        row = {"question": self.mark(taught=False), key: passages} | self.stray()
        row |= self.maybe(lambda: {"system": self.mark("system text")}) | self.maybe(
            lambda: {"instruction": self.mark()}
        )
        if self.rng.random() < 0.3:
            return row | {"choices": [self.mark(taught=False), self.mark(taught=True)], "answer": "B"}
        answers = [
            {"text": self.mark("marked as bad", taught=False), "selected": False},
            {"text": self.mark(taught=True)},
        ]
        return row | {"answers": [*answers, {"text": self.mark("only the first")}]}

    def preference(self):
        sides = {"chosen": self.mark(taught=True), "rejected": self.mark("rejected answer", taught=False)}
        return {"prompt": self.mark(taught=False)} | sides | self.maybe(lambda: {"context": self.mark()}) | self.stray()


@pytest.mark.parametrize(
    "template",
    [
        pytest.param(name, marks=[] if name in ("whole", "none", "no results") else pytest.mark.sweep)
        for name in TEMPLATES
    ],
)
def test_each_marker_is_in_the_example_or_in_the_report(tmp_path, template):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(25):
        maker = Maker(rng)
        row = rng.choice([maker.chat, maker.chat, maker.question, maker.preference])()
        try:
            lesson = Lesson(tmp_path, [row], template)
        except DataError as error:
            assert "arguments" in json.dumps(row) and "leaves out a tool" in str(error)
            outcomes["refused"] += 1
            continue
        example, taught = "".join(lesson.examples), "".join(lesson.taught)
        for marker, excuses in maker.excuses.items():
            assert marker in example or any(excuse in lesson.notes for excuse in excuses), (marker, row)
            outcomes[marker in example] += 1
        assert all(marker in taught for marker in maker.good) and not any(marker in taught for marker in maker.bad)
    assert outcomes[True] > 50 and outcomes[False] > 10
    assert bool(outcomes["refused"]) == (
        template in ("plain", "none", "no arguments", "no results", "strips thoughts", "opens a thought")
    )
