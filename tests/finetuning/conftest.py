import json

import pytest

from tests.support.processes import cli


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Of uneven lengths, with an answer that can be learned."""
    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    turns = [(f"Count to {n}." + " Please." * (n % 4), "123456789"[: 1 + n % 9]) for n in range(60)]
    rows = [{"messages": [{"role": "user", "content": u}, {"role": "assistant", "content": a}]} for u, a in turns]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def arguments(zoo, chats):
    """The command line of a short run. Later flags beat earlier ones."""

    def build(output, *flags, model=None):
        usual = ["--data", chats, "--max-steps", 4, "--seq-len", 96, "--batch-size", 4, "--lr", 3e-3]
        whole_batches = [] if "--batch-size" in flags else ["--micro-batch-size", 4]  # which is quicker
        return ["finetune", model or zoo.perturbed(), output, *usual, *whole_batches, *flags]

    return build


@pytest.fixture
def tune(arguments, tmp_path):
    def run(name, *flags, model=None):
        cli(*arguments(tmp_path / name, *flags, model=model))
        return tmp_path / name

    return run
