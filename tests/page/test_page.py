"""The chat page, in headless Chromium beside a real server."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.harness import Server, script
from tests.server.models import FULL_TEMPLATE, KEY
from tests.support.checkpoints import copy_checkpoint, edit_json

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = copy_checkpoint(tmp_path_factory.mktemp("page"), "qwen3_5")
    edit_json(folder / "tokenizer_config.json", chat_template=FULL_TEMPLATE)
    with Server(folder, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need Chromium; on Debian: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"])


@pytest.fixture
def page(browser, server):
    """It must raise no error, and ask no other host for anything."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(f"{server.url}/v1")  # as it is printed
        expect(page.locator("#notice")).to_contain_text("API key")
        page.fill("#key", KEY)
        page.focus("#message")
        expect(page.locator("#model")).to_contain_text("tiny")
        yield page
    assert faults == []


def send(page, text, reply):
    """Returns the body of the request, to which the reply's script is added on the way."""
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | script(reply)),
        times=1,
    )
    page.fill("#message", text)
    with page.expect_request("**/completions") as sent:
        page.press("#message", "Enter")
    return sent.value.post_data_json


def test_a_conversation_shows_its_speed_and_uses_the_settings(page):
    reply = "<think>Hm.</think>A **b** `c`\n\n1. one\n   - inner\n2. two\n\n```py\nx <1\n```\n|h|\n|-|\n|d|"
    page.fill("#system", "Be brief.")
    page.fill("[name=temperature]", "0")
    send(page, "First", reply)
    expect(page.locator("td")).to_have_text("d")
    expect(page.locator("#send")).to_be_visible()
    for selector, text in {"strong": "b", "ol ul li": "inner", "pre": "x <1", "details div": "Hm."}.items():
        expect(page.locator(f"#turns {selector}")).to_have_text(text)
    body = send(page, "Second", reply)
    assert [message["role"] for message in body["messages"]] == ["system", "user", "assistant", "user"]
    assert body["temperature"] == 0 and "top_p" not in body
    figures = r"[1-9][\d,.]* tokens/s .* [1-9]\d* of \d+ prompt tokens cached · \d+ of \d+ drafts accepted"
    expect(page.locator("footer").nth(1)).to_have_text(re.compile(figures))
    page.click("#clear")
    expect(page.locator("#send")).to_be_visible()
    assert len(send(page, "Third", "Fine.")["messages"]) == 2


def test_text_stays_text(page):
    text = "<img src=x onerror=alert(1)><script>alert(1)</script> [a](javascript:alert(1)) &lt; 2 * 3 * 4"
    text += " x**2 + y**2 (a)*(b)*(c)"
    send(page, text, text)
    expect(page.locator("article p")).to_have_text(text)
    expect(page.locator(".user")).to_have_text(text)
    assert page.locator("#turns :is(img, script, a, em, strong)").count() == 0


def test_stop_ends_the_servers_work_and_keeps_the_start(page, server):
    aborted = server.metrics()["aborted_requests_total"]
    with server.paused():
        send(page, "Go", "abcdefghijklmnopqrstuvwxyz" * 9)
        page.wait_for_timeout(100)  # the route runs only inside playwright's calls
        server.wait_for_metrics(num_waiting=1)
        server.step(8)
        expect(page.locator("article p")).to_contain_text("abc")
        page.click("#stop")
        server.wait_for_metrics(num_running=0, aborted_requests_total=aborted + 1)
    expect(page.locator("footer")).to_contain_text("stopped")
    assert send(page, "More", "Fine.")["messages"][1]["content"].startswith("abc")


def test_a_refused_message_is_given_back(page):
    send(page, "long " * 1000, "")
    expect(page.locator("#notice")).to_contain_text("context")
    expect(page.locator("#message")).to_have_value("long " * 1000)
    assert page.locator("article").count() == 0


def test_the_plots_follow_the_server(page, server):
    expect(page.locator("#throughput polyline")).to_have_count(2)
    server.complete(max_tokens=200, extra={"ignore_eos": True})
    expect(page.locator("#throughput li").first).to_have_text(re.compile(r"generated .* peak [1-9]"))
    groups = [name.partition(":")[2] for name in server.metrics() if name.startswith("cache_group_bytes")]
    assert len(groups) > 1
    expect(page.locator("#cache li")).to_contain_text(groups)


def test_a_page_of_another_origin_is_refused(page, server):
    other = page.context.new_page()
    other.goto(f"http://localhost:{server.port}/health")
    before = server.metrics().get("responses_total:403", 0)
    other.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'})", f"{server.url}/v1/completions")
    assert server.metrics()["responses_total:403"] == before + 1
