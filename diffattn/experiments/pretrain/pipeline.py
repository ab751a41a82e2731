"""Pretraining from end to end: check the call, prepare the data once, and train from random weights."""

import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from diffattn.core.interface import takes_recipe
from diffattn.data.forms import Reading
from diffattn.devices.hardware import Hardware
from diffattn.devices.ranks import Ranks
from diffattn.errors import DataError, SettingsError
from diffattn.evaluation.planning import TASKS, EvaluationPlan, plan_evaluation, task_names
from diffattn.evaluation.results import Results
from diffattn.evaluation.tables import HasResults
from diffattn.experiments.experiment import Arm, Experiment, Trial, measuring_of, output_of, plan_verdict
from diffattn.experiments.pretrain.models import write_start
from diffattn.experiments.pretrain.planning import PretrainingPlan, plan_pretraining, read_recipe
from diffattn.experiments.pretrain.prepared import Prepared, names_digest, records_of, write_prepared
from diffattn.experiments.pretrain.vocabulary import DEFAULT_VOCABULARY, SAMPLE_CHARS, trained_tokenizer
from diffattn.experiments.trials import REPORT, Trials
from diffattn.finetuning.effects import Effects
from diffattn.finetuning.inputs import log_inputs, prepare_inputs, split_weights
from diffattn.finetuning.planning import data_names, data_of
from diffattn.finetuning.refusals import check_length
from diffattn.finetuning.sizing import disk_needed
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.disk import require_space
from diffattn.runs.fingerprints import call_of
from diffattn.runs.state import precious_work, saved_step
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Pretrain

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainResult(HasResults):
    output: Path
    results: Results  # without training, only `arms` with their sizes and costs
    # The rest is empty after `dry_run` or `prepare_only`.
    report: Path | None = None
    verdicts: list[str] = field(default_factory=list)
    next_step: str = ""
    model: Path | None = None  # the first variant at the last size, with its best rate and the first seed
    commit_url: str | None = None


@takes_recipe(Pretrain)
def pretrain(options: Pretrain) -> PretrainResult:
    """Train models from random weights, and write them and `report/` in `output`.

    The same call again goes on where the last one stopped.
    """
    request = read_recipe(options)
    output = output_of(options)
    task_names(measuring_of(options, request.recipe))
    if options.dry_run:
        return PretrainResult(output.path, _costs(plan_pretraining(options, request, {})))

    own = ("config", "tokens", "variant", "control", "seeds", "lr", "tokenizer")
    call = call_of(request.recipe.outcome_settings(), [str(getattr(options, key)) for key in own], *data_names(options))
    ranks = Ranks.join()
    with Run.locked(output, ranks, call) as run:
        plan = plan_pretraining(options, request, run.defaults())
        arms = plan.arms(plan.tokenizer)
        data_step, steps = ranks.first(lambda: plan.steps(arms, run))
        if options.prepare_only and set(precious_work(output.path)) - {data_step.name}:
            raise SettingsError(
                f"Training has begun in {output.path}. Leave out --prepare-only, or choose another folder."
            )
        shipped = arms[-len(plan.names)]
        destination = ranks.first(lambda: prepare_push(options, shipped.model))
        with run.doing([data_step, *map(_start_of, steps.values()), *steps.values(), REPORT]) as run:
            if not run.is_done(data_step, may_reuse=False):  # its inputs have only a glance at the data
                ranks.first(lambda: _prepare(plan, run, data_step))
            data = Prepared(run.folder(data_step))
            ranks.first(data.require_whole)
            if options.prepare_only:
                return PretrainResult(output.path, _costs(plan))
            trials = _trials(plan, data, steps, run)
            found = trials.conduct({"model": ", ".join(size.name for size in plan.sizes)})
    model = run.final_folder(trials.best(shipped))
    verdicts = [*found.verdicts, *(scaling["verdict"] for scaling in found.results["scaling"])]
    url = ranks.first(lambda: finish_push(model, destination))
    return PretrainResult(output.path, found.results, found.report, verdicts, found.next_step, model, url)


def _trials(plan: PretrainingPlan, data: Prepared, steps: dict[Trial, Step], run: Run) -> Trials:
    recipe, inputs = plan.recipe, data.inputs
    tokens = [[report.fingerprint for report in inputs.reports], inputs.weights]
    steps = {trial: step.with_inputs(tokens=tokens) for trial, step in steps.items()}
    sequences = plan.tokens / inputs.tokens_per_sequence if plan.tokens else recipe.epochs * sum(map(len, inputs.train))
    max_steps = recipe.max_steps or max(int(sequences / recipe.batch_size), 1)
    check_length(max_steps, recipe.batch_size)
    arms = plan.arms(data.tokenizer, max_steps)

    def start(arm: Arm, trial: Trial) -> Checkpoint:
        step = _start_of(steps[trial])
        if not run.is_done(step):  # it is kept, since another machine may draw other numbers from the same seed
            run.ranks.first(lambda: require_space(run.root, disk_needed(arm.model, arm.recipe, Hardware.detect())))
            run.ranks.first(lambda: write_start(arm.model, trial[2], data.folder, run, step))
        return open_model(run.folder(step))

    def clean_up(step: Step) -> None:
        """The checkpoints and the start take seven times the model's own space. Those that were asked for stay."""
        if step.defaults["keep_checkpoints"] == saved_step(run.folder(step))["defaults"].get("keep_checkpoints") == 0:
            run.remove(step, only_progress=True)
            run.remove(_start_of(step))

    experiment = Experiment(plan.options, arms, inputs, _plan_tasks(plan.options, arms, data))
    return Trials(experiment, run, steps, start, clean_up=clean_up)


def _start_of(step: Step) -> Step:
    return Step(f"{step.name}.start", step.inputs, is_precious=False)


def _costs(plan: PretrainingPlan) -> Results:
    recipe = plan.recipe
    tokens = plan.tokens or (recipe.max_steps and recipe.max_steps * recipe.batch_size * recipe.seq_len)
    return {"arms": [arm.described(tokens, recipe.seq_len) for arm in plan.arms(plan.tokenizer)]}


def _plan_tasks(options: Pretrain, arms: list[Arm], data: Prepared) -> EvaluationPlan:
    """By default, the tasks that fit the length of the training, and `qa` only if there are questions for it."""
    models, recipe = [arm.model for arm in arms], arms[0].recipe
    wanted = measuring_of(options, recipe)
    wanted = replace(wanted, lengths=wanted.lengths or [max(recipe.seq_len, 16)])
    notes = []
    if (passes := data.passes(recipe.max_steps * recipe.batch_size)) > 1.05:
        notes.append(f"The data has fewer tokens than a run takes, so some of it is repeated {passes:.1f} times.")
    if wanted.tasks is None:
        tasks = ["perplexity"] if wanted.qa is None else ["perplexity", "qa"]
        for name in (name for name in TASKS if name not in ("perplexity", "qa")):
            try:
                plan_evaluation(models, replace(wanted, tasks=["perplexity", name], qa=None, as_is=False))
                tasks.append(name)
            except (SettingsError, DataError):
                notes.append(f"The {name} task is left out, because it does not fit in so few tokens.")
        wanted = replace(wanted, tasks=tasks)
    plan = plan_verdict(models, wanted, data.inputs, [data.test])
    plan.note(*notes)
    return plan


def _prepare(plan: PretrainingPlan, run: Run, step: Step) -> None:
    options, recipe, tokenizer = plan.options, plan.recipe, plan.tokenizer
    if tokenizer is None:
        sources = [records_of(source, options) for source in split_weights(data_of(options)[0])[0]]
        size = options.vocab_size or DEFAULT_VOCABULARY
        tokenizer = trained_tokenizer(sources, SAMPLE_CHARS // len(sources), size, recipe.prompt)
        logger.info("Made a tokenizer of %s tokens from the data.", f"{len(tokenizer):,}")
    model = plan.models(plan.sizes[0], tokenizer)[plan.names[0]]
    reading = Reading.of(options)
    wanted = plan.tokens or (recipe.max_steps or math.inf) * recipe.batch_size * recipe.seq_len
    inputs = prepare_inputs(*data_of(options), model, recipe, run.scratch, reading, wanted, keeps=True)
    inputs.refuse_losing_most(recipe.seq_len)
    if not options.qa:
        reading.check_all_was_used()
    Effects(plan.request, resumed=False).check_data(inputs, prompt_is_used_later=bool(options.qa))
    log_inputs(inputs, recipe)
    with run.writing(step, {"names": names_digest(options)}) as folder:
        write_prepared(inputs, tokenizer, recipe, folder)
