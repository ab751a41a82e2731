"""An experiment in a real tracker, and callbacks of the user's own."""

import pytest
from transformers import TrainerCallback

import diffattn

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"Ticket {n}.", "completion": "abc"[n % 3]} for n in range(150)]
QUICK = {"data": ROWS, "max_steps": 2, "batch_size": 1, "seq_len": 64}


def test_each_training_is_a_run_of_one_group_and_so_is_the_verdict(zoo, out):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = QUICK | {"control": True, "seeds": 2, "metric": "choice", "tasks": [], "report_to": "tensorboard"}
    result = diffattn.retrofit(zoo.smallest(), out, **options)
    runs = {path.name: events.EventAccumulator(str(path)).Reload() for path in (out / "tensorboard").iterdir()}
    verdict = runs.pop("verdict")
    assert runs.keys() == {f"{arm}-seed{seed}" for arm in ("retrofit", "control") for seed in (0, 1)}
    for name, run in runs.items():
        tags = run.Tags()["scalars"]
        assert "train/loss" in tags and any("lambda" in tag for tag in tags) == name.startswith("retrofit")
    for arm in ("source", "retrofit", "control"):
        means = result.results["means"][arm]
        assert verdict.Scalars(f"eval/{arm}/held_out.loss")[0].value == pytest.approx(means["held_out.loss"])
    (text,) = verdict.Tensors("eval/verdict/text_summary")[0].tensor_proto.string_val
    assert text.decode() == result.results["advice"]["answer"]

    files = sorted((out / "tensorboard").rglob("*"))
    diffattn.retrofit(zoo.smallest(), out, **options)
    assert sorted((out / "tensorboard").rglob("*")) == files


@pytest.mark.parametrize("tracker", ["nowhere", "dvclive"])
@pytest.mark.parametrize("command", [diffattn.finetune, diffattn.retrofit, diffattn.pretrain])
def test_a_tracker_that_cannot_start_is_refused_before_the_data_is_read(zoo, out, tmp_path, command, tracker):
    (tmp_path / "rows.jsonl").write_text("not JSON")
    with pytest.raises(diffattn.SettingsError, match=f"Cannot report to {tracker}"):
        command(zoo.smallest(), out, data=tmp_path / "rows.jsonl", report_to=tracker)
    assert not out.exists()


def test_finetune_takes_callbacks(zoo, out):
    class Counting(TrainerCallback):
        def on_step_end(self, args, state, control, **unused):
            steps.append(state.global_step)

    steps = []
    diffattn.finetune(zoo.smallest_converted(), out, callbacks=[Counting()], **QUICK)
    assert steps == [1, 2]
