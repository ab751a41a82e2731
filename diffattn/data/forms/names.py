"""The names under which data sets keep each part of a row. Of several that are filled, the first is used."""

CHAT = ("messages", "conversations", "conversation")
QUESTION = ("question", "query")
PROMPT = ("prompt", "question", "query", "input")
ANSWERS = ("answers", "answer")
REPLY = ("completion", "output", "response", "answer", "answers", "target")
CHOSEN = ("chosen", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_response", "response_rejected")
SYSTEM = ("system", "system_prompt")
THOUGHT = ("reasoning_content", "thinking", "reasoning")
TOOLS = ("tools", "functions")
CHOICES = ("choices", "options", "endings")
POSITIVE = ("positive_ctxs", "positive_passages")
NEGATIVE = ("hard_negative_ctxs", "negative_ctxs", "negative_passages")
UNSORTED = tuple("passages contexts ctxs documents context passage paragraphs paragraph document article".split())
PASSAGES = UNSORTED + POSITIVE
PAGE = ("page", "pages", "file", "filename", "file_name", "doc")
# These name a page only when there are documents, and only if there is such a page.
MAYBE_PAGE = ("document", "documents", "path", "source", "article", "title")
# A row, a turn or an answer is bad if one of the first is false or zero, or one of the second is true.
GOOD = tuple(
    "weight label kto_tag train training loss loss_mask chosen selected is_selected correct is_correct accepted "
    "is_accepted desirable preferred".split()
)
BAD = ("rejected", "is_rejected", "masked")

CONTENT = frozenset(
    (*CHAT, *PROMPT, *REPLY, *CHOSEN, *SYSTEM, *TOOLS, *CHOICES, *PASSAGES, *NEGATIVE, "instruction", "history")
)
KNOWN = CONTENT | {*REJECTED, *THOUGHT, *PAGE, *GOOD, *BAD, "text", "answer_aliases", "answerable", "is_impossible"}
