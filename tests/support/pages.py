"""Reads the code and the headings of a page of the manual."""

import re
import shlex

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell_lines(block):
    lines = block.replace("\\\n", " ").replace("convert-to-diff", "diffattn convert").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def commands(page):
    """The arguments of each call of diffattn."""
    return [line[1:] for block in blocks(page, "sh") for line in shell_lines(block) if line[:1] == ["diffattn"]]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
