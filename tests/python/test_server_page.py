"""The chat page, in a headless browser."""

import json
import re
import shutil

import pytest
from servers import Server, eventually

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> **你好** 🫨'


@pytest.fixture
def page():
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=browser).new_page()


def send(page, text, **options):
    """The options join those that the page sends."""
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | options)),
    )
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json["messages"]


def test_replies_stay_text_and_show_their_speed(byte_server, page):
    complaints, addresses = [], set()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: addresses.add(request.url.removeprefix(byte_server.url)))
    page.goto(byte_server.url)
    grammar = f'start: <[258]> "<b>Hm</b>" <[259]> {json.dumps(MARKUP, ensure_ascii=False)}'
    send(page, "<i>Hi</i>", guided_grammar=grammar)
    expect(page.locator(".text")).to_have_text(MARKUP)
    expect(page.locator("details div")).to_have_text("<b>Hm</b>")
    expect(page.locator(".speed")).to_have_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
    expect(page.locator("#send")).to_have_text("Send")
    assert page.locator("main :is(img, script, b, i)").count() == 0
    assert page.evaluate("window.ran") is None
    assert [message["content"] for message in send(page, "More", max_tokens=1)] == [
        "<i>Hi</i>",
        MARKUP,
        "More",
    ]
    assert complaints == []
    assert addresses == {"/", "/v1/models", "/v1/chat/completions"}


def test_it_asks_for_the_key_streams_and_stops(byte_model, page):
    with Server(byte_model, "--api-key=key") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("key")
        send(page, "Hi", ignore_eos=True, logit_bias={"258": -100})
        expect(page.locator(".text")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#send")).to_have_text("Send")
        send(page, "Hi", temperature=9)
        expect(page.locator(".error")).to_contain_text("temperature")
        eventually(server.is_idle)
        assert server.metric("generation_tokens_total") < 130_000
