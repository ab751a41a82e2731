"""A model is taught all that it must generate after the default generation prompt, and is scored from that prompt."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import diffattn
from diffattn.data.encoding import Encoder
from diffattn.data.records import Chat
from diffattn.inference.replies import Request
from diffattn.inference.subject import Subject
from diffattn.weights.opening import open_model
from tests.data.test_long_rows import trained
from tests.support import tiny
from tests.support.rows import writing

END = "<|im_end|>"
EMPTY = "<think>\n\n</think>\n\n"
LAST_THINKS = (
    "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}"
)
SWITCH = "{{ '/no_think' if enable_thinking is false }}"
HEADER = "<|channel|>final<|message|>"
# Each template, and what the model must generate before an answer that has no thought.
TEMPLATES = {
    "leaves the thought to the model": (writing(LAST_THINKS, SWITCH), EMPTY),
    "opens the thought": (writing(LAST_THINKS, opening="<think>\n"), "\n</think>\n\n"),
    "opens a thought that it never writes": (writing(opening="<think>\n"), "\n</think>\n\n"),
    "closes the thought": (writing(opening=EMPTY), ""),
    "writes a header": (writing(f"{{{{ '{HEADER}' if m.role == 'assistant' }}}}{{{{ m.content }}}}"), HEADER),
}
CHAT = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(["Who?", "Ann", "Why?", "So"])]


def generated(tokenizer, messages):
    """By turn, what is taught after exactly the ids that a user's `apply_chat_template` gives."""
    examples, found = list(Encoder(tokenizer).chat(Chat(messages))), []
    for turn in range(1, len(messages), 2):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True).input_ids
        start = len(prompt)
        (example,) = (
            e for e in examples if e.ids[:start] == prompt and e.supervised[start - 1 : start + 1] == [False, True]
        )
        end = [*example.supervised, False].index(False, start)
        found.append(tokenizer.decode(example.ids[start:end]))
    return found


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_taught_from_the_users_own_prompt(name):
    template, opening = TEMPLATES[name]
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(["\n\n"])  # which would span the end of a prompt
    assert generated(tokenizer, CHAT) == [opening + "Ann" + END, opening + "So" + END]
    assert (
        Encoder(tokenizer).prompt(CHAT[:1])
        == tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True).input_ids
    )


@pytest.mark.parametrize("name", list(TEMPLATES)[:3])
def test_the_thought_of_every_answer_is_taught(name):
    messages = [turn | {"reasoning_content": f"Hm{n}."} if n % 2 else turn for n, turn in enumerate(CHAT)]
    found = generated(tiny.tokenizer(TEMPLATES[name][0]), messages)
    assert [text.removeprefix("<think>\n") for text in found] == [
        f"Hm1.\n</think>\n\nAnn{END}",
        f"Hm3.\n</think>\n\nSo{END}",
    ]


def test_a_tokenizer_that_marks_the_start_of_a_text_adds_no_space_after_the_prompt():
    tokenizer = trained("marks the start")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}. {% endfor %}"
    tokenizer.chat_template += "{{ 'assistant: ' if add_generation_prompt }}"
    (example,) = Encoder(tokenizer).chat(Chat([CHAT[0], {"role": "assistant", "content": "the town"}]))
    taught = [token for token, learned in zip(example.ids, example.supervised, strict=True) if learned]
    assert "".join(tokenizer.convert_ids_to_tokens(taught)) == "the▁town"


def published(name):
    if not find_spec("trl"):
        pytest.skip("TRL has copies of the published templates")
    template = (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer = tiny.tokenizer(re.sub(r"strftime_now\(.*?\)", "'today'", template))
    tokenizer.add_tokens(re.findall(r"<[|｜][^<>'\" ]+>|<\w+\|>", template), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    "name", "qwen3 qwen3_5_think gptoss deepseek_r1_distill glm4moe nemotron_3_nano mistral".split()
)
def test_published_templates(name):
    tokenizer = published(name)
    template = Encoder(tokenizer).template
    for text, answer in zip(generated(tokenizer, CHAT), ("Ann", "So"), strict=True):
        assert re.fullmatch(rf"\s*{answer}<[^<>]+>", template.answer_in(text))


@pytest.mark.parametrize(("name", "end"), [("gptoss", "}<|call|>"), ("gemma4", "<tool_call|><|tool_response>" + END)])
def test_a_call_is_taught_up_to_its_own_end_token_and_without_its_result(name, end):
    call = {"type": "function", "function": {"name": "find", "arguments": {"city": "Rome"}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat = [CHAT[0], calling, {"role": "tool", "content": "sunny", "name": "find"}, CHAT[1]]
    first, second = generated(published(name), chat)
    assert "Rome" in first and first.endswith(end)
    assert "Ann" in second and "sunny" not in first + second


@pytest.mark.parametrize("name", ["gptoss", "qwen3_8"])
def test_a_thought_in_the_content_is_taught_in_the_templates_own_form(name):
    tokenizer = published(name)
    inline = generated(tokenizer, [CHAT[0], CHAT[1] | {"content": "<think>\nHm\n</think>\n\nAnn"}])
    assert inline == generated(tokenizer, [CHAT[0], CHAT[1] | {"reasoning_content": "Hm"}])
    assert inline != generated(tokenizer, CHAT[:2])


def test_a_greeting_that_no_prompt_leads_to_stays_in_the_chat():
    encoder = Encoder(published("qwen3_5_think"))
    (example,) = encoder.chat(Chat([{"role": "assistant", "content": "Hello"}, *CHAT[:2]]))
    (prompt, _), (answer, _) = encoder.decode_runs(example)
    assert "Hello" in prompt and answer.endswith("Ann" + END)


@pytest.mark.parametrize(
    ("name", "reply", "answer"),
    [
        ("leaves the thought to the model", "<think>" + "Hm, Bob? " * 20 + "</think>\n\nAnn" + END, "Ann"),
        ("leaves the thought to the model", "Ann" + END, "Ann"),
        ("leaves the thought to the model", "<think>Ann" + " Hm" * 600, ""),
        ("opens the thought", "Bob?</think>Ann" + END, "Ann"),
        ("opens the thought", "Ann" + " Hm" * 600, ""),
        ("writes a header", f"<|channel|>analysis<|message|>Bob?{HEADER}Ann{END}", "Ann"),
    ],
)
def test_a_reply_is_read_after_its_thought(zoo, monkeypatch, name, reply, answer):
    checkpoint = replace(open_model(zoo.smallest()), given_tokenizer=tiny.tokenizer(TEMPLATES[name][0]))
    subject = Subject.load(checkpoint, torch.float32, False, 1)

    def replies(batches, asked):
        (row,), written = asked.values(), []
        assert len(row.prompt) + row.room <= checkpoint.context
        all(row.takes(written, token) for token in subject.encoder.tokens(reply))
        yield {0: written}

    monkeypatch.setattr("diffattn.inference.subject.replies", replies)
    assert subject.complete([Request(subject.encoder.prompt(CHAT[:1]), 24)])[0].text == answer


@pytest.mark.slow
def test_a_tuned_model_answers_the_users_call_as_it_was_scored(zoo, tmp_path, out):
    source = tiny.save(tiny.random_model("llama", num_hidden_layers=1), tmp_path / "source")
    tiny.tokenizer(TEMPLATES["writes a header"][0]).save_pretrained(source)
    row = {"question": "Who?", "context": "Ann", "answer": "Ann"}
    settings = {"prompt": "{context} {question}", "recipe": "full", "lr": 0.01, "max_steps": 40, "batch_size": 1}
    diffattn.finetune(source, out, data=[row], held_out_examples=0, **settings)
    subject = Subject.load(open_model(out), torch.float32, False, 1)
    tokenizer, chat = subject.encoder.tokenizer, [{"role": "user", "content": "Ann Who?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = tiny.load(out).generate(**inputs, max_new_tokens=40)[0, inputs.input_ids.shape[1] :]
    assert tokenizer.decode(reply) == f"{HEADER}Ann{END}"
    assert subject.complete([Request(subject.encoder.prompt(chat), 24)])[0].text == "Ann"
