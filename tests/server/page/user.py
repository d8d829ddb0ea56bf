"""What a user does on the page."""

import contextlib

from playwright.sync_api import expect

from tests.server.test_stress import client_of


@contextlib.contextmanager
def serving(llm, **options):
    """The address of the page."""
    with client_of(llm, **options) as client:
        yield str(client.base_url).removesuffix("v1/")


class User:
    def __init__(self, page):
        self.page = page
        self.field = page.locator("#composer textarea")
        self.questions = page.locator(".bubble")
        self.answers = page.locator(".answer > div > :is(.markdown, .tokens)")
        self.titles = page.locator("#conversations button:first-child")
        self.problem = page.locator("[role=alert]")

    def visit(self, url):
        self.page.goto(url)
        expect(self.field).to_be_visible()
        return self

    def in_another_tab(self):
        return User(self.page.context.new_page()).visit(self.page.url)

    def click(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def send(self, text):
        self.field.fill(text)
        self.field.press("Enter")

    def ask(self, text):
        """Sends, and waits for the whole answer."""
        self.send(text)
        expect(self.field).to_have_value("")
        self.wait_until_idle()
        assert self.problem.text_content() == ""

    def wait_until_idle(self):
        expect(self.page.locator("#composer .send")).to_be_visible()
