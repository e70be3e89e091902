"""Drives the chat page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait

SCRIPTED_MODEL = (Path(__file__).parent / "scripted_model.js").read_text()


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]
    flags += ["--disable-sync", "--window-size=1000,900", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


class Page:
    """The page with empty storage. If it is `scripted`, the test writes the replies."""

    def __init__(self, browser, server, scripted=True):
        self.browser = browser
        self.scripted = scripted
        browser.get(f"{server.url}/health")
        self.run("localStorage.clear()")
        self.load(server.url)

    def load(self, url=None):
        if url:
            self.browser.get(url)
        else:
            self.browser.refresh()
        if self.scripted:
            self.run(SCRIPTED_MODEL)
        self.until(lambda: self.texts("option") or self.shows("#unlock"))

    @contextmanager
    def second_tab(self):
        """Opens the same chat in another tab, and yields a function that goes to tab 0 or 1."""
        url, first = self.browser.current_url, self.browser.current_window_handle
        self.browser.switch_to.new_window("window")
        tabs = [first, self.browser.current_window_handle]
        try:
            self.load(url)
            yield lambda index: self.browser.switch_to.window(tabs[index])
        finally:
            self.browser.switch_to.window(tabs[1])
            self.browser.close()
            self.browser.switch_to.window(first)

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def last(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)[-1]

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)", selector)

    def shows(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].at(-1)?.checkVisibility()", selector)

    def until(self, condition):
        WebDriverWait(self.browser, 60, 0.02).until(lambda _: condition())

    def expect(self, selector, texts):
        try:
            self.until(lambda: self.texts(selector) == texts)
        finally:
            assert self.texts(selector) == texts

    def expect_words(self, selector, words):
        self.until(lambda: self.shows(selector) and words in self.texts(selector)[-1])

    def next_frame(self):
        self.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def settle(self):
        """Waits until all that has happened is drawn."""
        self.next_frame()
        self.until(lambda: not self.texts("[aria-busy]"))

    def click(self, selector):
        self.until(lambda: self.shows(selector))
        self.last(selector).click()
        self.next_frame()

    def press(self, part):
        """Clicks the last button of that name in a message or in the list of chats."""
        self.click(f"[data-part={part}]")

    def fill(self, selector, text):
        self.run("arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input', { bubbles: true }))", self.last(selector), text)

    def value(self, selector):
        return self.last(selector).get_property("value")

    def send(self, text):
        self.fill("#text", text)
        self.last("#text").send_keys(Keys.ENTER)
        self.next_frame()

    def wait_for_reply(self):
        self.until(lambda: not self.shows("#send.stop"))
        self.settle()

    def write(self, *pieces, field="content"):
        self.run("model.write(arguments[0])", [{"choices": [{"delta": {field: piece}}]} for piece in pieces])
        self.settle()

    def finish(self, text, reason="stop", used=20):
        chunk = {"choices": [{"delta": {"content": text}, "finish_reason": reason}], "usage": {"completion_tokens": 5, "total_tokens": used}}
        self.run("model.write(arguments[0])", [chunk, "[DONE]"])
        self.wait_for_reply()

    def exchange(self, question, reply):
        self.send(question)
        self.finish(reply)

    def request(self):
        return self.run("return model.requests.at(-1)")

    def prompt(self):
        return [message["content"] for message in self.request()["messages"]]

    def list_models(self, statuses, context=1000):
        """Changes the server's list while the user is in another window."""
        models = [{"id": name, "max_model_len": context, "features": ["completion"], "status": {"value": it}} for name, it in statuses.items()]
        self.run("model.list = arguments[0]; dispatchEvent(new Event('focus'))", models)
        self.next_frame()

    def download(self, selector, folder):
        self.browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        self.click(selector)
        self.until(lambda: [file.suffix for file in folder.glob("*")] in ([".md"], [".json"]))
        return next(folder.glob("*"))

    def copied(self, selector):
        """Clicks a button, and returns what can then be pasted."""
        self.click(selector)
        self.until(lambda: self.shows(f"{selector}.copied"))
        self.fill("#text", "")
        self.last("#text").send_keys(Keys.CONTROL, "v")
        return self.value("#text")
