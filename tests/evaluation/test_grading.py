"""A right answer scores fully in any script, a wrong number never does, and plain English is graded as SQuAD does."""

import random
import re
import string
import unicodedata

import pytest

from diffattn.evaluation.grading import graded

FULL = {"exact_match": 1, "f1": 1}
# For each script, some of its letters, its zero and its punctuation around an answer.
SCRIPTS = {
    "latin": ("bcdéßñøİ", "0", "“{}.”"),
    "greek": ("αβγδάσ", "0", "«{}»;"),
    "cyrillic": ("бвгдёйя", "0", "„{}“…"),
    "arabic": ("ابتثجحخ", "٠", "{}؟،"),
    "hebrew": ("אבגדהו", "0", "{}׃"),
    "devanagari": ("कखगघचछ", "०", "{}।"),
    "thai": ("กขคงจฉ", "๐", "({})"),
    "han": ("南山大学地图", "０", "「{}」。"),
    "kana": ("あいうカキガ", "0", "『{}』、"),
    "hangul": ("서울대학교역", "0", "{}!"),
    "ethiopic": ("ሀለሐመሠረ", "0", "{}።"),
}


def in_digits(number, zero):
    return "".join(chr(ord(zero) + int(c)) if c.isdecimal() else c for c in number)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_right_answer_scores_fully_and_another_does_not(script):
    (letters, _, around), rng = SCRIPTS[script], random.Random(0)
    for _ in range(100):
        answer = " ".join("".join(rng.choices(letters[:-1], k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3)))
        reply = unicodedata.normalize(rng.choice(["NFC", "NFD"]), around.format(answer + rng.choice(["", "\u200b"])))
        assert graded(f" {reply} ", [answer]) == FULL, (reply, answer)
        assert graded(letters[-1] * 7, [answer])["f1"] == graded("", [answer])["f1"] == 0
        assert graded(reply[:1] + letters[-1] + reply[1:], [answer])["exact_match"] == 0


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_change_of_a_numbers_value_scores_fully(script):
    (letters, zero, around), rng = SCRIPTS[script], random.Random(0)
    for _ in range(200):
        digits = "".join(rng.choices("123456789", k=rng.randint(2, 7)))
        cuts = [digits[:at] + mark + digits[at:] for at in range(1, len(digits)) for mark in "./:-"]
        values = [digits, f".{digits}", f"{digits}0", f"{digits[:-1]},{digits[-1]}", f"{digits}²", f"{digits}2", *cuts]
        values += [f"{digits}e-5", f"{digits}e5", f"{digits}½", f"{digits}1/2"]
        right, wrong = rng.sample([sign + value for value in values for sign in ("", "-")], 2)
        before = rng.choice(["", f"{letters} ", *[letters] * (script in ("han", "thai", "kana"))])
        right_reply, wrong_reply = (around.format(before + in_digits(number, zero)) for number in (right, wrong))
        assert graded(right_reply.replace("-", "\N{MINUS SIGN}"), [before + right]) == FULL, (right_reply, right)
        assert max(graded(wrong_reply, [before + right]).values()) < 1, (wrong_reply, right)


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ("1,234,567.50", "1234567.5", True),
        ("+7", "7", True),
        (".5", "0.5", True),
        ("-$5", "-5", True),
        ("$-5", "5", False),
        ("1.000", "1", False),
        ("<5", ">5", False),
        ("C++", "C", False),
        ("(a).", "A", True),
        ("the", "A", False),
        ("", "A", False),
        ("?", "!", False),
        ("👍", "👎", False),
        ("STRASSE", "Straße", True),
        ("COVID-19", "covid19", True),
        ("1990–91", "1990-91", True),
    ],
)
def test_spellings(reply, answer, is_right):
    assert graded(reply, [answer])["exact_match"] == is_right


def test_a_nearly_right_answer_without_spaces_scores_nearly_fully():
    assert graded("南山大学地图中", ["南山大学地图中心"])["f1"] == pytest.approx(14 / 15)


def by_squads_rule(reply, answer):
    """As Rajpurkar et al. (2016) describe it."""
    bare = ("".join(c for c in text.lower() if c not in string.punctuation) for text in (reply, answer))
    said, right = (re.sub(r"\b(a|an|the)\b", " ", text).split() for text in bare)
    shared = sum(min(said.count(word), right.count(word)) for word in set(said))
    return {"exact_match": said == right, "f1": 2 * shared / (len(said) + len(right))}


def test_ordinary_english_is_graded_as_squad_does():
    rng = random.Random(0)
    parts = 'the a an The Paris, U.S. don\'t (river) "Ada" well-known 1990 1,000 $5 50% 3rd 1990s Röntgen. R&B'.split()
    for _ in range(2000):
        reply, answer = (" ".join([*rng.choices(parts, k=rng.randint(0, 3)), rng.choice(parts[4:])]) for _ in "ra")
        assert graded(reply, [answer]) == by_squads_rule(reply, answer), (reply, answer)
