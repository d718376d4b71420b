"""Open WebUI's page, worked as a user works it."""

import json
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.clients.window import Window


class OpenWebUI(Window):
    REPLY = "#response-content-container"
    ERROR_TOAST = "[data-sonner-toast][data-type=error], [data-sonner-toast][data-type=warning]"

    def sign_in(self):
        """With no chats and no model settings from earlier tests."""
        self._token = ""
        self._token = self.api("POST", "/api/v1/auths/signin", {"email": "", "password": ""})["token"]
        self.page.add_init_script(f"localStorage.token = {json.dumps(self._token)}")
        self.api("DELETE", "/api/v1/chats/")
        self.api("DELETE", "/api/v1/models/delete/all")
        self.prefer()

    def api(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self._token}"}
        response = self.page.request.fetch(self.url + path, method=method, data=body, headers=headers)
        assert response.ok, response.text()
        return response.json()

    def set_connections(self, keys):
        """Replace the connections, given as {URL: key}."""
        form = {"OPENAI_API_BASE_URLS": list(keys), "OPENAI_API_KEYS": list(keys.values()), "OPENAI_API_CONFIGS": {}}
        self.api("POST", "/openai/config/update", {"ENABLE_OPENAI_API": True, **form})

    def add_connection(self, url, key):
        self.page.goto(f"{self.url}/admin/settings/connections")
        self.page.get_by_role("button", name="Add Connection").click()
        form = self.page.get_by_role("dialog").filter(has=self.page.get_by_role("heading", name="Add Connection")).last
        form.get_by_role("combobox", name="URL").fill(url)
        form.get_by_role("textbox", name="API Key").fill(key)
        form.get_by_role("button", name="Verify Connection").click()
        expect(self.page.locator("[data-sonner-toast]")).to_have_text("Server connection verified")
        self.photograph("connect")
        with self.page.expect_response("**/openai/config/update"):
            form.get_by_role("button", name="Save").click()

    def prefer(self, tasks=False, **params):
        """Settings that apply from the next time that the page loads."""
        settings = {"showChangelog": False, "params": params}
        settings |= {"title": {"auto": tasks}, "autoTags": tasks, "autoFollowUps": tasks}
        self.api("POST", "/api/v1/users/user/settings/update", {"ui": settings})

    def open(self, url=None):
        self.page.goto(url or self.url)
        expect(self.page.get_by_role("button", name="Selected model")).to_be_visible()

    def reload(self):
        self.open(self.page.url)

    def choose(self, model):
        """The models on offer."""
        self.page.get_by_role("button", name="Selected model").click()
        options = self.page.get_by_role("listbox", name="Available models").get_by_role("option")
        wanted = options.filter(has_text=model)
        expect(wanted).to_be_visible()
        offered = {option.get_attribute("data-value") for option in options.all()}
        self.photograph("choose")
        wanted.click()
        expect(self.page.get_by_role("button", name=f"Selected model: {model}")).to_be_visible()
        return offered

    @contextmanager
    def _generating(self):
        self.forget_replies()
        with self.page.expect_response("**/api/chat/completions"):
            yield
        expect(self.page.get_by_label("Stop", exact=True)).to_have_count(0)
        expect(self.page.get_by_label("Regenerate").last).to_be_visible()

    def _submit(self, text):
        self.page.fill("#chat-input", text)
        self.page.click("#send-message-button")

    def send(self, text):
        with self._generating():
            self._submit(text)
        return self.reply()

    def regenerate(self):
        with self._generating():
            self.page.get_by_label("Regenerate").last.click()
            self.page.get_by_text("Try Again").click()
        return self.reply()

    def continue_(self):
        with self._generating():
            self.page.click("#continue-response-button")
        return self.reply()

    def send_and_stop(self, text, words):
        self.forget_replies()
        self._submit(text)
        self.wait_for_words(words)
        self.page.get_by_label("Stop", exact=True).click()
        expect(self.page.get_by_label("Stop", exact=True)).to_have_count(0)
        return self.reply()
