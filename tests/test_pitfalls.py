"""The known ways in which servers of this kind fail. Each has a test: one named test_pN_..., or one listed here."""

import re
from functools import cache
from pathlib import Path

import pytest

PITFALLS = """
    split UTF-8, leading space, stop strings, final chunk and usage, delivery, double BOS, EOS lists, padded vocabulary,
    template location, template functions, raise_exception, content parts, tool history, tool-call shape,
    tool-call parsing, tool value types, reasoning tags, JSON schema, bad schema, -inf logprobs, echo, NaN,
    bias id range, ignored samplers, seeds, context overflow, disconnect, generator exception, load and unload races,
    leaks, prefix cache, Q4 keys, broken YAML, blank values, loose types, empty main branch, damaged files, stale index,
    cache symlinks, rope, GPTQ zeros, template injection, path traversal, unsafe loading, SSRF, ReDoS, authentication,
    CORS
"""
NAMES = dict(enumerate(map(str.strip, PITFALLS.split(",")), 1))

# Where a pitfall has several sides, these cover those that no test with its number does.
COVERED_BY = {
    2: ["the_first_space_survives"],
    7: ["every_configured_end_token_stops"],
    8: ["ids_that_the_tokenizer_lacks_are_never_sampled_or_listed"],
    28: ["a_fault_in_the_model_fails_only_its_request"],
    31: ["a_warm_prompt_equals_a_cold_one", "nothing_is_reused_across_models"],
    32: [
        "huge_key_biases_ruin_4_bit_keys_unless_they_are_fitted",
        "keys_that_no_fit_can_save_get_a_warning_whose_advice_ends_it",
    ],
    36: ["empty_main_branch"],
    37: ["lfs_pointer", "cut_shard", "bad_header_entry", "a_failed_load_does_not_lose_the_model"],
    38: ["stale_index_and_a_layer_spread_over_shards"],
    39: ["cache_snapshot_of_links"],
    40: [
        "rope_matches_transformers_at_long_positions",
        "logits_match_transformers",
        "bad_config_is_refused_from_headers",
    ],
    41: ["gptq_versions_give_the_plain_logits"],
    44: ["pickled_weights_are_not_loaded"],
}


@cache
def all_tests():
    sources = (path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("test_*.py"))
    return {name for source in sources for name in re.findall(r"(?m)^def test_(\w+)", source)}


def test_the_list_is_whole():
    assert len(NAMES) == 48 and COVERED_BY.keys() <= NAMES.keys()


@pytest.mark.parametrize("number", NAMES, ids=[f"P{number} {name}" for number, name in NAMES.items()])
def test_a_pitfall_has_its_tests(number):
    listed = set(COVERED_BY.get(number, ()))
    assert not listed - all_tests(), "a listed test is gone"
    assert listed or any(name.startswith(f"p{number}_") for name in all_tests())
