"""Grades a reply against the right answers, as SQuAD does, but in any script and with numbers kept whole."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

# These scripts join their words, or their words' endings, so each of their letters counts as a word.
_UNSPACED = r"[\p{Line_Break=Complex_Context}\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Tibetan}\p{Yi}]"
_OWN_WORD = regex.compile(rf"(?={_UNSPACED})\X|(?![~|])\p{{Math_Symbol}}")
_SPELLINGS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{FRACTION SLASH}": "/", "٫": ".", "٬": ",", "፡": " "})
_NUMBER = regex.compile(r"\d+(?:[.,]\d+)*")
_GROUPED = regex.compile(r"[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d+)?")
_DECIMAL = regex.compile(r"(?![1-9]\d{0,2}\.\d{3}$)\d+\.\d+")  # In much of Europe, 1.000 is a thousand.
_IN_A_NUMBER = r"(?<![\w)\]%-])-(?=\p{N})|(?<=\de)-(?=\d)|(?<=\p{N})[\p{P}^]+(?=\p{N})"
_PUNCTUATION = regex.compile(rf"(?:{_IN_A_NUMBER})(*SKIP)(*FAIL)|[\p{{P}}\p{{Currency_Symbol}}\p{{Sk}}~|]")
_ARTICLES = ("a", "an", "the")


def words(text: str) -> list[str]:
    """Without case, punctuation or English articles, unless those are all that the text has."""
    plain = _OWN_WORD.sub(r" \g<0> ", _with_plain_numbers(_in_one_spelling(text)))
    plain = regex.sub(r"(?<!\w\s*)\+ (?=\d)|(?<=-)\p{Currency_Symbol}", "", plain)
    bare = _PUNCTUATION.sub("", plain).split()
    return [word for word in bare if word not in _ARTICLES] or bare or plain.split()


def _in_one_spelling(text: str) -> str:
    """Powers and fractions stay as they are, since NFKC would make 102 of 10²."""
    text = regex.sub(r"\P{Other_Number}+", lambda part: unicodedata.normalize("NFKC", part[0]), text)
    text = regex.sub(r"\p{Default_Ignorable_Code_Point}", "", text.casefold().translate(_SPELLINGS))
    return regex.sub(r"\p{Dash}", "-", text)


def _with_plain_numbers(text: str) -> str:
    def plain(number: regex.Match[str]) -> str:
        digits = number[0].replace(",", "") if _GROUPED.fullmatch(number[0]) else number[0]
        return digits.rstrip("0").rstrip(".") if _DECIMAL.fullmatch(digits) else digits

    text = regex.sub(r"(?![0-9])\d", lambda digit: str(unicodedata.decimal(digit[0], digit[0])), text)
    return _NUMBER.sub(plain, regex.sub(r"(?<![\p{Cased}\d.])\.(?=\d)", "0.", text))


def graded(reply: str, answers: Sequence[str]) -> dict[str, float]:
    """Against the answer that suits it best."""
    said, right = words(reply), list(map(words, answers))

    def f1(answer: list[str]) -> float:
        shared = sum((Counter(said) & Counter(answer)).values())
        return 2 * shared / (len(said) + len(answer)) if said or answer else 1.0

    return {"exact_match": float(said in right), "f1": max(map(f1, right))}


def is_within(part: str, whole: str) -> bool:
    return f" {' '.join(words(part))} " in f" {' '.join(words(whole))} "
