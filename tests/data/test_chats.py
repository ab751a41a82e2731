"""Chats as people write them, under templates that know only some of their parts."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from diffattn import DataError
from tests.support.rows import Lesson

ASK, ANSWER = {"role": "user", "content": "Where is the key?"}, {"role": "assistant", "content": "In the shed."}
FIND = {"name": "find", "arguments": {"item": "key"}}
AS_TEXT = FIND | {"arguments": json.dumps(FIND["arguments"])}
RESULT = {"role": "tool", "content": "shed"}
CALL = '<call>find {"item": "key"}</call>'
CALLS = {
    "object": [{"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FIND}]}, RESULT],
    "string": [{"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": AS_TEXT}]}, RESULT],
    "flat": [{"role": "assistant", "tool_calls": json.dumps([FIND])}, RESULT],
    "legacy": [
        {"role": "assistant", "function_call": AS_TEXT},
        {"role": "function", "name": "find", "content": "shed"},
    ],
    "sharegpt": [{"from": "function_call", "value": json.dumps(FIND)}, {"from": "observation", "value": "shed"}],
    "parts": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {"item": "key"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "shed"}]},
    ],
}


def chat(*turns, **fields):
    return [{"messages": list(turns), **fields}]


@pytest.mark.parametrize("spelling", CALLS)
@pytest.mark.parametrize("template", ["whole", "alternating", "pastes", "prints", "pairs"])
def test_every_spelling_of_a_call_is_taught_and_its_result_is_not(tmp_path, spelling, template):
    lesson = Lesson(tmp_path, chat(ASK, *CALLS[spelling], ANSWER), template)
    assert lesson.taught == ["<call>find item=key</call>" if template == "pairs" else CALL, "In the shed."]
    assert "tool\nshed" in lesson.examples[0] and "not used" not in lesson.notes


@pytest.mark.parametrize(
    ("template", "lost"),
    [("plain", "a tool call"), ("no arguments", "its arguments"), ("no results", "a tool's result")],
)
def test_a_template_that_cannot_write_a_call_is_refused(tmp_path, template, lost):
    with pytest.raises(DataError, match=f"line 2: the model's chat template leaves out .*{lost}"):
        Lesson(
            tmp_path, chat(ASK, ANSWER) + chat(ASK, CALLS["object"][0], RESULT | {"content": "42"}, ANSWER), template
        )


def test_the_nulls_that_arrow_adds_are_not_taught(tmp_path):
    def row(name, key):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {key: "x"}}}]}
        schema = {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}
        return chat(ASK, call, RESULT, ANSWER, tools=[schema])[0]

    rows = [row("find", "item"), row("enter", "room")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert "None" in repr(pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()[0]["tools"])
    found = Lesson(tmp_path, tmp_path / "a.parquet").examples
    assert found == Lesson(tmp_path, rows).examples and "null" not in "".join(found) and "room" not in found[0]


CLEARING = {"name": "set", "arguments": {"ticket": 41, "owner": None, "more": {"tag": None}}}
CLEARED = '<call>set {"ticket": 41, "owner": null, "more": {"tag": null}}</call>'


def calling(*calls):
    return {"role": "assistant", "tool_calls": [{"function": call} for call in calls]}


def test_a_null_that_was_written_is_taught(tmp_path):
    schema = {"name": "set", "parameters": {"properties": {"owner": {"default": None}, "more": {}, "ticket": {}}}}
    rows = chat(ASK, calling(CLEARING), RESULT | {"content": {"owner": None}}, ANSWER, tools=[schema])
    lesson = Lesson(tmp_path, rows)
    assert lesson.taught[0] == CLEARED
    assert '"default": null' in lesson.examples[0] and 'tool\n{"owner": null}' in lesson.examples[0]
    as_text = [{key: json.dumps(value) for key, value in rows[0].items()}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(as_text), tmp_path / "a.parquet")
    assert Lesson(tmp_path, tmp_path / "a.parquet").examples == lesson.examples


def test_a_null_that_arrow_may_have_added_is_dropped_with_a_warning(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chat(ASK, calling(CLEARING))), tmp_path / "a.parquet")
    lesson = Lesson(tmp_path, tmp_path / "a.parquet")
    assert "null" not in lesson.taught[0] and "JSON text would keep it" in lesson.notes


def test_a_null_for_an_argument_that_the_tool_lacks_is_left_from_an_export(tmp_path):
    schema = {"name": "find", "parameters": {"properties": {"item": {"type": "string"}, "room": None}}}
    padded = FIND | {"arguments": {"item": "key", "room": None}}
    assert Lesson(tmp_path, chat(ASK, calling(padded), tools=[schema])).taught == [CALL]


THOUGHTS = [
    *(ANSWER | {key: "Hm."} for key in ("reasoning_content", "reasoning", "thinking")),
    ANSWER | {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "In the shed."}]},
    ANSWER | {"content": "<think>Hm.</think>In the shed."},
]


@pytest.mark.parametrize("answer", THOUGHTS)
def test_a_thought_is_taught_or_its_loss_is_reported(tmp_path, answer):
    kept, lost = (Lesson(tmp_path, chat(ASK, answer) * 2, template) for template in ("whole", "strips thoughts"))
    assert kept.taught[0] == "<think>Hm.</think>In the shed." and "thought" not in kept.notes
    assert lost.taught[0] == "In the shed." and "leaves out a thought (2 rows, the first at" in lost.notes
    assert "Hm." in Lesson(tmp_path, chat(ASK, answer), "thinking key").taught[0]


@pytest.mark.parametrize(
    ("template", "rows", "note"),
    [
        ("no system", chat({"role": "system", "content": "Be brief."}, ASK, ANSWER), "leaves out the system text"),
        ("no system", chat(ASK, *CALLS["object"], ANSWER, tools=[{"name": "find"}]), "leaves out tool definitions"),
    ],
)
def test_what_a_template_changes_is_reported(tmp_path, template, rows, note):
    assert note in Lesson(tmp_path, rows, template).notes and "template" not in Lesson(tmp_path, rows).notes


@pytest.mark.parametrize("key", ["text", "value", "content"])
def test_content_in_parts(tmp_path, key):
    def in_parts(turn):
        return turn | {"content": [{"type": "text", key: part} for part in turn["content"].partition(" ")]}

    expected = Lesson(tmp_path, chat(ASK, ANSWER)).examples
    assert Lesson(tmp_path, chat(in_parts(ASK), in_parts(ANSWER))).examples == expected
    with pytest.raises(DataError, match="part of the type 'image_url'"):
        Lesson(tmp_path, chat(ASK | {"content": [{"type": "image_url", "image_url": "a.png"}]}, ANSWER))


BAD = {"role": "assistant", "content": "On the moon."}
GOOD_ROW, BAD_ROW = ({"prompt": ASK["content"], "completion": turn["content"]} for turn in (ANSWER, BAD))


@pytest.mark.parametrize(
    "rows",
    [
        *(
            chat(ASK, BAD | mark, ASK, ANSWER | {"weight": 1})
            for mark in ({"weight": 0}, {"train": False}, {"masked": True})
        ),
        *(
            [BAD_ROW | {key: no}, GOOD_ROW | {key: True}]
            for key, no in (("label", False), ("kto_tag", "FALSE"), ("weight", "0.0"))
        ),
        chat(ASK, BAD, label=False) + chat(ASK, ANSWER),
        [
            {
                "question": "Q",
                "answers": [{"text": "On the moon.", "selected": False}, {"text": "In the shed.", "selected": True}],
            }
        ],
        [{"question": "Q", "context": "C", "answers": {"text": ["On the moon.", "In the shed."], "correct": [0, 1]}}],
        [{"question": "Q", "context": "C", "answers": [{"text": "On the moon.", "selected": False}]}, GOOD_ROW],
        [{"prompt": "Q", "chosen": "In the shed.", "rejected": "On the moon."}],
        [{"prompt": [ASK], "chosen": [ANSWER], "rejected": [BAD]}],
        [{"prompt": "Q", "chosen": [ASK, BAD, ASK, ANSWER], "rejected": [ASK, BAD, ASK, BAD]}],
        [{"conversations": [ASK], "chosen": {"from": "gpt", "value": "In the shed."}, "rejected": BAD}],
        [
            {
                side: f"\n\nHuman: Q\n\nAssistant: {turn['content']}"
                for side, turn in (("chosen", ANSWER), ("rejected", BAD))
            }
        ],
    ],
)
def test_nothing_that_is_marked_bad_is_taught(tmp_path, rows):
    lesson = Lesson(tmp_path, rows)
    assert lesson.taught == ["In the shed."] and ("bad" in lesson.notes or "rejected" in lesson.notes)


def test_a_bad_turn_stays_and_a_mark_can_be_switched_off(tmp_path):
    assert "On the moon." in Lesson(tmp_path, chat(ASK, BAD | {"weight": 0}, ASK, ANSWER)).examples[0]
    with pytest.raises(DataError, match=r"no rows to use.*--columns label="):
        Lesson(tmp_path, [BAD_ROW | {"label": 0}])
    assert Lesson(tmp_path, [BAD_ROW | {"label": 0}], columns="label=").taught == ["On the moon."]
