"""What a model is asked to write, and how much of that is read."""

from collections.abc import Sequence
from dataclasses import dataclass

from diffattn.data.encoding import Encoder

ANSWER_TOKENS = 24  # the least room for a reply


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    limit: int  # the most tokens in the answer. A model that may think gets room for that too.
    lines: int | None = None  # the most that are read, since a base model writes on after its answer

    def size(self, encoder: Encoder) -> int:
        return len(self.prompt) + len(encoder.tokens(encoder.template.opening.strip(" "))) + self.limit


@dataclass(frozen=True)
class Reply:
    text: str
    cut: str = ""  # `tokens` or `lines`, unless it ended by itself


def lines_in(text: str) -> list[str]:
    return [line for line in text.strip().split("\n") if line.strip()]


def request_for(prompt: list[int], answers: Sequence[str], encoder: Encoder) -> Request:
    """The reply may have as many lines as a right answer, and about one and a half times its tokens."""
    longest = max((len(encoder.tokens(answer)) for answer in answers), default=0)
    lines = max([1, *map(len, map(lines_in, answers))])
    return Request(prompt, max(ANSWER_TOKENS, longest + longest // 2 + 4), lines)


def _answer_in(generated: list[int], encoder: Encoder) -> list[int]:
    if encoder.template.end_of_opening is None:
        return generated
    return encoder.tokens(encoder.template.answer_in(encoder.tokenizer.decode(generated)))


def _has_all_lines(text: str, request: Request) -> bool:
    return request.lines is not None and len(lines_in(text.rpartition("\n")[0])) >= request.lines


def is_read_whole(generated: list[int], request: Request, encoder: Encoder) -> bool:
    """Whether more tokens would change nothing that is read. It looks only now and then, since a thought is long."""
    if len(generated) % 32 and "\n" not in encoder.decode(generated[-1:]):
        return False
    answer = _answer_in(generated, encoder)
    return len(answer) > request.limit or _has_all_lines(encoder.decode(answer), request)


def reply_in(generated: list[int], has_ended: bool, request: Request, encoder: Encoder) -> Reply:
    """`generated` stops before the end of the turn."""
    answer = _answer_in(generated, encoder)
    text = encoder.tokenizer.decode(answer[: request.limit], skip_special_tokens=True)
    cut = "" if has_ended and len(answer) < request.limit else "tokens"
    if request.lines is None:
        return Reply(text.strip(), cut)
    return Reply("\n".join(lines_in(text)[: request.lines]), "lines" if _has_all_lines(text, request) else cut)


def note_on(replies: Sequence[Reply]) -> str | None:
    by_tokens, by_lines = (sum(reply.cut == kind for reply in replies) for kind in ("tokens", "lines"))
    note = (
        f"Of {len(replies)} replies, {by_tokens} were cut at their limit of tokens, and {by_lines} were "
        "read only for as many lines as the right answer has."
    )
    return note if by_tokens or by_lines else None
