"""Images through every protocol and the chat page, with SmolVLM's real weights."""

import base64
import json
from contextlib import closing

import anthropic
import ollama
import openai
import pytest
from chat_page import Page, chromium
from conftest import PROGRAM, ROOT, TINY
from served import serving

IMAGES = ROOT / "tests/fixtures/images"
WORD = base64.b64encode((IMAGES / "word.png").read_bytes()).decode()
URL = f"data:image/png;base64,{WORD}"
QUESTION = "Which word is written here?"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": WORD}}

PASTE = """
const canvas = Object.assign(document.createElement("canvas"), { width: 3000, height: 300 });
const noise = new ImageData(canvas.width, canvas.height);
for (let start = 0; start < noise.data.length; start += 60000) crypto.getRandomValues(noise.data.subarray(start, start + 60000));
canvas.getContext("2d").putImageData(noise, 0, 0);
canvas.toBlob((blob) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([blob], "noise.png", { type: blob.type }));
  document.querySelector("#text").dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
});
"""


@pytest.fixture(scope="module")
def server():
    models = ["-m", "HuggingFaceTB/SmolVLM-256M-Instruct", "--name", "vlm", "-m", TINY / "qwen3", "--name", "blind"]
    with serving(PROGRAM, "serve", "--image-tokens", 64, *models) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        yield driver


def chat(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]}]


def test_openai(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    reply = client.chat.completions.create(model="vlm", messages=chat(URL))
    assert "Windmill" in reply.choices[0].message.content

    content = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
    response = client.responses.create(model="vlm", input=[{"role": "user", "content": content}])
    assert (response.output_text, response.usage.input_tokens) == (reply.choices[0].message.content, reply.usage.prompt_tokens)
    follow_up = client.responses.create(model="vlm", input="Spell it.", previous_response_id=response.id, max_output_tokens=16)
    assert follow_up.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens > 64


def test_anthropic(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    messages = [{"role": "user", "content": [BLOCK, {"type": "text", "text": QUESTION}]}]
    reply = client.messages.create(model="vlm", messages=messages, max_tokens=20)
    assert "Windmill" in reply.content[0].text
    counted = client.messages.count_tokens(model="vlm", messages=messages).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens

    screenshot = [
        {"role": "user", "content": "Take a screenshot, and read the word in it."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [BLOCK]}, {"type": "text", "text": QUESTION}]},
    ]
    assert "Windmill" in client.messages.create(model="vlm", messages=screenshot, max_tokens=20).content[0].text


def test_ollama(server):
    client = ollama.Client(host=server.url)
    assert "vision" in client.show("vlm").capabilities and "vision" not in client.show("blind").capabilities
    reply = client.chat("vlm", [{"role": "user", "content": QUESTION, "images": [IMAGES / "word.png"]}])
    assert "Windmill" in reply.message.content
    assert client.generate("vlm", QUESTION, images=[IMAGES / "word.png"]).response == reply.message.content


def test_what_is_refused(server):
    def refusal(model, url):
        with closing(server.send("/v1/chat/completions", {"model": model, "messages": chat(url)})) as link:
            response = link.getresponse()
            assert response.status == 400
            return json.load(response)["error"]["message"]

    assert "cannot see images" in refusal("blind", URL)
    for place in (f"{server.url}/health", IMAGES / "word.png", (IMAGES / "word.png").as_uri()):
        assert "never fetched" in refusal("vlm", str(place))
    assert "PDF" in refusal("vlm", "data:image/png;base64," + base64.b64encode(b"%PDF-1.7\n" * 9).decode())


def test_the_page_attaches_stores_and_exports_an_image(browser, server, tmp_path):
    page = Page(browser, server, scripted=False)
    page.last("#files").send_keys(f"{IMAGES / 'chat.json'}\n{IMAGES / 'word.png'}")
    page.expect_words("#imageProblem", "chat.json is not an image")
    page.until(lambda: page.shows("#attached img"))
    page.send(QUESTION)
    page.wait_for_reply()
    assert "Windmill" in page.texts(".answer")[0] and not page.texts("#attached img")

    page.load()
    page.until(lambda: page.shows(".question img"))
    assert page.last(".question img").get_property("src") == URL
    exported = json.loads(page.download("#exportAll", tmp_path).read_text())
    # Messages are linked by their parents, and are listed in no fixed order.
    assert [message["images"] for message in exported["chats"][0]["messages"] if message["role"] == "user"] == [[URL]]


def test_the_page_shrinks_a_large_pasted_image_and_an_edit_removes_it(browser, server):
    page = Page(browser, server)
    page.run(PASTE)
    page.until(lambda: page.shows("#attached img"))
    page.run("const menu = document.querySelector('#model'); menu.value = 'blind'; menu.dispatchEvent(new Event('change'))")
    page.expect_words("#imageProblem", "blind cannot see images")
    page.send("What is this?")
    assert not page.texts(".question")

    page.run("const menu = document.querySelector('#model'); menu.value = 'vlm'; menu.dispatchEvent(new Event('change'))")
    page.send("What is this?")
    page.until(page.request)
    page.finish("Noise.")
    image, text = page.prompt()[0]
    assert image["image_url"]["url"].startswith("data:image/jpeg;") and text == {"type": "text", "text": "What is this?"}
    assert page.last(".question img").get_property("naturalWidth") == 2560

    page.press("edit")
    page.press("remove")
    page.click(".question form .primary")
    page.until(lambda: page.prompt() == ["What is this?"])
    assert not [entry for entry in browser.get_log("browser") if entry["source"] in ("javascript", "security")]
