"""The plan of `pretrain`: each arm at each size, with controls of as many parameters."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedConfig

from diffattn.core.families import DIFFLLAMA
from diffattn.data.encoding import Encoder
from diffattn.data.prepared import Prepared
from diffattn.data.preparing import Preparation
from diffattn.data.readers import read_records
from diffattn.data.sources import Sources
from diffattn.devices.hardware import Hardware
from diffattn.errors import DataError, SettingsError
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.planning.arms import (
    CONTROL,
    AskedArm,
    as_begun,
    check_count,
    controls_for,
    distinct,
    earlier_arm,
    given_settings,
    read_arms,
    read_variants,
    standing,
    trials_of,
)
from diffattn.planning.effects import idle_for_data, idle_for_model, refuse_idle
from diffattn.planning.migration.prepared import adopt_prepared
from diffattn.planning.pretrain.configs import Size, read_sizes
from diffattn.planning.pretrain.models import Unborn, equal_models, shape_of
from diffattn.planning.pretrain.recipes import completed, for_pretraining, read_tokens, with_steps
from diffattn.planning.pretrain.vocabulary import (
    DEFAULT_VOCABULARY,
    SAMPLE_CHARS,
    given_tokenizer,
    trained_tokenizer,
    vocabulary_settings,
)
from diffattn.planning.refusals import check_can_run, check_length, check_recipe_fits
from diffattn.planning.resolved import Resolved, Situation
from diffattn.planning.scoring import TASKS, choose_tasks, task_names
from diffattn.planning.tuning import Tuning, described, settings_for_data, share
from diffattn.planning.verdict import measuring_of, with_verdict
from diffattn.runs.fingerprints import digest_of
from diffattn.runs.plan import Arm, Comparison, Data, Origin, Plan, TrainingPlan
from diffattn.runs.store import Step
from diffattn.weights.location import locate
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import SETTINGS, Recipe
from diffattn.weights.side_files import load_tokenizer
from diffattn_settings.commands import Converting, Evaluating, Pretrain

logger = logging.getLogger(__name__)

DATA = "data"  # the folder of its tokens
_KINDS = [*VARIANTS, DIFFLLAMA]
_DEFAULT_VARIANT = "v2"


@dataclass(frozen=True)
class _Sized:
    """An arm at one size."""

    name: str
    asked: AskedArm
    size: Size
    origin: Origin
    earlier: Arm | None
    begun: TrainingPlan | None
    recipe: Recipe


class Pretraining:
    """The arguments, as far as they can be checked without the output."""

    def __init__(self, options: Pretrain) -> None:
        self.options = options
        self.sources = Sources(options)
        self.tokens = read_tokens(options.tokens)
        self.sizes = read_sizes(options.config, options.revision)
        variants = read_variants(options.variant, _KINDS) or [self.sizes[0].variant or _DEFAULT_VARIANT]
        self.asked = [for_pretraining(arm, self.tokens) for arm in read_arms(options, variants, _KINDS, options.recipe)]
        check_count(options, self.asked + self.asked[:1] * options.control, len(self.sizes))
        recipe = self.asked[0].request.recipe
        task_names(measuring_of(options, recipe))
        if not self.sources.training and not options.dry_run:
            raise SettingsError("Pretraining needs --data: a file, a folder or a Hub data set.")
        if not (recipe.held_out_examples or self.sources.held_out):
            raise SettingsError("The report needs held-out data. Give --eval-data, or leave `held_out_examples` out.")
        self.tokenizer, self.tokenizer_digest = given_tokenizer(options, self.sizes[0])

    def resolve(self, situation: Situation) -> Resolved:
        sized = self._sized(situation)
        prepared: dict[str, Prepared] = {}
        folders = [self._prepare(arm, sized, prepared, situation) if situation.run else DATA for arm in sized]
        if prepared:
            idle = [idle_for_data(prepared[folder], bool(self.options.qa)) for folder in folders]
            requests = (arm.asked.request for arm in sized)
            refuse_idle(list(zip(requests, idle, strict=True)), SETTINGS if all(arm.begun for arm in sized) else ())
        tokenizer = load_tokenizer(locate(prepared[DATA].folder), PreTrainedConfig()) if prepared else self.tokenizer
        context = max(arm.recipe.seq_len for arm in sized)
        shapes = {size.name: self._models(size, tokenizer, context) for size in self.sizes}
        arms = [
            self._arm(one, shapes[one.size.name][one.asked.name], folder, prepared.get(folder))
            for one, folder in zip(sized, folders, strict=True)
        ]

        def control_of(arm: Arm) -> Arm:
            changes = shape_of(shapes[str(arm.size)][CONTROL].raw_config) | {"tokens": self.tokens}
            return replace(
                arm, name=self._prefix(str(arm.size)) + CONTROL, role="control", kind=CONTROL, changes=changes
            )

        controls = controls_for(arms, control_of, situation.stored) if self.options.control else {}
        models: dict[str, list[Checkpoint]] = {one.name: [shapes[one.size.name][one.asked.name]] for one in sized}
        models |= {arm.name: [shapes[str(arm.size)][CONTROL]] for arm in controls.values()}
        everyone = sorted([*arms, *distinct(controls.values())], key=lambda arm: list(shapes).index(str(arm.size)))
        comparisons = [Comparison(name, control.name, decides=True) for name, control in controls.items()]
        first, *peers = (arm for arm in everyone if arm.name not in controls)
        comparisons += [Comparison(arm.name, first.name, decides=not controls) for arm in peers]
        data = [self._described(folder, own, sized[folders.index(folder)]) for folder, own in prepared.items()]
        plan = Plan("pretrain", everyone, data, comparisons, data_names=self.sources.short_names)
        if not prepared:
            return Resolved(plan, models)
        held_out = Tuning([arm.trained for arm in arms], data, prepared).held_out([], situation)
        if not (held_out.count or arms[0].trained.saw_held_out):
            raise DataError(
                "No example is left to compare the models on. Give more data, a lower --seq-len, or --eval-data."
            )
        return self._with_tasks(Resolved(plan, models, prepared, held_out, sources=self.sources), situation)

    def _prefix(self, size: str) -> str:
        return f"{size}-" if len(self.sizes) > 1 else ""

    def _models(self, size: Size, tokenizer: Any | None, context: int | None = None) -> dict[str, Unborn]:
        changes = vocabulary_settings(tokenizer, self.options, size)
        if size.location is None and context:  # a named size has no context of its own
            changes["max_position_embeddings"] = context
        kinds = {arm.name: Converting(**arm.conversion) for arm in self.asked}
        kinds |= {CONTROL: Converting(variant=CONTROL)} if self.options.control else {}
        lineage = digest_of([size.digest, self.sources.names])
        models = equal_models(size, kinds, changes)
        return {name: replace(model, lineage=lineage, given_tokenizer=tokenizer) for name, model in models.items()}

    @cached_property
    def _first_shapes(self) -> dict[str, dict[str, Unborn]]:
        """A tokenizer that is yet to be made may turn out smaller."""
        return {size.name: self._models(size, self.tokenizer) for size in self.sizes}

    def _sized(self, situation: Situation) -> list[_Sized]:
        stored, found, idle = situation.stored, [], []
        context = min(model.context for models in self._first_shapes.values() for model in models.values())
        for size in self.sizes:
            origin = Origin(size.name, size.digest, self.tokenizer_digest)
            for asked in self.asked:
                name, model = self._prefix(size.name) + asked.name, self._first_shapes[size.name][asked.name]
                earlier = earlier_arm(stored, name, asked.conversion["variant"])
                begun = standing(earlier, asked, origin, {"tokens": self.tokens}) if earlier else None
                recipe = as_begun(asked, begun)
                if stored.data:  # it may have been prepared on another machine
                    recipe = recipe.filled_in(stored.data[0].defaults | ({"pack_len": None} if recipe.seq_len else {}))
                found.append(_Sized(name, asked, size, origin, earlier, begun, completed(recipe, model, context)))
                idle.append((asked.request, idle_for_model(asked.request, model, self.sources)))
        refuse_idle(idle, SETTINGS if all(arm.begun for arm in found) else ())
        for arm in found:
            model = self._first_shapes[arm.size.name][arm.asked.name]
            check_recipe_fits(arm.recipe, model)
            check_can_run(arm.recipe, model, Hardware.detect())
            check_length((self.tokens or 0) / arm.recipe.seq_len / arm.recipe.batch_size, arm.recipe.batch_size)
        return found

    def _prepare(self, arm: _Sized, sized: list[_Sized], prepared: dict[str, Prepared], situation: Situation) -> str:
        """All the arms get as many tokens as the longest run needs."""
        wanted = [self.tokens or self._tokens_in_steps(other) for other in sized]
        tokens = None if None in wanted else max(filter(None, wanted))
        settings = settings_for_data(arm.recipe, tokens=tokens, vocab_size=self.options.vocab_size)
        workers = arm.recipe.data_workers
        preparation = Preparation(self.sources, lambda _: settings, self._encoder, self.tokenizer_digest, workers, True)
        if situation.run and not prepared:
            run = situation.run
            run.ranks.first(lambda: adopt_prepared(run, DATA, preparation, self.tokenizer))
            known = Step(DATA, {"settings": asdict(settings), "tokenizer": self.tokenizer_digest})
            reasons = run.ranks.first(lambda: run.obsolete([known]).get(DATA))  # before hours of reading
            run.require_overwrite({DATA: reasons} if reasons else {})
        folder = share(prepared, preparation, DATA, situation)
        for report in () if arm.begun else prepared[folder].reports:
            report.refuse_losing_most(settings.seq_len)
        return folder

    @staticmethod
    def _tokens_in_steps(arm: _Sized) -> int | None:
        recipe = arm.recipe
        return recipe.max_steps * recipe.batch_size * recipe.seq_len if "max_steps" in arm.asked.request.given else None

    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer_for_data)

    @cached_property
    def _tokenizer_for_data(self) -> Any:
        if self.tokenizer is not None:
            return self.tokenizer
        reading, size = self.sources.reading, self.options.vocab_size or DEFAULT_VOCABULARY
        records = [(record for _, record in read_records(source, "train", reading)) for source in self.sources.training]
        tokenizer = trained_tokenizer(records, SAMPLE_CHARS // len(records), size, self.asked[0].request.recipe.prompt)
        logger.info("Made a tokenizer of %s tokens from the data.", f"{len(tokenizer):,}")
        return tokenizer

    def _described(self, folder: str, data: Prepared, arm: _Sized) -> Data:
        """It keeps only the defaults that decide the tokens, so a GPU may choose the others."""
        given = arm.asked.request.given
        names = ["batch_size"] * ("max_steps" in given) + ["seq_len", "pack_len"] * ("seq_len" not in given)
        defaults = {name: getattr(arm.recipe, name) for name in names if name not in given}
        return described(folder, data, is_precious=True, defaults=defaults)

    def _arm(self, one: _Sized, model: Unborn, folder: str, data: Prepared | None) -> Arm:
        recipe = with_steps(one.recipe, one.asked, self.tokens, data)
        seeds = range(recipe.seed, recipe.seed + self.options.seeds)
        trials = trials_of(one.name, one.asked.rates or [recipe.lr], seeds, one.earlier)
        keeps = "keep_checkpoints" in one.asked.request.given or bool(one.begun and one.begun.keeps_checkpoints)
        training = TrainingPlan(recipe, frozenset(given_settings(one.asked)), folder, trials, keeps_checkpoints=keeps)
        changes = shape_of(model.raw_config) | {"tokens": self.tokens}
        kind = one.asked.conversion["variant"]
        return Arm(one.name, "retrofit", [one.origin], kind, changes, size=one.size.name, training=training)

    def _with_tasks(self, resolved: Resolved, situation: Situation) -> Resolved:
        """By default, the tasks that fit the length of the training, and `qa` only if there are questions for it."""
        arms = resolved.plan.arms
        models, recipes = [resolved.models[arm.name][0] for arm in arms], [arm.trained.recipe for arm in arms]
        wanted = measuring_of(self.options, recipes[0])
        wanted = replace(wanted, lengths=wanted.lengths or [max(min(recipe.seq_len for recipe in recipes), 16)])
        sequences = ((arm.trained.data, arm.trained.recipe.max_steps * arm.trained.recipe.batch_size) for arm in arms)
        notes = []
        if (passes := max(resolved.data[folder].passes(count) for folder, count in sequences)) > 1.05:
            notes.append(f"The data has fewer tokens than a run takes, so some of it is repeated {passes:.1f} times.")
        if wanted.tasks is None:
            unfit = [name for name in TASKS if name not in ("perplexity", "qa") and not _fits(name, models, wanted)]
            notes += [f"The {name} task is left out, because it does not fit in so few tokens." for name in unfit]
            wanted = replace(
                wanted, tasks=[name for name in TASKS if name not in unfit and (name != "qa" or wanted.qa)]
            )
        resolved = with_verdict(resolved, models, wanted, situation)
        return replace(resolved, suite=replace(resolved.tasks, notes=[*resolved.tasks.notes, *notes]))


def _fits(task: str, models: list[Checkpoint], options: Evaluating) -> bool:
    try:
        choose_tasks(models, replace(options, tasks=["perplexity", task], qa=None, as_is=False, test=None, metric=None))
    except (SettingsError, DataError):
        return False
    return True
