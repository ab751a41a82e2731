"""Retrieval examples that need no data set: one fact to find among others like it."""

import random
from collections.abc import Iterator
from itertools import product

from diffattn.data.records import Passage, Question

_FIRST_NAMES = "Ada Bruno Chen Dara Emil Farah Goran Hana Idris Jonas Kavya Lena Mateo Nadia Omar Priya".split()
_LAST_NAMES = "Abara Berg Costa Dahl Eze Frey Gill Holm Iqbal Juhl Kato Lund Mora Novak Osei Pratt".split()
_TOWNS = "Lisbon Oslo Quito Hanoi Accra Perth Turin Osaka Cusco Tunis Leeds Porto Dakar Split Ghent Malmo".split()
_TRADES = "baker welder nurse pilot tailor chemist florist plumber teacher sailor dentist printer".split()
# (fact, question, possible values)
_KINDS = (
    ("{who} rents locker number {value}.", "Which locker does {who} rent?", [str(n) for n in range(100, 1000)]),
    ("{who} was born in {value}.", "Where was {who} born?", _TOWNS),
    ("{who} works as a {value}.", "What does {who} work as?", _TRADES),
    ("{who} joined the club in {value}.", "When did {who} join the club?", [str(n) for n in range(1950, 2020)]),
    ("The parcel for {who} was sent to {value}.", "Where was the parcel for {who} sent?", _TOWNS),
)
_TOKENS_PER_FACT = 13
_MOST_FACTS = 200


def generated_questions(count: int, seq_len: int, seed: int) -> Iterator[Question]:
    """Make up questions. Each draws on only a few names, so most distractors differ from the fact in one word."""
    rng = random.Random(seed)
    most = min(max((seq_len - 80) // _TOKENS_PER_FACT, 4), _MOST_FACTS)
    for _ in range(count):
        size = rng.randint(max(most // 3, 3), most)
        names = 2 + int(size**0.5 / 2)
        people = list(map(" ".join, product(rng.sample(_FIRST_NAMES, names), rng.sample(_LAST_NAMES, names))))
        facts = rng.sample([(who, kind) for who in people for kind in _KINDS], size)
        values = [rng.choice(kind[2]) for _, kind in facts]
        asked = rng.randrange(size)
        passages = [
            Passage(kind[0].format(who=who, value=value), gold=index == asked)
            for index, ((who, kind), value) in enumerate(zip(facts, values, strict=True))
        ]
        who, kind = facts[asked]
        yield Question(kind[1].format(who=who), passages, [values[asked]])
