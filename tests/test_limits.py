"""Input past a stated limit gets a short refusal, from every command that reads it."""

import json
import shutil

import pytest

from diffattn import DataError
from diffattn.core.limits import MAX_NESTING
from diffattn.data.forms.turns import MAX_TURNS
from diffattn.data.readers import read_records
from tests.support.bad_input import ALIAS_BOMB, nested
from tests.support.processes import cli, cli_error

TURN = '{"role": "user", "content": "a"}'
DEEP_ROWS = {
    "wrappers": lambda n: nested(n, '{"data": [', '{"text": "a"}', "]}"),
    "answers": lambda n: '{"question": "q", "context": "c", "answers": ' + nested(n, "[", '"c"', "]") + "}",
    "answers as text": lambda n: json.dumps({"question": "q", "context": "c", "answers": nested(n, "[", '"c"', "]")}),
    "tools": lambda n: f'{{"messages": [{TURN}], "tools": [{nested(n)}]}}',
}


@pytest.mark.parametrize("row", DEEP_ROWS)
def test_deeply_nested_rows(tmp_path, row):
    path = tmp_path / "a.jsonl"
    path.write_text(DEEP_ROWS[row](MAX_NESTING // 2 - 1))
    assert len(list(read_records(str(path)))) == 1
    for levels in (MAX_NESTING + 1, 450, 900, 100_000):  # Python's parser takes some that its other code cannot
        path.write_text(DEEP_ROWS[row](levels))
        with pytest.raises(DataError, match=r"a\.jsonl, line 1: .*limit is 100 levels"):
            list(read_records(str(path)))


@pytest.mark.parametrize("levels", [450, 100_000])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json", "diffattn.json"])
def test_deeply_nested_files_of_a_model(zoo, tmp_path, out, name, levels):
    path = shutil.copytree(zoo.smallest_converted(), tmp_path / "model") / name
    path.write_text(path.read_text().replace("{", f'{{"deep": {nested(levels)},', 1))
    for command in (["finetune", path.parent, out], ["evaluate", path.parent, "--out", out]):
        message = cli_error(*command)
        assert name in message and "nested too deeply" in message


def test_a_card_of_nested_aliases(source, out, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "writer")
    (source / "README.md").write_text(f"---\n{ALIAS_BOMB}license: *a30\n---\n")
    assert "add its licence to the new card yourself" in cli("convert", source, out)
    assert "aliases written out" in cli_error("push", source, "acme/model")


def test_a_chat_of_too_many_turns(tmp_path):
    (tmp_path / "a.jsonl").write_text(f"[{', '.join([TURN] * (MAX_TURNS + 1))}]")
    with pytest.raises(DataError, match="line 1: a chat may have at most 20,000 turns"):
        list(read_records(str(tmp_path / "a.jsonl")))
