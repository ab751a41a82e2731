"""The verdict, as a colleague would say it."""

from diffattn.evaluation.comparison import TIE, TOO_FEW
from diffattn.evaluation.results import Difference, Results
from diffattn.evaluation.settings import TEXT, Measure
from diffattn.evaluation.tables import amount, number

_OPENINGS = {
    "better": "Yes.",
    "worse": "No.",
    "perhaps better": "Perhaps.",
    "perhaps worse": "Perhaps not.",
    TIE: "Not measurably.",
    TOO_FEW: "This run cannot tell.",
}


def verdict_in_words(results: Results, ours: str, other: str, found: Difference) -> str:
    key = str(results.plan.measure)
    measure = results.measures[key]
    parts = [_OPENINGS[found.in_words], _side_by_side(results, ours, other, key), _against_chance(found, measure)]
    if found.verdict == TOO_FEW:
        parts.append(_what_would_tell(found, measure.unit))
    if found.is_tentative:
        parts.append("That is one seed, and a second could reverse it.")
    return " ".join(parts)


def judged_by(results: Results) -> str:
    """The measure that decides, what it was taken on, and why it was chosen."""
    plan = results.plan
    if not plan.measure:
        return ""
    measure, task = results.measures[plan.measure], plan.measure.partition(".")[0]
    count = len(next(iter(results.scores(results.arms[0], plan.measure).values())))
    rows = {"qa": plan.scored.qa or "generated", "test": plan.scored.test}.get(task)
    return f"{measure.label}, on {count:,} {measure.unit}{f' ({rows})' if rows else ''}, because {plan.reason}"


def other_differences(results: Results, ours: str, other: str) -> list[str]:
    """Those beside the measure that decides, with the rival or in what was forgotten."""
    plan = results.plan
    deciding_task = str(plan.measure).partition(".")[0]
    pairs = [(other, key) for key in results.measures if key.partition(".")[0] != deciding_task]
    pairs += [(arm.name, TEXT) for arm in plan.arms if arm.role == "source" and arm.name != other]
    sentences = []
    for against, key in pairs:
        finding = results.finding(ours, against)
        found = finding.measures.get(key) if finding else None
        if found and found.difference is not None and found.verdict in ("better", "worse"):
            name, rival, measure = _the(ours), _the(against), results.measures[key]
            means = " against ".join(number(results.means[side][key], measure.style) for side in (ours, against))
            did = f"did {found.verdict} than {rival} in {measure.label}"
            if key == TEXT and not plan.scored.text and results.models[ours].tuned and not plan.arm(ours).size:
                is_source = plan.arm(against).role == "source"
                did = f"forgot {'more' if found.verdict == 'worse' else 'less'} general text than {rival}"
                did = f"predicts general text {found.verdict} than {rival} did" if is_source else did
                means = f"a loss of {means}"
                if against != other:  # Any training makes a model forget.
                    means += f", where {_the(other)} has {number(results.means[other][key], measure.style)}"
            sentences.append(_capital(f"{name} {did}: {means}{', on one seed' if found.is_tentative else ''}."))
    return sentences


def _the(name: str) -> str:
    return f"the {name}" if name in ("retrofit", "control", "source") else name


def _capital(sentence: str) -> str:
    """A model's own name keeps its case."""
    return "The" + sentence[3:] if sentence.startswith("the ") else sentence


def _side_by_side(results: Results, ours: str, other: str, key: str) -> str:
    measure = results.measures[key]
    first, second = (number(results.means[name][key], measure.style) for name in (ours, other))
    says = measure.says or f"scores {{}} in {measure.label}"
    return _capital(f"{_the(ours)} {says.replace('{}', first, 1)} and {_the(other)} {second}.")


def _against_chance(found: Difference, measure: Measure) -> str:
    if found.verdict in ("better", "worse"):
        luck = f"the choice of {measure.unit}" if found.is_tentative else "chance"
        return f"That difference is more than {luck} would explain."
    if not found.interval:
        return f"Too few {measure.unit} differ to tell that from chance."
    words = "That difference is within chance" if found.difference else "They are level"
    largest = amount(max(map(abs, found.interval)), measure.style)
    return f"{words}, and the true gap {'is at most' if found.verdict == TIE else 'could be as wide as'} {largest}."


def _what_would_tell(found: Difference, unit: str) -> str:
    needs = [f"{found.needed_seeds} seeds"] if (found.needed_seeds or 0) > (found.seeds or 0) else []
    if (found.needed or 0) > (found.units or 0):
        needs.append(f"{found.needed:,} {unit} in place of {found.units:,}")
    return f"To tell would take about {' and '.join(needs)}."
