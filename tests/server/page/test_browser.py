"""The page in Chromium."""

import json
import threading

import pytest
from playwright.sync_api import expect

import pyggml as gg
from pyggml.runtime.forward.decoder import Decoder
from tests.formats.files import REFERENCE
from tests.server.page.user import serving
from tests.server.registry.serving import BERT, GEMMA, LLAMA, client_of, loaded, registry_of
from tests.text.chat.test_pictures import SEEING, WIDE

pytestmark = [pytest.mark.browser, pytest.mark.slow]

PASTE = """(field, bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
    field.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
}"""
STORE = """records => new Promise(resolve => {
    indexedDB.open("pyggml").onsuccess = ({target}) => {
        const transaction = target.result.transaction(Object.keys(records), "readwrite");
        for (const [name, rows] of Object.entries(records))
            for (const [key, value] of rows) transaction.objectStore(name).put(value, key ?? undefined);
        transaction.oncomplete = () => resolve();
    };
})"""


def test_markdown_streams_with_a_folded_thought_and_code_to_copy(user, script):
    page = user.page
    script.say("<think>Hm.</think>**Yes**\n\n```py\na < b\n", "```\n<img src=x> ![p](https://other.test/p.png)")
    user.send("Rain?")
    expect(page.locator(".answer strong")).to_have_text("Yes")
    expect(page.get_by_text("Hm.")).to_be_hidden()
    script.resumed.set()
    expect(page.get_by_role("link", name="p")).to_have_attribute("href", "https://other.test/p.png")
    user.wait_until_idle()
    expect(user.answers).to_contain_text("<img src=x>")
    expect(page.locator(".answer img")).to_have_count(0)
    expect(page.locator(".actions")).to_contain_text("tokens/s")
    expect(page.locator("#context")).to_contain_text("of 256 tokens")
    page.locator("summary").click()
    expect(page.get_by_text("Hm.")).to_be_visible()
    user.click("Copy code")
    user.field.press("ControlOrMeta+v")
    expect(user.field).to_have_value("a < b\n")


def test_a_long_block_costs_no_more_than_a_multiple_of_its_length(user):
    sizes = []

    def count(route):
        sizes.append(len(route.request.post_data_json["text"]))
        route.continue_()

    user.page.route("**/page/markdown", count)
    user.page.evaluate("""async () => {
        const { MarkdownView } = await import("./page/markdown.js");
        const pause = setTimeout;
        window.setTimeout = (resolve) => resolve();
        const view = new MarkdownView();
        view.append([{text: "```\\n" + "line\\n".repeat(4000)}]);
        for (let step = 0; step < 100; step++) {
            await new Promise((resolve) => pause(resolve, 5));
            view.append([{text: "line\\n".repeat(40)}]);
        }
    }""")
    assert 20_000 < sum(sizes) < 11 * 40_000  # a geometric series; at every step it would be 75 times the text


def test_settings_stop_regenerate_edit_export_and_delete(user, script):
    page = user.page
    user.click("Settings")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    user.click("Done")
    script.say("One\n", "more")
    with page.expect_request("**/page/chat") as sent:
        user.send("First")
    expect(user.answers).to_have_text(["One"])
    assert (sent.value.post_data_json["temperature"], "Be brief." in script.prompt) == (0, True)
    user.field.press("Escape")
    expect(page.locator(".note")).to_have_text("Stopped.")
    script.resumed.set()
    user.wait_until_idle()

    script.say("Two")
    user.click("Regenerate")
    expect(user.answers).to_have_text(["Two"])
    script.say("Three")
    user.click("Edit")
    page.locator(".question textarea").fill("Second")
    page.keyboard.press("Enter")
    expect(user.answers).to_have_text(["Three"])
    user.wait_until_idle()

    page.reload()
    user.click("Settings")
    with page.expect_download() as download:
        user.click("Export")
    messages = json.loads(download.value.path().read_text("utf-8"))["messages"]
    assert [message["content"] for message in messages] == ["Be brief.", "Second", "Three"]
    user.click("Done")
    page.on("dialog", lambda dialog: dialog.accept())
    user.click("Delete Second")
    expect(user.titles).to_have_count(0)
    expect(user.answers).to_have_count(0)


def test_a_prompts_progress_is_shown(user, script, monkeypatch):
    resumed = threading.Event()
    run_pass = Decoder.run_pass
    monkeypatch.setattr(Decoder, "run_pass", lambda *given: resumed.wait(60) and run_pass(*given))
    script.say("Yes")
    user.send("Rain? " * 9)
    expect(user.page.get_by_role("progressbar", name="Reading the prompt")).to_be_visible()
    expect(user.page.get_by_role("status")).to_contain_text("tokens")
    resumed.set()
    expect(user.answers).to_have_text(["Yes"])


def test_tokens_show_their_runners_up_by_keyboard_at_a_phones_width(user, script):
    page = user.page
    page.set_viewport_size({"width": 360, "height": 640})
    script.say("€😀")
    user.ask("W" * 60)
    page.get_by_role("switch").press("Space")
    expect(user.answers.get_by_role("button")).to_have_text(["€", "😀"])
    expect(user.answers.get_by_role("button").first).to_have_css("text-decoration-style", "double")
    page.get_by_role("button", name="Edit").focus()
    for key in ("Tab", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#runners-up .chosen td:first-child")).to_have_text(["\\xf0", "\\x9f", "\\x98", "\\x80"])
    page.keyboard.press("Escape")
    expect(page.locator("#runners-up")).to_be_hidden()
    assert page.evaluate("[document.body, scroller].map(box => box.scrollWidth <= 360)") == [True, True]
    user.click("Chats")
    user.click("New conversation")
    expect(page.get_by_text("Ask anything.")).to_be_visible()


def test_a_reload_in_mid_answer_keeps_the_answer_so_far_and_the_draft(user, script):
    script.say("So far\n", "more")
    user.send("Rain?")
    expect(user.answers).to_have_text(["So far"])
    user.field.fill("And then")
    user.page.reload()
    expect(user.answers).to_have_text(["So far"])
    expect(user.page.locator(".note")).to_contain_text("unfinished")
    expect(user.field).to_have_value("And then")


def test_two_tabs_follow_each_other_and_never_overwrite(user, script):
    script.say("One")
    user.ask("First")
    other = user.in_another_tab()
    script.say("Two")
    other.ask("Second")
    expect(user.answers).to_have_text(["One", "Two"])

    user.click("Edit")  # while it edits, this tab is left as it is
    script.say("Three")
    other.ask("Third")
    script.say("Four")
    user.page.locator(".question textarea").press("Enter")
    expect(other.titles).to_have_count(2)
    expect(user.answers).to_have_text(["One", "Four"])
    user.wait_until_idle()
    for tab, answers in [(user, ["One", "Four"]), (other, ["One", "Two", "Three"])]:
        tab.page.reload()
        expect(tab.answers).to_have_text(answers)


def test_stored_conversations_of_version_1_open_as_text(user):
    page = user.page
    page.evaluate(STORE, json.loads((REFERENCE.parent / "page-conversations-1.json").read_text("utf-8")))
    page.reload()
    user.click("<img src=x>")
    expect(user.questions).to_have_text(["<b>Rain?</b>"])
    expect(user.answers.locator("p")).to_have_text(["<u>No</u>"])
    page.get_by_role("switch").check()
    user.click("<u>No</u>")
    expect(page.locator("#runners-up td:first-child")).to_have_text(["<s>", "<u>No</u>"])
    expect(page.locator("b, i, u, s, main img[src]")).to_have_count(0)


def test_pictures_are_attached_pasted_and_kept(user):
    page = user.page
    page.locator("input[type=file]").set_input_files(WIDE)
    user.send("What?")
    expect(user.problem).to_contain_text("This model cannot see pictures")
    expect(page.locator("#composer img")).to_have_count(1)

    with gg.LLM(SEEING, n_threads=1) as llm, serving(llm) as url:
        llm.defaults["max_tokens"] = 2
        user.visit(url)
        user.field.evaluate(PASTE, list(WIDE.read_bytes()))
        with page.expect_request("**/page/chat") as sent:
            user.ask("What?")
        assert sent.value.post_data_json["messages"][0]["content"][0]["type"] == "image_url"
        page.reload()
        expect(page.locator(".question img")).not_to_have_js_property("naturalWidth", 0)


def test_the_key_is_asked_for_until_it_is_right(user, llm, script):
    with serving(llm, api_key="schlüssel") as url:
        user.page.goto(url)
        for key, words in [("wrong", "Enter the key"), ("schlüssel", "refused that key")]:
            expect(user.page.get_by_role("dialog")).to_contain_text(words)
            user.page.get_by_label("API key").fill(key)
            user.page.keyboard.press("Enter")
        script.say("*Yes*")
        user.ask("Rain?")
        expect(user.answers.locator("em")).to_have_text("Yes")


def test_composing_and_shift_enter_do_not_send(user, script):
    user.field.fill("雨")
    user.field.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    user.field.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    user.field.press("Shift+Enter")
    script.say("Yes")
    user.ask("雨?")
    expect(user.questions).to_have_text(["雨?"])


def test_refusals_are_explained_and_lose_nothing(user, script):
    page = user.page
    script.say("One")
    user.ask("First")
    user.send("Rain? " * 300)
    expect(user.problem).to_contain_text("too long for the model's context")
    expect(user.field).to_have_value("Rain? " * 300)

    failures = {
        "cannot be reached": lambda route: route.abort(),
        "does not offer this model": lambda route: route.fulfill(status=404, json={"error": {"message": "none"}}),
        "busy with other requests": lambda route: route.fulfill(status=429, json={"error": {"message": "full"}}),
        "The status is 502": lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
    }
    for words, fail in failures.items():
        page.route("**/page/chat", fail, times=1)
        user.click("Regenerate")
        expect(user.problem).to_contain_text(words)
        expect(user.answers).to_have_text(["One"])

    span = {"text": "Half", "is_thought": False, "tokens": []}
    events = [{"type": "start", "n_prompt": 9, "n_context": 256}, {"type": "spans", "spans": [span]}]
    page.route("**/page/chat", lambda route: route.fulfill(body="".join(f"data: {json.dumps(e)}\n\n" for e in events)))
    user.send("Second")
    expect(user.problem).to_contain_text("The connection was lost")
    expect(user.answers).to_have_text(["One", "Half"])


def test_models_that_generate_are_offered_and_their_loading_is_told(user):
    page = user.page
    registry = registry_of(BERT, LLAMA, GEMMA)
    with client_of(registry) as client:
        user.visit(client.root)
        expect(page.get_by_role("option")).to_have_text(["llama", "gemma3"])
        page.get_by_label("Model", exact=True).select_option("gemma3")
        page.route("**/page/chat", lambda route: None)  # as during a long load
        user.send("Rain?")
        expect(page.get_by_role("status")).to_contain_text("Loading gemma3")
        user.click("Stop")
        user.wait_until_idle()
        expect(user.field).to_have_value("Rain?")

        page.unroute("**/page/chat")
        user.ask("Rain?")
        expect(page.locator(".actions")).to_contain_text("gemma3")
        assert loaded(registry) == {"gemma3"}
