"""The chat page, in headless Chromium. TOKENMILL_SCREENSHOT names a file to save a picture of it in."""

import os
import re
import shutil

import pytest
from common import FOX, SAID, metric
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select, WebDriverWait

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

# Stands in for a model that writes these chunks. The server still parses the Markdown, unless it is to seem gone.
SCRIPTED = """
const chunks = arguments[0].map((delta) => `data: ${JSON.stringify({ choices: [{ delta }] })}\\n\\n`);
const real = arguments[1] ? () => Promise.reject(new TypeError()) : window.fetch;
window.fetch = async (path, options) => path === "markdown" ? real(path, options) : new Response(chunks.join("") + "data: [DONE]\\n\\n");
"""


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
    flags += ["--disable-sync", "--window-size=900,1100", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, browser, server):
        self.browser = browser
        browser.get(server.url)

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return self.browser.execute_script("return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)", selector)

    def until(self, condition):
        WebDriverWait(self.browser, 60, 0.02).until(lambda _: condition())

    def ask(self, text, wait=True):
        self.until(lambda: self.texts("option"))
        self.one("#text").send_keys(text, Keys.ENTER)
        self.until(lambda: not wait or self.one("#send").is_displayed())


def test_a_conversation_streams_and_can_be_stopped(browser, server):
    page = Page(browser, server)
    page.ask(FOX[0]["content"])
    assert (page.texts("option"), page.texts(".answer")) == (["smol", "thinker"], [SAID])
    assert re.fullmatch(r"11 tokens · [\d.]+ tokens/s", page.texts(".rate")[0])
    page.ask("Write a very long story about a lighthouse.", wait=False)
    page.until(lambda: page.texts(".answer")[-1] not in ("", SAID))
    page.one("#stop").click()
    page.until(lambda: page.texts(".rate")[-1].endswith("stopped") and metric(server, "vllm:num_requests_running") == 0)
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(name.startswith(server.url) for name in loaded)

    page.one("#reset").click()
    Select(page.one("#model")).select_by_value("thinker")
    browser.execute_script("document.getElementById('text').value = 'x '.repeat(600)")
    page.ask("")
    assert "the context holds 512" in page.one("#problem").text
    assert not page.texts("article") and page.one("#text").get_attribute("value").startswith("x x")


def test_markdown_is_shown_and_html_stays_text(browser, server):
    page = Page(browser, server)
    page.until(lambda: page.texts("option"))
    pieces = [{"content": MARKDOWN[at : at + 5]} for at in range(0, len(MARKDOWN), 5)]
    browser.execute_script(SCRIPTED, [{"reasoning_content": "<i>Hmm</i>"}, *pieces])
    page.ask("<u>Mills?</u>")
    if "TOKENMILL_SCREENSHOT" in os.environ:
        browser.save_screenshot(os.environ["TOKENMILL_SCREENSHOT"])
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
    assert not page.texts("#turns :is(img, script, b, i, u)") and browser.title == "Tokenmill"
    assert "<img src=x" in page.texts("blockquote")[0]
    assert not page.one(".thought").is_displayed()
    page.one("summary").click()
    assert page.one(".thought").text == "<i>Hmm</i>"


def test_no_character_of_a_reply_is_lost(browser, server):
    plain = "2 * 3 * 4, 2*3*4, x**2 + y**2, snake_case_name, __init__ and Vec<String>"
    page = Page(browser, server)
    page.until(lambda: page.texts("option"))
    text = f"{plain}\n\n- a\n  - b\n    - c\n\n| d | e |\n| - | -: |\n| `f\\|g` | 1 |\n\n```python\n# open *fence*"
    browser.execute_script(SCRIPTED, [{"content": character} for character in text])
    page.ask("Go")
    shown = [page.texts(f".answer {selector}") for selector in ("> p", "ul ul ul li", "td", "td.right", "pre")]
    assert shown == [[plain], ["c"], ["f|g", "1"], ["1"], ["# open *fence*"]]


def test_a_reply_is_shown_as_written_if_the_server_cannot_parse_it(browser, server):
    page = Page(browser, server)
    page.until(lambda: page.texts("option"))
    browser.execute_script(SCRIPTED, [{"content": MARKDOWN}], True)
    page.ask("Go")
    assert page.texts(".answer") == [MARKDOWN] and not page.texts(".answer p *")


def test_the_page_asks_for_the_key(browser, locked_server):
    page = Page(browser, locked_server)
    page.until(page.one("#key").is_displayed)
    page.one("#key").send_keys("sesam", Keys.ENTER)
    page.until(lambda: "wrong" in page.one("#problem").text)
    page.one("#key").send_keys("e", Keys.ENTER)
    page.until(lambda: page.texts("option") == ["llama"] and page.one("#text").is_displayed())
    post = "fetch('markdown', { method: 'POST', body: '{}' }).then((response) => arguments[0](response.status))"
    assert browser.execute_async_script(post) == 401
    browser.execute_script(SCRIPTED, [{"content": "**Open**"}])
    page.ask("Go")
    assert page.texts(".answer strong") == ["Open"]
