"""Questions about passages."""

import re

from diffattn.data.documents import Documents, looks_like_page
from diffattn.data.forms import names
from diffattn.data.forms.answers import answers_of, says_unanswerable
from diffattn.data.forms.cells import decoded
from diffattn.data.forms.choices import Choices
from diffattn.data.forms.exchanges import exchange
from diffattn.data.forms.fields import Faulty, Fields, as_text, truth
from diffattn.data.forms.passages import passages_of
from diffattn.data.records import Chat, Passage, Question, contains_answer

BLANK_ANSWER = "its answer is blank. To teach that a question has none, write [] or set `is_impossible`"


def question(row: Fields, documents: Documents | None) -> Question | Chat:
    asked = row.text(*names.QUESTION).strip()
    if documents is None:
        _refuse_page(row)
    passages = (documents and _pages(row, documents)) or passages_of(row)
    if not passages and row.key("text") and asked not in as_text(row.peek("text"), "text"):
        passages = [Passage(row.text("text").strip(), False)]
    expects_passages = row.has(*names.PASSAGES) or (documents and row.has(*names.PAGE))
    if not passages and not expects_passages:
        return exchange(row)
    if not (passages and asked):
        raise Faulty("its question is empty" if passages else "it has no passage, and would be taught closed-book")

    choices = Choices.of(row)
    says_no_answer = truth(row.peek("is_impossible")) or truth(row.peek("answerable")) is False
    answers = choices.answers(row) if choices else answers_of(row, "\n".join(passage.text for passage in passages))
    asked = "\n\n".join(filter(None, (row.text("instruction"), asked, row.text("input"))))
    if not (answers or says_no_answer):
        _refuse_unread_answer(row, passages)
        if not says_unanswerable(row):
            raise Faulty(BLANK_ANSWER)
    if len(answers) > 1 and not choices:
        row.account.note("only the first of several answers is taught", minor=True)
    if row.key("history", *names.TOOLS):
        raise ValueError("a question about passages cannot have `history` or `tools`. Write the row as `messages`.")

    gold = [passage.gold or len(passages) == 1 for passage in passages]
    if not any(gold):
        gold = [contains_answer(passage.text, answers) for passage in passages]
    if not any(gold):  # an answer in other words may need any of them; an unanswerable question keeps its first
        gold = [bool(answers) or index == 0 for index in range(len(passages))]
    passages = [Passage(passage.text, is_gold, passage.page) for passage, is_gold in zip(passages, gold, strict=True)]
    asked, options = (choices.after(asked), choices.spelled_as(answers)) if choices else (asked, [])
    return Question(asked, passages, answers, row.text(*names.SYSTEM), options)


def _refuse_page(row: Fields) -> None:
    keys = [key for key in ("document", "documents", "article") if looks_like_page(row.peek(key))]
    key = row.key(*keys) if row.key(*names.PASSAGES, "text") else row.key(*names.PAGE)
    if key and truth(row.peek(key)) is None:  # A number is a page of a book, and no file.
        raise ValueError(
            f"`{key}` names a page. Give the folder of the pages as --documents, "
            f"or train without passages by adding --columns {key}="
        )


def _pages(row: Fields, documents: Documents) -> list[Passage]:
    def is_page(value: object) -> bool:
        return isinstance(value, str) and (looks_like_page(value) or documents.knows(value))

    key = row.key(*names.PAGE) or row.key(*(key for key in names.MAYBE_PAGE if is_page(row.peek(key))))
    if key is None:
        return []
    given = decoded(row.take(key))
    wanted = [as_text(name, key) for name in (given if isinstance(given, list) else [given])]
    if len(wanted) == 1 and not documents.knows(wanted[0]):
        wanted = re.split(r"\s*[;,|\n]\s*", wanted[0].strip())
    return [documents.page(name) for name in wanted if name]


def _refuse_unread_answer(row: Fields, passages: list[Passage]) -> None:
    """Its answer may stand under a name that we do not know."""
    has_field = row.has(*names.REPLY)
    for name, value, minor in row.unread():
        if minor or name in ("plausible_answers", "query_type", *names.KNOWN) or "." in name:
            continue
        if not has_field or (isinstance(value, str) and any(value.strip() in passage.text for passage in passages)):
            raise ValueError(
                f"this question has no answer, and `{name}` may be it. Add --columns answer={name} if it is, "
                f"and --columns {name}= if not"
            )
