"""Which tokens are supervised."""

import pytest

from diffattn.data.encoding import Encoder
from diffattn.data.prompts import as_chat
from diffattn.data.records import Chat, Passage, Question, Text
from tests.support import tiny

END = "<|im_end|>"
# Like Qwen3's: thoughts are removed from earlier turns, and the last turn always has them.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% if loop.last %}<think>{{ m.content.split('</think>')[0][7:] if '</think>' in m.content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
    "else ' ' + m.content | trim + ' ' + eos_token }}{% endfor %}"
)
OPENS_A_THOUGHT = tiny.CHATML.replace("{% endif %}", "<think>{% endif %}")
NO_END = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}\n\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def chat(*contents, **options):
    return Chat([{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)], **options)


def supervised(template, record):
    encoder = Encoder(tiny.tokenizer(template))
    examples = list(encoder.chat(record))[::-1]
    return [text for example in examples for text, learned in encoder.decode_runs(example) if learned]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.CHATML, ["<think>x</think>Yes" + END, "<think>y</think>東京 " + END]),
        (REWRITING, ["<think>x</think>Yes" + END, "<think>y</think>東京 " + END]),
        (TRIMMING, [" <think>x</think>Yes " + END, " <think>y</think>東京 " + END]),
        (NO_END, ["<think>x</think>Yes", "<think>y</think>東京 " + END]),
        (None, [" <think>x</think>Yes" + END, " <think>y</think>東京 " + END]),
    ],
)
def test_only_the_assistants_words_and_end_of_turn_are_supervised(template, expected):
    assert (
        supervised(template, chat("Yes", "<think>x</think>Yes", "assistant: 東京", "<think>y</think>東京 ")) == expected
    )


def test_turns_in_the_prompt_or_after_the_last_answer_are_not():
    assert supervised(tiny.CHATML, chat("a", "b", "c", "d", "e", first_supervised=3)) == ["d" + END]
    assert supervised(tiny.CHATML, chat("a")) == supervised(tiny.CHATML, chat("a", "")) == []


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day():
    encoder = Encoder(tiny.tokenizer("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML))
    assert encoder.decode_runs(next(encoder.chat(chat("a", "b"))))[0][0].startswith("01 Jan 2025")


def test_a_tool_call_is_supervised():
    template = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].name if m.tool_calls }}")
    record = chat("a", "")
    record.messages[1]["tool_calls"] = [{"name": "search"}]
    assert supervised(template, record) == ["search" + END]


@pytest.mark.parametrize("template", [tiny.CHATML, None])
def test_there_is_one_bos(template):
    encoder = Encoder(tiny.tokenizer(template))
    for example in (
        *encoder.chat(chat("a", "b")),
        *encoder.text(Text("<s>a"), 16),
        *encoder.text(Text("xyz" * 20), 16),
    ):
        assert example.ids[0] == 0 and example.ids.count(0) == 1


def test_a_long_text_is_cut_and_loses_nothing():
    encoder = Encoder(tiny.tokenizer())
    pieces = list(encoder.text(Text("xyz" * 20), 16))
    assert [len(piece.ids) for piece in pieces] == [16, 16, 16, 16, 2]
    assert (
        "".join(text for piece in pieces for text, learned in encoder.decode_runs(piece) if learned) == "xyz" * 20 + END
    )


@pytest.mark.parametrize("template", [tiny.CHATML, None, REWRITING, TRIMMING, OPENS_A_THOUGHT])
def test_the_generation_prompt_is_the_start_of_the_training_example(template):
    encoder, record = Encoder(tiny.tokenizer(template)), chat("Who?", "Ann")
    prompt = encoder.prompt(record.messages[:1])
    assert next(encoder.chat(record)).ids[: len(prompt)] == prompt


def test_braces_stay_text_and_no_answer_is_taught_as_such():
    row = Question("{context} {0}", [Passage("{question} \\1", True)], [])
    assert as_chat(row, '{"x": 1} {context}|{question}') == chat(
        '{"x": 1} {question} \\1|{context} {0}', "unanswerable"
    )


def test_an_overlong_question_loses_only_distractors():
    encoder = Encoder(tiny.tokenizer())
    row = Question("Who?", [Passage("GOLD" if i == 5 else f"noise{i}", i == 5) for i in range(12)], ["Ann"])
    for seq_len in range(20, 130):
        example, fitted = encoder.question(row, "{context} {question}", seq_len)
        cut = fitted != row
        text = encoder.tokenizer.decode(example.ids)
        assert "GOLD" in text and "Who?" in text and text.endswith("Ann" + END)
        assert len(example.ids) <= seq_len or "noise" not in text
        assert cut == (text.count("noise") < 11)
    assert not cut
