"""SillyTavern's page, worked as a user works it."""

import re
import uuid
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.clients.window import Window
from tests.server.running import wait_for

_ON_READY = """() => new Promise(resolve => {
    const {eventSource, eventTypes} = SillyTavern.getContext();
    eventSource.on(eventTypes.APP_READY, () => resolve());
})"""

_MEET = """async file_name => {
    const card = {ch_name: "Ada", first_mes: "Hello! What shall I tell you?", file_name};
    card.description = "Ada is a science teacher who gives long answers.";
    const headers = SillyTavern.getContext().getRequestHeaders();
    await fetch("/api/characters/create", {method: "POST", headers, body: JSON.stringify(card)});
    await SillyTavern.getContext().getCharacters();
    const {characters, selectCharacterById} = SillyTavern.getContext();
    await selectCharacterById(characters.findIndex(({avatar}) => avatar === `${file_name}.png`));
}"""

_SET = """controls => Object.entries(controls).forEach(([id, value]) => {
    const control = $(`#${id}`);
    if (!control.length) throw new Error(`There is no #${id}`);
    typeof value === "boolean" ? control.prop("checked", value) : control.val(value);
    control.trigger("input").trigger("change");
})"""


class SillyTavern(Window):
    REPLY = "#chat .mes[is_user=false] .mes_text"
    ERROR_TOAST = ".toast-error, .toast-warning"

    def open(self):
        """Start a chat with a new character."""
        self.page.goto(self.url)
        self.page.wait_for_function("window.SillyTavern?.getContext", polling=200)
        self.page.evaluate(_ON_READY)
        self.page.evaluate(_MEET, uuid.uuid4().hex)
        expect(self.page.locator(self.REPLY)).to_have_text("Hello! What shall I tell you?")

    def set(self, **controls):
        """Change controls by id, without opening the drawers that hold them."""
        self.page.evaluate(_SET, controls)

    @contextmanager
    def _connections(self, step):
        self.page.click("#API-status-top")
        yield
        expect(self.page.locator("#send_but")).to_be_visible()
        self.photograph(step)
        self.page.click("#API-status-top")

    def _offered(self, menu):
        return {name.strip() for name in self.page.locator(f"{menu} option").all_text_contents()} - {"", "None"}

    def _wait_for_status(self, text):
        expect(self.page.locator(".online_status_text:visible")).to_have_text(text)

    def _wait_until_idle(self):
        """The buttons come back before a stream is saved, and a swipe begun in that moment is lost."""
        idle = "(({swipe, streamingProcessor: stream}) => swipe.isAllowed() && !stream)(SillyTavern.getContext())"
        self.page.wait_for_function(idle, polling=100)

    def _send_and_wait(self, selector):
        self._wait_until_idle()
        self.forget_replies()
        with self.page.expect_response("**/api/backends/*/generate"):
            self.page.click(selector)
        self._wait_until_idle()
        return self.reply()

    def send(self, text):
        self.page.fill("#send_textarea", text)
        return self._send_and_wait("#send_but")

    def swipe(self):
        count = int(self.swipe_counter().partition("/")[2]) + 1
        reply = self._send_and_wait("#chat .last_mes .swipe_right")
        assert self.swipe_counter() == f"{count}/{count}", "SillyTavern dropped the swipe"
        return reply

    def continue_(self):
        self.page.click("#options_button")
        return self._send_and_wait("#option_continue")

    def send_and_stop(self, text, words):
        """The end token is banned meanwhile, so that a short reply cannot finish before the click."""
        self.ban_end(True)
        self.page.fill("#send_textarea", text)
        self.forget_replies()
        self.page.click("#send_but")
        self.wait_for_words(words)
        self.page.click("#mes_stop")
        self._wait_until_idle()
        self.ban_end(False)
        return self.reply()

    def next_swipe(self, counter):
        """Show a reply that is already there."""
        self.page.click("#chat .last_mes .swipe_right")
        wait_for(lambda: self.swipe_counter() == counter)
        self._wait_until_idle()
        return self.reply()

    def swipe_counter(self):
        return "".join(re.findall(r"[\d/]", self.page.text_content("#chat .last_mes .swipes-counter")))


class TextCompletion(SillyTavern):
    def connect(self, server_url, key, model):
        """The models on offer."""
        with self._connections("connect"):
            self.page.select_option("#main_api", label="Text Completion")
            self.page.select_option("#textgen_type", label="TabbyAPI")
            self.page.fill("#api_key_tabby", key)
            self.page.fill("#tabby_api_url_text", server_url)
            self.page.click("#api_button_textgenerationwebui")
            self._wait_for_status(model)
        self.set(streaming_textgenerationwebui=True, instruct_enabled=True)
        self.set(instruct_presets="ChatML", context_presets="ChatML")
        return self._offered("#tabby_model")

    def choose(self, model):
        with self._connections("choose"):
            self.page.select_option("#tabby_model", model)
            self._wait_for_status(model)

    def sample(self, tokens, temperature=0, seed=-1):
        self.set(amount_gen=tokens, temp_textgenerationwebui=temperature, seed_textgenerationwebui=seed)

    def ban_end(self, banned):
        self.set(ban_eos_token_textgenerationwebui=banned)


class ChatCompletion(SillyTavern):
    def connect(self, server_url, key, model):
        """The models on offer."""
        with self._connections("connect"):
            self.page.select_option("#main_api", label="Chat Completion")
            self.page.select_option("#chat_completion_source", label="Custom (OpenAI-compatible)")
            self.page.fill("#custom_api_url_text", f"{server_url}/v1")
            self.page.fill("#api_key_custom", key)
            self.page.click("#api_button_openai")
            expect(self.page.locator("#custom_model_id")).to_have_value(model)
            self._wait_for_status("Valid")
        self.set(continue_prefill=True, continue_postfix_none=True)
        return self._offered("#model_custom_select")

    def choose(self, model):
        with self._connections("choose"):
            self.page.select_option("#model_custom_select", model)
            expect(self.page.locator("#custom_model_id")).to_have_value(model)

    def sample(self, tokens, temperature=0, seed=-1):
        self.set(openai_max_tokens=tokens, temp_openai=temperature, seed_openai=seed)

    def ban_end(self, banned):
        body = "ban_eos_token: true" if banned else ""
        self.page.evaluate("body => SillyTavern.getContext().chatCompletionSettings.custom_include_body = body", body)


class KoboldClassic(SillyTavern):
    def connect(self, server_url, key, model):
        """It asks for the model without a key, so it is not told the name."""
        with self._connections("connect"):
            self.page.select_option("#main_api", label="KoboldAI Classic")
            self.page.fill("#api_url_text", f"{server_url}/api")
            self.page.locator("#api_url_text").blur()  # or its list of earlier addresses covers the button
            self.page.click("#api_button")
            self._wait_for_status("kodkod/protected-model")
        preset = self.page.locator("#settings_preset option", has_text="Universal-Light").get_attribute("value")
        self.set(settings_preset=preset)  # with "GUI KoboldAI Settings" it would send no samplers
        self.set(streaming_kobold=True, instruct_enabled=True, instruct_presets="ChatML", context_presets="ChatML")

    def sample(self, tokens, temperature=0, seed=-1):
        self.set(amount_gen=tokens, temp=temperature, seed_kobold=seed)

    def ban_end(self, banned):
        self.set(use_default_badwordsids=banned)

    def stream(self, streaming):
        self.set(streaming_kobold=streaming)

    def constrain(self, grammar):
        self.set(grammar=grammar)


class KoboldCpp(TextCompletion):
    """What SillyTavern recommends as soon as KoboldAI Classic has connected."""

    def connect(self, server_url, key, model):
        with self._connections("connect"):
            self.page.select_option("#main_api", label="Text Completion")
            self.page.select_option("#textgen_type", label="KoboldCpp")
            self.page.fill("#koboldcpp_api_url_text", server_url)
            self.page.fill("#api_key_koboldcpp", key)
            self.page.click("#api_button_textgenerationwebui")
            self._wait_for_status(model)
        self.set(streaming_textgenerationwebui=True, instruct_enabled=True)
        self.set(instruct_presets="ChatML", context_presets="ChatML")

    def stream(self, streaming):
        self.set(streaming_textgenerationwebui=streaming)

    def constrain(self, grammar):
        self.set(grammar_string_textgenerationwebui=grammar)
