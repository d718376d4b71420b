"""The settings of drafting, and what a client and the log are told of it."""

import json
import logging
from pathlib import Path

import pytest

from tests.server.fake_engines import model_folder, replace_file
from tests.server.hosting.test_host import API_KEY  # isort: split

from tests.server.hosting.test_host import hosting  # isort: split

from tests.server.hosting.test_host import load  # isort: split

from kodkod.errors import KodkodError
from kodkod.protocol.types import CacheMode, Drafting, Finished, ModelInfo, Output
from kodkod.settings.load import load_settings
from kodkod.settings.per_model import settings_for
from tests import tiny
from tests.server.running import serving, wait_for


def configured(text, **flags):
    Path("config.yml").write_text(f"draft_model: {{{text}}}")
    return settings_for(load_settings(flags, {}), Path("models/a"), configured=True)


def test_every_key_reaches_the_engine(engines, caplog):
    model_folder(Path("small/b"))
    keys = (
        "draft_model_dir: small, draft_cache_mode: Q4, draft_gpu_split: [0, 2], dynamic_draft: off, ngram_match_min: 3"
    )
    settings = configured(keys, draft_model_name="b", draft_num_tokens="5", cpu_moe_offload_layers="9")
    options = settings.load_options(Path())
    assert options.draft == Drafting(Path("small/b"), 5, False, 3, CacheMode(4, 4), (0, 2))
    assert options.cpu_moe_offload_layers == 9 and not caplog.messages


@pytest.mark.parametrize(
    ("text", "draft", "logged"),
    [
        ("draft_mode: model, draft_rope_scale: 1.0", Drafting(head="auto"), None),
        ("draft_mode: off", None, None),
        ("draft_mode: ngram, draft_num_tokens: 0", None, None),
        ("draft_mode: NGRAM, draft_model_name: b", Drafting(), "draft_model_name has no effect"),
        ("", Drafting(head="auto"), None),
        ("draft_mode: mtp", Drafting(head="required"), None),
        ("draft_mode: mtp, draft_model_name: b", Drafting(head="required"), "draft_model_name has no effect"),
        ("draft_model_name: b, draft_rope_alpha: 2", Drafting(Path("models/b"), rope_alpha=2), None),
    ],
)
def test_what_a_file_comes_to(engines, caplog, text, draft, logged):
    assert configured(text).drafting == draft
    assert [logged in message for message in caplog.messages] == [True] * bool(logged)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("draft_model_name: gone", "'gone' cannot be used.*does not exist"),
        ("draft_model_name: huge", "'huge' cannot be used.*Rwkv"),
        ("draft_mode: ngram, draft_num_tokens: 999", "line 1.*Use 1 to 63 tokens"),
        ("draft_mode: medusa", "line 1.*'medusa' is not one of"),
    ],
)
def test_a_draft_in_a_file_that_cannot_be_used_stops_the_load(engines, text, message):
    replace_file(Path("models/huge/config.json"), '{"model_type": "rwkv", "architectures": ["RwkvForCausalLM"]}')
    with pytest.raises(KodkodError, match=message):
        configured(text)


def test_a_bad_flag_is_an_error():
    with pytest.raises(KodkodError, match="--draft-mode: 'medusa' is not one of"):
        configured("", draft_mode="medusa")


def test_a_load_request_names_a_draft(engines):
    with hosting(draft_mode="ngram", use_as_default=("draft_mode",)) as server:
        steps = load(server, "a", draft_model={"draft_model_name": "b", "draft_cache_mode": "Q8", "ngram_match_min": 4})
        assert engines.started[1].options.draft == Drafting(Path("models/b"), match_min=4, cache_mode=CacheMode(8, 8))
        statuses = [(1, "processing"), (2, "processing"), (2, "finished")]
        wanted = [(kind, *status) for kind in ("draft", "model") for status in statuses]
        assert [(step["model_type"], step["module"], step["status"]) for step in steps] == wanted
        draft = server.http.get("/v1/model").json()["parameters"]["draft"]
        assert (draft["id"], draft["parameters"]["cache_mode"], draft["parameters"]["max_seq_len"]) == ("b", "Q8", 64)
        for headers, names in ((API_KEY, ["b"]), ({}, ["b", "a", "huge"])):
            assert [
                card["id"] for card in server.http.get("/v1/model/draft/list", headers=headers).json()["data"]
            ] == names
        assert len(load(server, "a", draft={"name": "b"})) == 1
        load(server, "b")
        assert [engine.options.draft for engine in engines.started[2:]] == [Drafting()]
        assert server.http.get("/v1/model").json()["parameters"]["draft"] is None


def test_a_draft_that_cannot_be_used_leaves_the_model_running(engines):
    model_folder(Path("outside"))
    content = json.loads(Path("models/b/tokenizer.json").read_text())
    content["model"]["vocab"]["other"] = content["model"]["vocab"].pop("a")
    replace_file(Path("models/b/tokenizer.json"), json.dumps(content))
    faults = {"../outside": "leads out of", str(Path("outside").absolute()): "absolute path", "~": "does not exist"}
    with hosting() as server:
        for name, fault in faults.items():
            response = server.http.post("/v1/model/load", json={"name": "a", "draft_model": {"draft_model_name": name}})
            assert response.status_code == 400 and fault in response.text
        assert "another vocabulary" in str(load(server, "a", draft_model={"draft_model_name": "b"}))
        load(server, "a", draft_model={"draft_model_dir": "."})
        assert len(engines.started) == 1 and engines.started[0].alive


def test_usage_the_log_and_the_cards_report(engines, caplog):
    async def reply(request):
        yield Output(request.id, "ok", (5,), ())
        yield Finished(request.id, "stop", 9, 0, drafts=(6, 2))

    with hosting() as server, caplog.at_level(logging.INFO):
        assert "completion_tokens_details" not in server.complete(prompt="Hi")["usage"]
        assert server.http.get("/props").json()["total_slots"] == 32
        engines.started[0]._script, engines.started[0].info = reply, ModelInfo(64, 64, 384, "", max_batch_size=4)
        details = server.complete(prompt="Hi", n=2)["usage"]["completion_tokens_details"]
        assert details == {"accepted_prediction_tokens": 12, "rejected_prediction_tokens": 4}
        wait_for(lambda: "12 of 16 drafted tokens accepted (75%)" in caplog.text)
        assert server.http.get("/v1/model").json()["parameters"]["max_batch_size"] == 4


@pytest.mark.slow
def test_a_real_server_drafts_with_a_model(tmp_path):
    folder, body = tiny.exl2(tmp_path / "small"), {"prompt": tiny.PROMPT, "max_tokens": 20, "seed": 1}
    flags = "--draft-model-dir", tmp_path, "--draft-model-name", "small", "--dynamic-draft", "false"
    with serving(folder, *flags) as server:
        reply = server.complete(**body)
        assert reply["usage"]["completion_tokens_details"] == {
            "accepted_prediction_tokens": 15,
            "rejected_prediction_tokens": 0,
        }
        server.expect(r"drafts of 4 tokens from small")
        server.expect(r"15 of 15 drafted tokens accepted")
        assert server.http.get("/v1/model").json()["parameters"]["draft"]["id"] == "small"
    with serving(folder) as server:
        assert server.complete(**body)["choices"] == reply["choices"]
