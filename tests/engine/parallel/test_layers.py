"""Whole models in shares: their logits, their collectives, what each rank reads and what it holds."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.synthetic.checkpoint import synthetic_checkpoint
from kodkod.errors import KodkodError
from kodkod.protocol.types import Adapter, CacheMode
from tests import tiny
from tests.cases import crossed, slow_but
from tests.engine.forward import load, logits, step
from tests.engine.lora.adapters import random_adapter
from tests.engine.parallel.models import BUILDERS, EXL2, EXL3, ROUNDING, SPLITS, build
from tests.engine.parallel.threads import Ranks
from tests.kernels.device import DEVICE, WIDE, marked

TOKENS = [*range(40, 70), 0, 383, 127, 128, 255, 256]  # with those at the ends of each rank's vocabulary


def shared_logits(folder, split, tokens=TOKENS, **settings):
    return Ranks(folder, split, **settings).run(lambda model: logits(model, tokens, chunk=17, decodes=2))


@pytest.mark.parametrize(("format", "split"), crossed(["exl2", "exl3"], SPLITS), ids=str)
def test_converted_checkpoints_give_their_logits(format, split):
    folder, tolerance = {"exl2": (EXL2, 0.02), "exl3": (EXL3, 0.05)}[format]
    expected = load_file(folder / "expected.safetensors")
    got = shared_logits(folder, split, expected["input_ids"][0].tolist())
    torch.testing.assert_close(got, expected["logits"][0], atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["tuned", "portable"])
@pytest.mark.parametrize("split", [(1, 1), (1, 4, 2)], ids=str)
@pytest.mark.parametrize("folder", [EXL2, EXL3], ids=["exl2", "exl3"])
@marked(WIDE)
def test_the_triton_kernels_give_them_too(folder, split, backend_name):
    expected = load_file(folder / "expected.safetensors")
    got = shared_logits(folder, split, expected["input_ids"][0, :20].tolist(), device=DEVICE, kernels=backend_name)
    torch.testing.assert_close(got, expected["logits"][0, :20], atol=0.1, rtol=0)


MODELS = {
    "tied, head norms": ((1, 1), "qwen3", {"tie_word_embeddings": True}),
    "biases": ((3, 1), "llama", {"attention_bias": True, "mlp_bias": True}),
    "two KV heads": ((1, 1, 1), "qwen2", {"num_key_value_heads": 2}),
    "one KV head, a window": ((1, 4, 2), "mistral", {"sliding_window": 20, "num_key_value_heads": 1}),
}


@pytest.mark.parametrize(("format", "model"), crossed(BUILDERS, MODELS))
def test_shares_add_up_to_the_single_device(tmp_path, format, model):
    split, family, overrides = MODELS[model]
    folder = build(tmp_path, format, family, **overrides)
    torch.testing.assert_close(shared_logits(folder, split), logits(load(folder), TOKENS), atol=ROUNDING, rtol=0)


def test_each_head_keeps_its_own_norm(tmp_path):
    folder, generator = build(tmp_path, "exl2", "qwen3"), torch.Generator().manual_seed(0)
    norms = {"q_norm": torch.rand(6, 64, generator=generator), "k_norm": torch.rand(3, 64, generator=generator)}
    tiny.edit_tensors(folder, {f"model.layers.0.self_attn.{name}.weight": 2 * x for name, x in norms.items()})
    torch.testing.assert_close(shared_logits(folder, (1, 2)), logits(load(folder), TOKENS), atol=ROUNDING, rtol=0)


@pytest.mark.parametrize("folder", slow_but([EXL2, EXL3], EXL2), ids=["exl2", "exl3"])
def test_a_q4_cache_differs_far_less_than_it_loses(folder):
    exact, alone = (logits(load(folder, cache_mode=CacheMode(bits, bits)), TOKENS) for bits in (16, 4))
    shared = shared_logits(folder, (1, 4, 2), cache_mode=CacheMode(4, 4))
    assert (shared - alone).norm() < 0.1 * (exact - alone).norm()


@pytest.mark.parametrize("format", slow_but(BUILDERS, "exl2", "exl3"))
def test_adapters_are_cut_like_their_matrices(tmp_path, format):
    folder, generator = build(tmp_path / "model", format), torch.Generator().manual_seed(0)
    shapes = {"lm_head.weight": (384, 192), "model.embed_tokens.weight": (384, 192), "model.norm.weight": (192,)}
    shapes |= {"model.embed_tokens.lora_embedding_A": (4, 384), "model.embed_tokens.lora_embedding_B": (192, 4)}
    shapes |= {"lm_head.lora_A.weight": (4, 192), "lm_head.lora_B.weight": (384, 4)}
    shapes |= {f"model.layers.0.mlp.{m}_proj.lora_B.bias": (n,) for m, n in (("up", 448), ("down", 192))}
    extras = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    adapters = (Adapter(random_adapter(tmp_path / "lora", folder, tensors=extras), 0.5),)
    expected = logits(load(folder, adapters=adapters), TOKENS)
    torch.testing.assert_close(shared_logits(folder, (1, 4, 2), adapters=adapters), expected, atol=ROUNDING, rtol=0)


@pytest.mark.parametrize(
    ("format", "sums", "gathers"),
    [("plain", 2, 0), ("exl3", 2, 0), ("gptq", 2, 0), ("exl2", 1, 2), ("act-order", 1, 2)],
)
def test_two_collectives_a_layer_and_a_gather_for_act_order(tmp_path, format, sums, gathers):
    ranks = Ranks(build(tmp_path, format, num_hidden_layers=3), (1, 1))
    ranks.run(lambda model: step(model, [5]))
    assert ranks.collectives[1].calls == {"broadcast": 1, "add_up": 1 + 3 * sums, "gather": 3 * gathers + 1}


class Metered(Checkpoint):
    """Counts the bytes that come out of the files."""

    copied = 0

    def read(self, name, device="cpu"):
        return self._count(super().read(name, device))

    def _pick(self, name, indices, device):
        return self._count(super()._pick(name, indices, device))

    def _count(self, tensor):
        self.copied += tensor.nbytes
        return tensor


@pytest.mark.parametrize("format", ["plain", "exl2", "exl3", "gptq"])
def test_a_rank_reads_only_its_share(tmp_path, format):
    wide = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 4}
    folder = build(tmp_path, format, **wide, head_dim=128, vocab_size=1024, num_hidden_layers=1)
    checkpoints = [Metered(folder), Metered(folder)]
    Ranks(iter(checkpoints).__next__, (3, 1))
    whole = (folder / "model.safetensors").stat().st_size
    assert [checkpoint.copied / whole for checkpoint in checkpoints] == pytest.approx([0.75, 0.25], abs=0.04)


def test_a_file_that_shrinks_while_a_part_is_read(tmp_path):
    checkpoint = Checkpoint(tiny.dense(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(KodkodError, match="changed while it was being read"):
        checkpoint.read_part("lm_head.weight", slice(0, 8))


def test_a_synthetic_model_is_cut_like_a_stored_one():
    def open_model():
        return synthetic_checkpoint("tiny", "exl2", 4.0)

    expected = Ranks(open_model, (1,)).run(lambda model: logits(model, TOKENS[:20]))
    torch.testing.assert_close(shared_logits(open_model, (1, 1), TOKENS[:20]), expected, atol=ROUNDING, rtol=0)


def test_exl3_cannot_feed_a_permuted_matrix(tmp_path):
    folder, down = build(tmp_path / "exl3", "exl3"), "model.layers.0.mlp.down_proj."
    other = load_file(build(tmp_path / "exl2", "exl2") / "model.safetensors")
    tiny.edit_tensors(folder, {name: tensor for name, tensor in other.items() if name.startswith(down)})
    with pytest.raises(KodkodError, match=r"gate_proj .* is EXL3, but feeds .* Turn tensor_parallel off"):
        Ranks(folder, (1, 1))


@pytest.mark.slow
def test_the_benchmark_counts_what_a_layer_needs():
    command = sys.executable, "-m", "benchmarks.collective_costs", "--shapes", "llama-2-7b", "--ranks", "2"
    table = subprocess.run(command, cwd=tiny.VECTORS.parents[2], capture_output=True, text=True).stdout
    megabytes = (4 + 2 * 4096 + 32 * 2 * 2 * 4096 + 32000) / 2**20  # the token, its row, the layers, half the logits
    assert f"| EXL3 | 2 | {3 + 32 * 2} | {megabytes:.2f} |" in table and f"| EXL2 | 2 | {3 + 32 * 3} |" in table
