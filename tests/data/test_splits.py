"""A folder's test split is never trained on."""

from pathlib import Path

import pytest

from diffattn import DataError
from diffattn.data.account import Account
from diffattn.data.files import data_files
from diffattn.data.splits import split_of


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text('{"text": "a"}')
    return root


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "validation.jsonl", "test.jsonl", "all.jsonl"],
        ["my_training-0.jsonl", "my_training-1.jsonl", "nq-dev.jsonl", "val2.jsonl", "x.eval.jsonl", "contest.jsonl"],
        ["train/a.jsonl", "train/unit-test.jsonl", "valid/a.jsonl", "b_testing/a.jsonl"],
        [f"data/{split}-00000-of-00001.jsonl" for split in ("train", "validation", "test")],
    ],
)
def test_splits_are_those_that_datasets_finds(tmp_path, names):
    found = pytest.importorskip("datasets.data_files")
    base = str(folder_of(tmp_path, *names))
    expected = found.DataFilesDict.from_patterns(found.get_data_patterns(base), base_path=base)
    assert len(expected) == 3
    for split, files in expected.items():
        assert data_files(tmp_path, str(split)) == sorted(set(map(Path, files)))


@pytest.mark.parametrize(
    ("names", "purpose", "chosen"),
    [
        (["a.md", "training.md"], "train", ["a.md", "training.md"]),
        (
            ["a.md", "b.md", "blood-test.md", "c.md", "dog-training.md"],
            "train",
            ["a.md", "b.md", "c.md", "dog-training.md"],
        ),
        (["a.jsonl", "Test.jsonl"], "train", ["a.jsonl"]),
        (["train.jsonl", "test.jsonl"], "validation", ["test.jsonl"]),
        (["train.jsonl", "dev.jsonl"], "test", ["dev.jsonl"]),
        (["a.jsonl", "b.jsonl"], "test", ["a.jsonl", "b.jsonl"]),
    ],
)
def test_what_is_left_out_is_named(tmp_path, names, purpose, chosen):
    account = Account()
    assert [file.name for file in data_files(folder_of(tmp_path / "test", *names), purpose, account)] == chosen
    assert all((name in str(account.lines("data"))) == (name not in chosen) for name in names)


def test_a_folder_without_the_split_is_refused_and_a_named_file_is_not(tmp_path):
    with pytest.raises(DataError, match="give the file itself"):
        data_files(folder_of(tmp_path, "test.jsonl"), "train")
    assert data_files(tmp_path / "test.jsonl", "train") == [tmp_path / "test.jsonl"]
    assert split_of(Path("train_test.csv")) == "test"
