"""The chat page, in headless Chromium. TOKENMILL_SCREENSHOT names a file to save a picture of it in."""

import json
import os
import re

import pytest
from chat_page import Page, chromium
from common import FOX, SAID, metric
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select

MARKDOWN = """## Mills
A **water mill** is *old*, and `a < b`. See [more](https://mills.invalid/a).

1. Wheel
   - overshot
2. Stone

| Part | Size |
| --- | --- |
| Wheel | 4 m |

```html
<b>kept</b>
```
> <img src=x onerror="document.title='hit'"><script>document.title='hit'</script>
[x](javascript:alert%281%29) ![y](https://mills.invalid/y.png)"""

FILL_STORAGE = """
for (let size = 1 << 22; size >= 1; size /= 2) {
  try { localStorage.setItem("filler", (localStorage.getItem("filler") ?? "") + "x".repeat(size)); } catch {}
}
"""

COUNT_LINES = "const range = new Range(); range.selectNodeContents(arguments[0]); return range.getClientRects().length"

TURNS = ".bubble, .answer"
CAUSE = "[data-part=cause]"


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


@pytest.fixture
def page(browser, server):
    yield Page(browser, server)
    faults = [entry["message"] for entry in browser.get_log("browser") if entry["source"] in ("javascript", "security")]
    assert not faults


def test_a_real_reply_streams_and_escape_stops_it(browser, server):
    page = Page(browser, server, scripted=False)
    page.send(FOX[0]["content"])
    page.wait_for_reply()
    assert (page.texts("option"), page.texts(".answer")) == (["smol", "thinker"], [SAID])
    assert re.fullmatch(r"smol · 11 tokens · [\d.]+ tokens/s", page.texts(".facts")[0])
    page.send("Write a very long story about a lighthouse.")
    page.until(lambda: page.texts(".answer")[-1])
    ActionChains(browser).send_keys(Keys.ESCAPE).perform()
    page.expect_words(CAUSE, "You stopped")
    page.until(lambda: metric(server, "vllm:num_requests_running") == 0)

    page.settle()
    start = page.texts(".answer")[-1]
    page.click("#openSettings")
    page.fill("[name=max_tokens]", "4")
    page.click("#settings .primary")
    page.press("resume")
    page.wait_for_reply()
    page.expect_words(CAUSE, "token limit")
    continued = page.texts(".answer")[-1]
    assert continued.startswith(start) and continued != start
    loaded = page.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(name.startswith(server.url) for name in loaded)


def test_a_full_context_is_announced_and_has_a_way_on(browser, server):
    page = Page(browser, server, scripted=False)
    Select(page.last("#model")).select_by_value("thinker")
    page.click("#openSettings")
    page.fill("[name=max_tokens]", "2")
    page.click("#settings .primary")
    page.send("x " * 600)
    page.expect_words(CAUSE, "too long for the model's context")
    page.send("x " * 210)
    page.wait_for_reply()
    used = re.fullmatch(r"(\d+) of 512 tokens", page.texts("#gauge")[0])
    assert int(used[1]) > 420 and page.shows("#nearlyFull")

    page.send("y " * 100)
    page.expect_words(CAUSE, "context is full")
    page.press("forget")
    page.expect_words(".facts", "without the oldest messages")
    assert len(page.texts(".bubble")) == 3


def test_a_reply_that_fills_the_context_goes_on_if_there_is_something_to_forget(page):
    page.list_models({"big": "unloaded"}, context=1000)
    page.send("First")
    page.run("model.list[0].max_model_len = 100")
    page.finish("Long", reason="length", used=100)
    assert "by itself" in page.texts(CAUSE)[0] and not page.shows("[data-part=forget]")
    page.send("Go")
    page.finish("Once upon", reason="length", used=100)
    page.press("forget")
    assert page.prompt() == ["First", "Long", "Go", "Once upon"]
    assert page.request()["truncate"] and page.request()["continue_final_message"]
    page.finish(" a time")
    assert page.texts(".answer") == ["Long", "Once upon a time"]


def test_chats_are_kept_renamed_exported_and_deleted(page, tmp_path):
    page.exchange("Mills?", "They **grind**.")
    page.fill("#text", "Unsent")
    page.click("#newChat")
    assert not page.texts(TURNS) and page.value("#text") == ""
    page.exchange("Rivers?", "They flow.")
    page.load()
    page.expect(TURNS, ["Rivers?", "They flow."])
    assert page.texts("#chats a") == ["Rivers?", "Mills?"]

    page.click("#chats a")
    page.expect(TURNS, ["Mills?", "They grind."])
    assert page.value("#text") == "Unsent"
    page.press("rename")
    ActionChains(page.browser).send_keys("<b>Flour", Keys.ENTER).perform()
    page.expect("#chats a", ["Rivers?", "<b>Flour"])
    file = page.download("[data-part=export]", tmp_path)
    assert (file.name, file.read_text()) == ("b Flour.md", "# <b>Flour\n\n## You\n\nMills?\n\n## smol\n\nThey **grind**.\n")

    page.press("delete")
    page.click("#deleting [data-close]")
    assert len(page.texts("#chats a")) == 2
    page.press("delete")
    page.click("#deleting .danger")
    page.expect("#chats a", ["Rivers?"])
    assert not page.texts(TURNS) and "grind" not in page.run("return JSON.stringify(localStorage)")


def test_a_reply_outlasts_another_chat_and_a_reload(page):
    page.send("Go")
    page.write("One")
    page.click("#newChat")
    page.write(" two")
    page.click("#chats a")
    page.fill("#text", "Next")
    page.write(" three")
    page.load()
    page.expect(TURNS, ["Go", "One two three"])
    assert page.value("#text") == "Next" and "was closed" in page.texts(CAUSE)[0]
    page.press("resume")
    page.finish(" four")
    assert page.texts(".answer") == ["One two three four"]


def test_two_tabs_overwrite_nothing(page):
    page.exchange("First", "One")
    with page.second_tab() as go_to:
        page.send("Second")
        page.write("Tw")
        go_to(0)
        page.expect(TURNS, ["First", "One", "Second", "Tw"])
        page.expect_words(".progress", "another tab")
        page.press("edit")
        page.last("[data-part=field]").send_keys(" thoughts", Keys.ENTER)
        page.finish("Other")
        go_to(1)
        page.finish("o")
        assert page.texts(TURNS) == ["First", "One", "Second", "Two"]
    page.load()
    page.expect(TURNS, ["First", "One", "Second thoughts", "Other"])
    page.click(".question [data-part=earlier]")
    page.expect(TURNS, ["First", "One", "Second", "Two"])


def test_a_chat_that_another_tab_deletes_stays_deleted(page):
    page.send("Secret")
    page.write("Half")
    page.fill("#text", "Unsent")
    with page.second_tab():
        page.press("delete")
        page.click("#deleting .danger")
    page.expect(TURNS, [])
    page.write(" more")
    page.load()
    assert page.value("#text") == "Unsent" and not re.search("Secret|Half", page.run("return JSON.stringify(localStorage)"))


def test_version_1_of_the_storage_opens_after_a_crash(page):
    message = {"chat": "c", "created": 1}
    reply = {"role": "assistant", "content": "Half", "reasoning": "", "model": "smol", "state": "writing", "alive": 2}
    records = {
        "chat/c": {"id": "c", "title": "Old", "updated": 1, "settings": {"system": "Be brief."}},
        "message/c/q": message | {"id": "q", "parent": None, "role": "user", "content": "Go"},
        "message/c/r": message | {"id": "r", "parent": "q"} | reply,
    }
    for key, record in records.items():
        page.run("localStorage.setItem(...arguments)", f"tokenmill/1/{key}", json.dumps(record))
    page.load()
    page.click("#chats a")
    page.press("resume")
    assert page.prompt() == ["Be brief.", "Go", "Half"]


def test_full_storage_is_reported_and_loses_nothing(page, tmp_path):
    page.exchange("Old", "word " * 500)
    page.run(FILL_STORAGE)
    page.click("#newChat")
    page.exchange("New", "Kept")
    assert page.shows("#unsaved")
    newest = json.loads(page.download("#exportUnsaved", tmp_path).read_text())["chats"][0]
    assert [message["content"] for message in newest["messages"]] == ["New", "Kept"]

    page.click("#chats a")
    page.press("delete")
    page.click("#deleting .danger")
    page.until(lambda: not page.shows("#unsaved"))
    page.load()
    page.click("#chats a")
    page.expect(TURNS, ["New", "Kept"])


def test_a_failed_send_is_kept_with_its_cause(page):
    page.send("First")
    page.fill("#text", "Second")
    for failure, cause in [
        ("model.breakOff()", "The server cannot be reached. Is it still running?"),
        ("model.refuse(502, '<html>Bad Gateway')", "The server answered with error 502."),
        ("""model.refuse(503, '{"error": {"message": "it does not fit"}}')""", "The server says: it does not fit"),
    ]:
        page.run(failure)
        page.expect(CAUSE, [cause])
        page.press("retry")
    assert page.prompt() == ["First"] and page.value("#text") == "Second" and not page.shows(".versions")
    page.write("Half")
    page.run("model.breakOff()")
    page.expect_words(CAUSE, "broke before the reply was complete")
    page.load()
    page.expect(TURNS, ["First", "Half"])

    page.press("retry")
    page.run("model.breakOff()")
    page.wait_for_reply()
    page.send("Second")
    assert page.prompt() == ["First\n\nSecond"]


def test_markdown_is_shown_and_html_stays_text(page):
    page.send("<u>Mills?</u>")
    page.write("<i>Hmm</i>", field="reasoning_content")
    for at in range(0, len(MARKDOWN), 45):
        page.write(MARKDOWN[at : at + 45])
    page.finish("")
    if "TOKENMILL_SCREENSHOT" in os.environ:
        page.browser.save_screenshot(os.environ["TOKENMILL_SCREENSHOT"])
    shown = {tag: page.texts(f".answer {tag}") for tag in ("h2", "strong", "em", "code", "ol ul li", "td", "a")}
    assert shown == {
        "h2": ["Mills"],
        "strong": ["water mill"],
        "em": ["old"],
        "code": ["a < b", "<b>kept</b>"],
        "ol ul li": ["overshot"],
        "td": ["Wheel", "4 m"],
        "a": ["more", "y"],
    }
    assert not page.texts("body :is(img, script, b, i, u)")
    assert "<img src=x" in page.texts("blockquote")[0]
    assert not page.shows(".thought")
    page.click("summary")
    assert page.last(".thought").text == "<i>Hmm</i>"


def test_code_is_highlighted_and_copied_whole(page):
    plain = "2 * 3 * 4, 2*3*4, x**2 + y**2, snake_case_name, __init__ and Vec<String>"
    code = "def square(x):\n\treturn x**2  # *open* fence"
    page.exchange("Go", f"{plain}\n\n    if a:\n      b\n\n````\n```c\n```\n````\n\n```python\n{code}")
    assert page.texts(".answer > p") == [plain]
    assert page.texts("pre") == ["if a:\n  b", "```c\n```", code]
    assert page.texts(".keyword") == ["def", "return"]
    assert page.last(".keyword").value_of_css_property("color") != page.last("pre").value_of_css_property("color")
    assert page.copied("figure button") == code

    # As over plain HTTP from another machine.
    page.run("delete Navigator.prototype.clipboard")
    assert page.copied(".reply [data-part=copy]").startswith(plain)


def test_a_reply_is_shown_as_written_until_the_server_can_parse_it(page):
    page.send("Go")
    page.run("model.isServerGone = true")
    page.finish(MARKDOWN)
    assert page.texts(".answer") == [MARKDOWN] and not page.texts(".answer p *")
    page.run("model.isServerGone = false; dispatchEvent(new Event('focus'))")
    page.expect(".answer h2", ["Mills"])


def test_streaming_leaves_selection_scroll_and_focus_alone(page):
    below = "const { scrollHeight, scrollTop, clientHeight } = scroller; return scrollHeight - scrollTop - clientHeight"
    page.fill("#text", "Go")
    ActionChains(page.browser).double_click(page.last("#send")).perform()
    page.write("Line\n\n" * 60)
    assert page.shows("#send.stop") and page.run("return scroller.scrollTop") > 0 and page.run(below) < 2

    page.run("scroller.scrollTop -= 30")
    top = page.run("return scroller.scrollTop")
    page.write("Line\n\n" * 5, "Some **bold words")
    assert page.run("return scroller.scrollTop") == top
    page.click("#toEnd")
    assert page.run(below) < 2

    page.run("const text = arguments[0].firstChild; getSelection().setBaseAndExtent(text, 7, text, 11)", page.last(".answer p"))
    page.write(" grow")
    assert page.texts(".answer p")[-1] == "Some **bold words grow"
    page.finish("**\n\nEnd")
    assert page.run("return [getSelection().toString(), document.activeElement.id]") == ["bold", ""]
    page.run("getSelection().empty()")
    page.expect(".answer strong", ["bold words grow"])


def test_settings_editing_and_regenerating(page):
    page.exchange("Plain", "One")
    assert "temperature" not in page.request()
    page.click("#openSettings")
    page.last("#system").send_keys("Be brief.")
    page.last("[name=temperature]").send_keys("0")
    page.last("[name=top_p]").send_keys("7")
    page.last("#system").send_keys(Keys.ESCAPE)
    page.load()
    page.press("regenerate")
    assert page.request()["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Plain"}]
    assert page.request()["temperature"] == 0 and "top_p" not in page.request()
    page.finish("Two")
    assert page.texts(".answer, .reply [data-part=position]") == ["Two", "2/2"]
    page.press("earlier")
    page.exchange("More", "Three")
    assert page.prompt() == ["Be brief.", "Plain", "One", "More"]

    page.press("edit")
    page.fill("[data-part=field]", "Less")
    page.load()
    page.click(".editing .primary")
    assert page.prompt() == ["Be brief.", "Plain", "One", "Less"]
    page.click("#newChat")
    page.send("Fresh")
    assert page.prompt() == ["Fresh"]


def test_the_list_of_models_is_current(page):
    page.list_models({})
    page.expect_words("#problem", "no model that can chat")
    page.send("Go")
    page.expect_words(CAUSE, "no model that can chat")
    page.list_models({"first": "unloaded", "second": "loaded"})
    page.expect("#modelName", ["first"])
    page.press("retry")
    page.expect_words(".progress", "Loading first")
    page.finish("Done")

    Select(page.last("#model")).select_by_value("second")
    page.list_models({"added": "loaded", "first": "loaded", "second": "loaded"})
    page.expect("option", ["added", "first", "second"])
    page.send("Again")
    assert page.request()["model"] == "second" and page.texts(".progress")[-1] == "Reading…"
    page.list_models({"added": "loaded"})
    page.expect_words("#replaced", "no longer has second, so added will answer")


def test_a_phone_shows_the_whole_name_and_breaks_no_word(page):
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        page.list_models({"unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:UD-Q4_K_XL": "loaded"})
        page.exchange("Go", "|" + " Watermills |" * 8 + "\n|" + " - |" * 8)
        name = page.last("#modelName")
        assert name.rect["x"] + name.get_property("scrollWidth") < page.last("#openSettings").rect["x"] < 360
        assert page.run(COUNT_LINES, page.last("th")) == 1
        assert page.run("return scroller.scrollWidth") <= 360
        assert not page.last("#chats a").is_displayed()
        page.click("#openDrawer")
        page.until(page.last("#chats a").is_displayed)
    finally:
        page.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_theme_is_remembered(page):
    def brightness():
        return int(re.search(r"\d+", page.last("body").value_of_css_property("background-color"))[0])

    page.click("[value=dark]")
    page.load()
    assert brightness() < 50
    page.click("[value=light]")
    assert brightness() > 200


def test_the_key_is_asked_for_and_remembered(browser, locked_server):
    page = Page(browser, locked_server)

    def try_key(key):
        page.fill("#key", key)
        page.last("#key").send_keys(Keys.ENTER)

    try_key("sesame")
    page.expect("#keyFault", ["That key is wrong."])
    try_key("sésame€\u200b")
    page.expect_words("#keyFault", "invisible character")
    assert page.run("return fetch('markdown', { method: 'POST', body: '{}' }).then((response) => response.status)") == 401
    try_key(" sésame€ ")
    page.expect("option", ["llama", "qwen3"])
    Select(page.last("#model")).select_by_value("qwen3")
    page.load()
    page.exchange("Go", "**Open**")
    assert page.texts(".answer strong") == ["Open"] and not page.shows("#unlock")

    page.click("#openSettings")
    page.click("#forgetKey")
    page.fill("#text", "Unsent")
    page.until(lambda: page.shows("#unlock"))
    try_key("sésame€")
    page.until(lambda: not page.shows("#unlock"))
    assert (page.value("#model"), page.value("#text")) == ("qwen3", "Unsent")
