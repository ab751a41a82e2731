"""Chat templates with known faults, and a quick way to see what rows teach."""

import json
import random
from dataclasses import replace
from itertools import count

from diffattn.data.account import Account
from diffattn.data.corpus import build_corpus
from diffattn.data.drafts import CorpusSettings
from diffattn.data.encoding import Encoder
from diffattn.data.forms import Reading
from diffattn.data.readers import read_records
from diffattn_settings.commands import ReadsRows
from tests.support import tiny

SETTINGS = CorpusSettings(4096, "{context}\n{question}", 0, True, 0)
_NUMBERS = count()
WORDS = "the a key door shed garden opens hides under behind red old and is in".split()


def writing(turn="{{ m.content }}", before="", turns="messages", opening=""):
    return (
        f"{before}{{% for m in {turns} %}}<|im_start|>{{{{ m.role }}}}\n{turn}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


def calling(arguments):
    call = "<call>{{ c.function.name }} " + arguments + "</call>"
    return "{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"


TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = calling("{{ c.function.arguments | tojson }}")
THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
ALTERNATES = (
    "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}{% endfor %}"
)
TEMPLATES = {
    "plain": writing(),
    "none": None,
    "whole": writing(THINKS + CALLS, TOOLS),
    "thinking key": writing("{{ m.thinking or '' }}" + CALLS, TOOLS),
    "alternating": writing(THINKS + CALLS, ALTERNATES),
    "pairs": writing(calling("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}")),
    "pastes": writing(calling("{{ '' + c.function.arguments }}")),
    "prints": writing(calling("{{ c.function.arguments }}")),
    "no arguments": writing(calling("")),
    "no system": writing(CALLS, turns="messages if m.role != 'system'"),
    "no results": writing(CALLS, turns="messages if m.role != 'tool'"),
    "strips thoughts": writing("{{ m.content.rpartition('</think>')[2] }}"),
    "opens a thought": writing(opening="<think>\n"),
}


class Lesson:
    """What a file or some rows teach. Each example is text, with its supervised parts in ⟦ ⟧."""

    def __init__(self, folder, source, template="whole", columns=None, documents=None, encoding=None, **settings):
        if not isinstance(source, str | type(folder)):
            path = folder / f"{next(_NUMBERS)}.jsonl"
            path.write_text("\n".join(map(json.dumps, source)))
            source = path
        encoder = Encoder(tiny.tokenizer(TEMPLATES[template]))
        account = Account()
        reading = Reading.of(ReadsRows(columns=columns, documents=documents, encoding=encoding))
        records = read_records(str(source), "train", reading, account)
        settings = replace(SETTINGS, documents=reading.documents, pack=False, **settings)
        place = folder / f"corpus{next(_NUMBERS)}"
        corpus = build_corpus("data", records, encoder, settings, place, 0, account=account)
        runs = [encoder.decode_runs(example) for example in corpus.train.examples()]
        self.report = corpus.report
        self.notes = "\n".join(line for _, line in account.lines("data")).replace(str(folder), "")
        self.examples = ["".join(f"⟦{text}⟧" if taught else text for text, taught in example) for example in runs]
        self.taught = [text.removesuffix("<|im_end|>") for example in runs for text, taught in example if taught]


def write_text(path, words, seed=0):
    rng = random.Random(seed)
    path.write_text("\n".join(" ".join(rng.choices(WORDS, k=10)) + "." for _ in range(words // 10)))
    return path
