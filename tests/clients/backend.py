"""The server that the clients talk to: started in a TabbyAPI user's folder, and watched through its log."""

import re

from kodkod.hub.cache import fetch_model
from kodkod.hub.repository import Repository
from kodkod.quantize.exl2.fast import convert_fast
from tests.server.running import wait_for

API_KEY, ADMIN_KEY = "the-api-key", "the-admin-key"
FIRST, SECOND = "smol-a-6bpw", "smol-b-5bpw"
BITS = {FIRST: 6.0, SECOND: 5.0}

CONFIG = f"""\
network:
  host: 127.0.0.1
  disable_auth: false

model:
  model_dir: models
  model_name: {FIRST}
  inline_model_loading: true
"""


def furnish(home):
    source = fetch_model(Repository("HuggingFaceTB/SmolLM2-135M-Instruct"))
    (home / "models").mkdir()
    for name, bits in BITS.items():
        convert_fast(source, home / "models" / name, bits)
    (home / "config.yml").write_text(CONFIG)
    (home / "api_tokens.yml").write_text(f"api_key: {API_KEY}\nadmin_key: {ADMIN_KEY}\n")


class Backend:
    """One test's view of the server, which starts with the first model loaded."""

    def __init__(self, server):
        self.server, self.url = server, server.url
        self._start = len(server.output())
        self._read, self._excused = 0, []
        self.first_weights = self.weights(FIRST)

    def log(self):
        return self.server.output()[self._start :]

    def next_generation(self):
        """The log's line for the next generation that ends."""
        pattern = re.compile(
            r"POST (?:/v1/(?:chat/)?completions|/api/chat|/api/v1/generate|/api/extra/generate/stream) .*\n"
        )
        match = wait_for(lambda: pattern.search(self.log(), self._read))
        self._read = match.end()
        return match[0]

    def loaded(self):
        return self.server.http.get("/v1/model").json()["id"]

    def weights(self, model=None):
        """A number that tells the bitrates apart, whatever the server calls them."""
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0, "logprobs": 1}
        response = self.server.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
        assert response.status_code == 200, response.text
        self.next_generation()
        return response.json()["choices"][0]["logprobs"]["token_logprobs"][0]

    def assert_swapped(self):
        assert self.loaded() == SECOND
        assert abs(self.weights() - self.first_weights) > 1e-3

    def excuse(self, pattern):
        """Accept the faults so far that match."""
        self._excused += [line for line in self.faults() if re.search(pattern, line)]

    def faults(self):
        """The log's refusals and failures."""
        lines = re.findall(r"^.*(?: /\S* [45]\d\d |Traceback|failed: | ERROR ).*$", self.log(), re.MULTILINE)
        return [line for line in lines if line not in self._excused]


def tokens_out(line):
    return int(re.search(r"(\d+) out", line)[1])
