"""The page at /, in headless Chromium."""

import contextlib
import math
import re
import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from harness.adapters import lora_flags
from harness.program import PATIENCE, Server
from harness.scripted import cue, save_scripted
from harness.steering import save_endless_model
from harness.vision import noise, save_vision_checkpoint, user
from harness.watching import wait_for_load

CHAT = "/v1/chat/completions"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script> & **so** on'
THOUGHT = f"<think>\nweighing it\n</think>\n\n{MARKUP}"
expect.set_options(timeout=1000 * PATIENCE / 10)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def server(tiny_checkpoint, tiny_adapters):
    with Server(tiny_checkpoint, *lora_flags(tiny_adapters), "--root-path", "/llm") as started:
        yield started


@contextlib.contextmanager
def visit(browser, server, path="/", others=(), **options):
    """The page must raise no error, and ask nothing of any other host."""
    with browser.new_context(**options) as context:
        page, problems = context.new_page(), []
        known = (server.url, *(each.url for each in others), "data:")
        page.on("pageerror", problems.append)
        page.on("request", lambda each: each.url.startswith(known) or problems.append(each.url))
        page.goto(server.url + path)
        yield page
        assert problems == []


def say(page, text, **settings):
    """Returns the text of each column's latest reply."""
    expect(page.get_by_label("Model or adapter").first).not_to_be_empty()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("[aria-busy]")).to_have_count(0)
    return page.locator(".assistant:last-child .content").all_text_contents()


def reply_of(server, *messages, **fields):
    choice = server.call(CHAT, messages=messages, **fields)["choices"][0]
    return (choice["message"]["content"] or "").lstrip("\n")


def test_a_conversation_has_its_settings_and_history(browser, server):
    settings = {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "seed": 4, "max_tokens": 9}
    messages = [{"role": "system", "content": "Be brief."}, user("Hello")]
    with visit(browser, server, "/llm/") as page:
        (first,) = say(page, "Hello", system="Be brief.", **settings)
        assert first == reply_of(server, *messages, **settings)
        messages += [{"role": "assistant", "content": first}, user("More")]
        assert say(page, "More") == [reply_of(server, *messages, **settings)]
        page.get_by_role("button", name="New chat").click()
        assert say(page, "Hello") == [first]
        say(page, "Hello " * 1000)
        expect(page.locator("footer.failed")).to_contain_text("maximum context length")


@pytest.mark.parametrize("flags", [(), ("--reasoning-parser", "qwen3")])
def test_reasoning_is_set_apart_and_markup_stays_text(browser, tmp_path, flags):
    model = save_scripted(tmp_path, [THOUGHT], "qwen3")
    with Server(model, *flags) as server, visit(browser, server) as page:
        assert say(page, cue(THOUGHT)) == [MARKUP]
        expect(page.locator(".reasoning p")).to_have_text("weighing it")
        expect(page.locator(".turns img, .turns script")).to_have_count(0)
        expect(page).to_have_title("isoline")


def test_tags_that_an_answer_quotes_stay_in_it(browser, tmp_path):
    answer = "Write <think>this</think> first."
    with (
        Server(save_scripted(tmp_path, [answer], "qwen3")) as server,
        visit(browser, server) as page,
    ):
        assert say(page, cue(answer)) == [answer]


MARKDOWN = """# Title
Some **bold**, `a < b && c`, \\*plain\\* and [a link](https://example.org/?a=1&b=2).

```python
if a < b:
    print("<b>")
```

3. third
   - inner

| x | y |
|---|--:|
| 1 | *2* |

![image](https://example.org/leak.png) [run](javascript:alert(1)) <iframe src="https://example.org">
"""


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_markdown_is_rendered_and_can_neither_run_nor_fetch(browser, tmp_path):
    model = save_scripted(tmp_path, [MARKDOWN], "qwen3")
    with Server(model) as server, visit(browser, server, permissions=["clipboard-read"]) as page:
        say(page, cue(MARKDOWN))
        shown = page.locator(".markdown")
        expected = {
            "h3": "Title",
            "strong": "bold",
            "p code": "a < b && c",
            "ol[start='3'] ul li": "inner",
            "td[align=right] em": "2",
        }
        assert {selector: shown.locator(selector).inner_text() for selector in expected} == expected
        expect(shown).to_contain_text("*plain*")
        expect(shown).to_contain_text('run <iframe src="https://example.org">')
        assert [each.get_attribute("href") for each in shown.locator("a").all()] == [
            "https://example.org/?a=1&b=2",
            "https://example.org/leak.png",
        ]
        expect(shown.locator("img, iframe, b")).to_have_count(0)
        assert "monospace" in shown.locator("pre code").evaluate(
            "each => getComputedStyle(each).fontFamily"
        )
        page.get_by_role("button", name="Copy code").click()
        assert clipboard(page) == 'if a < b:\n    print("<b>")'
        page.get_by_role("button", name="Copy", exact=True).click()
        assert clipboard(page) == MARKDOWN


def test_chats_outlast_the_page_and_can_be_edited_and_retried(browser, server):
    def turns():
        expect(page.locator("[aria-busy]")).to_have_count(0)
        return page.locator(".user p, .content").all_text_contents()

    with visit(browser, server) as page:
        say(page, "one", max_tokens=20, temperature=2)
        say(page, "two")
        before = turns()
        page.reload()
        assert turns() == before

        say(page, "", max_tokens=20, temperature=2)
        page.get_by_role("button", name="Retry").last.click()
        retried = turns()
        assert (retried[:3], retried[3] != before[3]) == (before[:3], True)

        page.get_by_role("button", name="Edit").first.click()
        expect(page.get_by_label("Message")).to_have_value("one")
        (reply,) = say(page, "uno", temperature=0)
        assert (
            turns()
            == ["uno", reply]
            == ["uno", reply_of(server, user("uno"), temperature=0, max_tokens=20)]
        )
        chats = page.get_by_label("Chats in this browser")
        expect(chats.locator("option")).to_have_text(["New", "uno", "one"])
        page.get_by_role("button", name="Delete").click()
        chats.select_option(label="one")
        assert turns() == retried
        expect(chats.locator("option")).to_have_text(["New", "one"])


@pytest.mark.parametrize(
    ("model", "heading"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "Cosine similarity"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "Score"),
    ],
)
def test_an_embedder_or_a_reranker_ranks_texts(browser, hub, model, heading):
    texts = ["<b>Bread</b> needs yeast.", "Paris is the capital of France."]
    with Server(model) as server, visit(browser, server) as page:
        expect(page.get_by_label("Query")).to_be_focused()
        expect(page.get_by_label("Message")).to_be_hidden()
        page.keyboard.type("Which city governs France?")
        page.get_by_label("Texts").fill("\n\n".join(texts))
        page.get_by_role("button", name="Rank").click()
        expect(page.locator("td:last-child")).to_have_text(texts[::-1])
        expect(page.locator("th").first).to_have_text(heading)


def test_a_classifier_labels_texts(browser, hub):
    with (
        Server("distilbert/distilbert-base-uncased-finetuned-sst-2-english") as server,
        visit(browser, server) as page,
    ):
        page.get_by_label("Texts").fill("A wonderful film.\nA dreadful bore.")
        page.get_by_role("button", name="Classify").click()
        expect(page.locator("td:first-child")).to_contain_text(["POSITIVE", "NEGATIVE"])


def test_an_adapter_beside_the_model_and_another_server_beside_that(
    browser, server, tiny_checkpoint
):
    settings = {"temperature": 0, "max_tokens": 9}
    other = Server(tiny_checkpoint, "-q", "int4", "--api-key", "k", "--allowed-origins", '["*"]')
    with other, visit(browser, server, others=[other]) as page:
        page.get_by_label("Two side by side").check()
        right = page.locator(".column").last
        right.get_by_label("Model or adapter").select_option("dora")
        expected = [reply_of(server, user("a"), model=name, **settings) for name in (None, "dora")]
        assert say(page, "a", **settings) == expected
        assert expected[0] != expected[1]

        page.get_by_role("button", name="New chat").click()
        right.get_by_text("Another server").click()
        right.get_by_label("Its address").fill(other.url)
        right.get_by_label("Its API key").fill("k")
        page.keyboard.press("Tab")
        expect(right.locator("option")).to_have_count(1)
        with page.expect_response(other.url + CHAT) as answered:
            assert all(say(page, "a"))
        assert answered.value.ok


def test_tokens_are_coloured_by_probability(browser, trained_model):
    settings, question = {"temperature": 0, "max_tokens": 20}, "Name a colour."
    with Server(trained_model) as server, visit(browser, server) as page:
        page.get_by_label("Colour tokens").check()
        say(page, question, **settings)
        choice = server.call(CHAT, messages=[user(question)], logprobs=True, **settings)["choices"][
            0
        ]
        spans = page.locator(".content span").all()
        for span, token in zip(spans, choice["logprobs"]["content"], strict=False):
            assert span.text_content() == token["token"]
            assert span.get_attribute("title").startswith(f"{math.exp(token['logprob']):.1%}")
        colours = {
            span.evaluate("each => getComputedStyle(each).backgroundColor") for span in spans
        }
        assert len(colours) > 2
        expect(page.locator("#self-check")).to_have_text(re.compile(r"^quick passed.*\d$"))


def test_an_image(browser, tmp_path):
    noise(45, 27).save(tmp_path / "image.png")
    settings = {"temperature": 0, "max_tokens": 9}
    model = save_vision_checkpoint(tmp_path, "qwen3_vl", torch.bfloat16)
    with Server(model) as server, visit(browser, server) as page:
        with page.expect_file_chooser() as choice:
            page.get_by_role("button", name="Add image").click()
        choice.value.set_files(tmp_path / "image.png")
        expect(page.get_by_alt_text("Remove image.png")).to_be_visible()
        assert say(page, "a", **settings) == [
            reply_of(server, user(noise(45, 27), "a"), **settings)
        ]


def test_by_keyboard_alone_with_a_key_and_live_charts(browser, tiny_checkpoint, tmp_path):
    flags = ["--load-format", "dummy", "--tokenizer", tiny_checkpoint, "--api-key", "k"]
    with Server(save_endless_model(tmp_path), *flags) as server, visit(browser, server) as page:
        page.route(
            server.url + CHAT,
            lambda route: route.continue_(
                post_data=route.request.post_data_json | {"ignore_eos": True}
            ),
        )
        for key, notice in [("wrong", "does not know that key"), ("k", "^$")]:
            expect(page.get_by_label("needs an API key")).to_be_focused()
            page.keyboard.press("ControlOrMeta+a")
            page.keyboard.type(key + "\n")
            expect(page.locator("#notice")).to_have_text(re.compile(notice))
        expect(page.get_by_label("Message")).to_be_focused()
        page.keyboard.type("Hello\n")
        for name in ("Running", "Generated"):
            expect(page.locator("figcaption", has_text=name)).to_contain_text(
                re.compile(r"peak [1-9]")
            )
        page.keyboard.press("Escape")
        expect(page.locator("article footer")).to_have_text("Stopped")
        wait_for_load(server, 0)
        expect(page.locator("#self-check")).to_contain_text("does not predict ordinary text")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone(browser, server, scheme):
    phone = {"viewport": {"width": 360, "height": 720}, "color_scheme": scheme}
    with visit(browser, server, **phone) as page:
        page.get_by_label("Two side by side").check()
        say(page, "unbroken" * 30, max_tokens=40)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.evaluate("scrollTo(0, 0)")
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", paper)[0]) < 128) == (scheme == "dark")
