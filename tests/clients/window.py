"""A browser window on one client, which notes what a user would have seen between two looks at it."""

from itertools import pairwise
from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.server.running import PATIENCE

# Toasts fade and streamed text is overwritten, so polling would miss both.
_WATCH = """([reply, toast]) => {
    window.seen = {replies: [], toasts: []};
    new MutationObserver(() => {
        const text = [...document.querySelectorAll(reply)].at(-1)?.textContent.trim();
        if (text && text !== seen.last) seen.replies.push(seen.last = text);
        for (const {textContent} of document.querySelectorAll(toast))
            if (!seen.toasts.includes(textContent)) seen.toasts.push(textContent);
    }).observe(document, {subtree: true, childList: true, characterData: true});
}"""


class Window:
    REPLY: str  # selects the text of each reply
    ERROR_TOAST: str

    def __init__(self, page, url, screenshots):
        """`screenshots` is a folder and the start of a file name."""
        self.page, self.url = page, url
        self._screenshots, self._steps, self._strays = screenshots, 0, []
        page.set_default_timeout(PATIENCE * 1000)
        expect.set_options(timeout=PATIENCE * 1000)
        page.add_init_script(f"({_WATCH})({[self.REPLY, self.ERROR_TOAST]})")
        page.on("request", self._note_stray)

    def _note_stray(self, request):
        target = urlsplit(request.url)
        if target.scheme in ("http", "https") and target.netloc != urlsplit(self.url).netloc:
            self._strays.append(request.url)

    def photograph(self, step):
        self._steps += 1
        self.page.screenshot(path=f"{self._screenshots}-{self._steps}-{step}.png", animations="disabled")

    def reply(self):
        return self.page.locator(self.REPLY).last.text_content().strip()

    def forget_replies(self):
        self.page.evaluate("seen.replies = []")

    def replies_seen(self):
        """Every new state of the last reply since `forget_replies`."""
        return self.page.evaluate("seen.replies")

    def growth(self):
        """How often the last reply has been seen to get longer."""
        return sum(len(before) < len(after) for before, after in pairwise(self.replies_seen()))

    def wait_for_words(self, count):
        """Until a reply of that many words has been seen since `forget_replies`, growing from a shorter one."""
        self.page.wait_for_function(
            """count => {
                const words = seen.replies.map(text => text.split(/\\s+/).length);
                return words.at(-1) >= count && words.at(-1) > words.at(-2);
            }""",
            arg=count,
            polling=100,
        )

    def faults(self):
        """Error toasts, and attempts to reach anything but the client itself."""
        return self.page.evaluate("seen.toasts") + self._strays
