"""The page of maps and the report, in a real browser without a network."""

import csv
import json
import re

import pytest
import torch

import diffattn
from diffattn.inference.replies import Reply
from diffattn.inference.subject import Subject
from tests.support import tiny
from tests.support.browser import SCHEMES, WIDTHS, opened
from tests.support.processes import cli, cli_error

MARKUP = "</script><img src=x onerror=alert(1)> & <!--"
TEXT = f"Ada was born in {MARKUP} 東京."


@pytest.fixture(scope="module")
def viewed(zoo, tmp_path_factory):
    return diffattn.view([zoo.perturbed(), zoo.source("llama")], TEXT, tmp_path_factory.mktemp("view") / "out")


@WIDTHS
@pytest.mark.slow
def test_the_maps(browser, zoo, viewed, width):
    maps = diffattn.attention_maps(tiny.load(zoo.perturbed()), tiny.tokenizer()(TEXT).input_ids)
    with opened(browser, viewed.page, width) as page:

        def chosen():
            return [int(page.input_value(f"#{name}")) for name in ("layer", "head", "query")]

        panels = page.locator(".text")
        assert [panel.text_content() for panel in panels.all()] == ["<s>" + TEXT] * 4
        panels.first.locator("span").nth(9).click()
        page.select_option("#layer", "1"), page.select_option("#head", "2")
        panels.first.focus()
        page.keyboard.press("ArrowRight"), page.keyboard.press("ArrowDown")
        page.focus("#head"), page.keyboard.press("ArrowDown")
        assert chosen() == [2, 3, 10]
        signed = maps[2].signed[0, 3, 10]
        for index, expected in enumerate((maps[2].first[0, 3, 10], maps[2].second[0, 3, 10], signed)):
            (token := panels.nth(index).locator("span").nth(4)).hover()
            shown = float(re.search(r": (.*)%", token.get_attribute("title"))[1].replace("−", "-"))
            assert shown == pytest.approx(100 * expected[4].item(), rel=0.02, abs=0.01)
        assert signed.min() < -0.005
        assert "213, 94, 0" in panels.nth(2).locator("span").nth(int(signed.argmin())).get_attribute("style")
        for number, choose in ((1, lambda button: button.click()), (2, lambda button: button.press("Enter"))):
            choose(button := page.locator(".ranking button").nth(number))
            assert chosen()[:2] == list(map(int, re.findall(r"\d+", button.text_content())))


@WIDTHS
@SCHEMES
@pytest.mark.slow
def test_who_looks_at_this(browser, zoo, tmp_path, width, scheme):
    text, folders = "Ada was born.\n\nIt rains\nhere.\n\nWho?", [zoo.perturbed(), zoo.source("llama")]
    ids = tiny.tokenizer()(text).input_ids
    layers = [diffattn.attention_maps(tiny.load(folder), ids, queries=-1).values() for folder in folders]
    by_head = [torch.stack([maps.signed[0, :, 0] for maps in found]) for found in layers]

    def share(words):
        return float(re.findall(r"(−?[\d.e+-]+)%", words)[0].replace("−", "-")) / 100

    with opened(browser, diffattn.view(folders, text, tmp_path / "out").page, width, scheme) as page:
        tokens = page.locator(".text").nth(2).locator("span")
        assert page.locator(".break").first.bounding_box()["width"] > 3
        tokens.nth(5).click(modifiers=["Shift"])
        assert page.input_value("#target") == "5,6"
        page.select_option("#target", index=2)
        start, end = map(int, page.input_value("#target").split(","))
        assert "".join(tokens.all_text_contents()[start:end]) == "It rains\nhere.\n\n"
        for model, weights in enumerate(heads[..., start:end].sum(-1) for heads in by_head):
            best = page.locator(".ranking").nth(model).locator("li").first.text_content()
            assert best.startswith("layer {}, head {} ".format(*divmod(int(weights.argmax()), weights.shape[1])))
            assert share(best) == pytest.approx(weights.max().item(), rel=0.01)
            total = page.locator("#passages tr").nth(2).locator("td").nth(1 + model).text_content()
            assert share(total) == pytest.approx(weights.mean().item(), rel=0.01)

        page.locator(".text").nth(2).focus()
        for _ in range(4):  # past the last passage, to the third token
            page.keyboard.press("Shift+ArrowRight")
        layer, head = (int(page.input_value(name)) for name in ("#layer", "#head"))
        read = share(page.locator("#panels .note").nth(2).text_content())
        assert read == pytest.approx(by_head[0][layer, head, 2].item(), rel=0.01, abs=1e-4)

        tokens.nth(3).hover()
        tooltip = tokens.nth(3).get_attribute("title")
        page.keyboard.press("ArrowLeft")
        assert tokens.nth(3).get_attribute("title") != tooltip
        shown = page.locator("#panels").inner_text()
        page.reload()
        assert page.locator("#panels").inner_text() == shown and page.input_value("#target") == "2,3"


@pytest.mark.slow
def test_the_viewer_keeps_its_place(browser, zoo, tmp_path):
    text = "".join(f"{n}\n" for n in range(60))
    with opened(browser, diffattn.view(zoo.perturbed(), text, tmp_path / "out").page, 1280) as page:

        def shows_the_query():
            boxes = (page.locator(name).first.bounding_box() for name in (".text", ".text .query"))
            panel, query = boxes
            return panel["y"] <= query["y"] <= panel["y"] + panel["height"]

        last, first_address = page.input_value("#query"), page.url
        assert shows_the_query() and page.locator(".text").first.evaluate("text => text.scrollTop") > 0
        page.select_option("#query", "9")
        assert shows_the_query()
        tokens = page.locator(".text").first.locator("span")
        tokens.nth(8).click()
        tokens.nth(3).click(modifiers=["Shift"])
        assert page.evaluate("String(getSelection())") == "" and page.locator(".ranking li").count() == 10
        tokens.nth(12).click(modifiers=["Shift"])
        assert page.locator(".ranking li").count() == 0 and "after the query" in page.locator("#overview").inner_text()

        page.go_back()
        page.wait_for_selector(".ranking li")
        assert page.input_value("#target") == "3,4"
        page.goto(first_address)
        page.wait_for_function(f"() => document.getElementById('query').value == {last}")
        assert shows_the_query()


@pytest.mark.slow
def test_the_maps_in_a_notebook(browser, viewed, tmp_path):
    (tmp_path / "cell.html").write_text(viewed._repr_html_())
    with opened(browser, tmp_path / "cell.html", 1000) as page:
        assert page.frame_locator("iframe").locator(".text").first.text_content() == "<s>" + TEXT


def test_views_input(zoo, tmp_path, out, monkeypatch):
    command = ["view", zoo.perturbed(), "--out", out, "--overwrite", "--text"]
    (tmp_path / "a.txt").write_text("12345 was born\r\n" * 9, "utf-16")
    assert "attention of 4 of" in cli(*command, tmp_path / "a.txt", "--queries", "1,3-4,-1", "--chat")
    monkeypatch.setattr("diffattn.evaluation.maps.viewing._USUAL_BYTES", 50_000)
    result = diffattn.view(zoo.perturbed(), tmp_path / "a.txt", out, overwrite=True)
    assert 1 < len(result.queries) < result.tokens == result.queries[-1] + 1 and result.page.stat().st_size < 70_000
    for flags, message in (
        (["b.txt"], "no file"),
        (["x y" * 9999], "context"),
        (["a b", "--queries", "99"], "--queries"),
    ):
        assert message in cli_error(*command, *flags)
    assert "folder of its own" in cli_error(
        "view", zoo.perturbed(), "--text", "a", "--out", zoo.converted(), "--overwrite"
    )


@pytest.fixture(scope="module")
def report(zoo, tmp_path_factory):
    """Two models that agree on all but the first question, where one replies with a formula."""
    root, calls = tmp_path_factory.mktemp("report"), []
    rows = [
        {"question": f"{n} {MARKUP}?", "passages": ["far", f"near {n}", "=1+1"], "answer": str(n)} for n in range(9)
    ]
    (root / "qa.json").write_text(json.dumps(rows))

    def complete(subject, requests):
        calls.append([subject.encoder.decode(request.prompt) for request in requests])
        return [Reply(f"=cmd {MARKUP}" if len(calls) == 2 and not n else str(n)) for n in range(len(requests))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Subject, "complete", complete)
        options = {"tasks": "qa,perplexity", "qa": root / "qa.json", "as_is": True, "lengths": [64], "ablation": False}
        diffattn.evaluate([zoo.source("llama"), zoo.perturbed()], root / "out", **options)
    assert [f"far\n\nnear {n}\n\n=1+1" in prompt for n, prompt in enumerate(calls[0])] == [True] * 9
    return root / "out"


@WIDTHS
@SCHEMES
@pytest.mark.slow
def test_the_report(browser, report, width, scheme):
    with opened(browser, report / "report.html", width, scheme) as page:
        assert page.locator(".plain").is_visible() and page.locator("#scores tr").count() == 3
        assert not page.locator("#comparisons table").is_visible()
        page.locator("#comparisons summary").press("Enter")
        assert page.locator("#comparisons table").is_visible()
        page.click("a[href='answers.html']")
        page.wait_for_selector("#differ")
        questions = page.locator("article:visible")
        assert questions.count() == 9
        page.click("label[for=differ]")
        assert questions.count() == 1 and f"=cmd {MARKUP}" in questions.inner_text()
        questions.locator("summary").click()
        assert questions.locator(".gold").inner_text() == "near 0"
        page.locator("#differ").press("Space")
        assert questions.count() == 9


@pytest.mark.slow
def test_the_users_rows_are_only_in_the_files_of_answers(report):
    for name, holds_rows in (
        ("report.html", False),
        ("results.json", False),
        ("answers.html", True),
        ("answers.csv", True),
    ):
        content = (report / name).read_text(encoding="utf-8")
        assert [part in content for part in ("near 0", "=1+1", "=cmd")] == [holds_rows] * 3, name


@pytest.mark.slow
def test_a_formula_stays_text_in_the_csv(report):
    with (report / "answers.csv").open(encoding="utf-8-sig", newline="") as stream:
        first, *others = csv.DictReader(stream)
    assert first["llama-split-perturbed"] == f"'=cmd {MARKUP}" and first["models differ"] == "True"
    assert [row["models differ"] for row in others] == ["False"] * 8
