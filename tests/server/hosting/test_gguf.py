"""GGUF models under model_dir: their names in listings, loads and requests."""

from pathlib import Path

from tests.gguf_files.editing import rewrite
from tests.gguf_files.samples import unpacked
from tests.server.hosting.test_host import hosting, load


def test_files_and_bitrates_are_listed_loaded_and_told_apart(engines):
    flat = unpacked("llama", Path("models"))
    suggested = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.file_type": 15}
    usual = rewrite(flat, Path("models/many/m-Q4_K_M.gguf"), suggested)
    rewrite(flat, Path("models/many/m-Q8_0.gguf"))
    with hosting() as server:
        names = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
        assert {"llama.gguf", "many:Q4_K_M", "many:Q8_0"} <= set(names) and "many" not in names
        tags = {card["name"]: card for card in server.http.get("/api/tags").json()["models"]}
        details = tags["many:Q4_K_M"]["details"]
        assert (details["format"], details["family"], details["quantization_level"]) == ("gguf", "llama", "Q4_K_M")
        assert tags["many:Q4_K_M"]["size"] == usual.stat().st_size

        load(server, "many:Q4_K_M", draft_model={"draft_model_name": "llama.gguf"})
        assert engines.started[-1].options.draft.folder == flat
        assert server.host.model.suggested == {"temperature": 0.6, "top_k": 20}
        for name in ("many", "many/m-Q4_K_M.gguf", "many:q4_k_m", "many:8b", "many:Q8_0", "many", "llama.gguf"):
            server.complete(prompt="Hi", model=name)
        refusal = server.http.post("/v1/model/load", json={"model_name": "many:Q6_K"})
        assert refusal.status_code == 400 and "It has: Q4_K_M, Q8_0" in refusal.text
    assert engines.names == ["a", "many:Q4_K_M", "many:Q8_0", "llama.gguf"]
