"""One random gated delta-net layer in any format, transformers' version of it, and steps that move its state."""

import json
from dataclasses import replace

import torch
from safetensors.torch import save_file

from kodkod.checkpoint.reader import Checkpoint
from kodkod.engine.formats.registry import find_linear
from kodkod.engine.layers.recurrent.delta_net import StoredDeltaNet
from kodkod.engine.sharding.shards import Shard, Sharder
from kodkod.kernels.ops.attention import Prefill
from kodkod.kernels.ops.recurrent import RecurrentShape, Run, state_step
from kodkod.kernels.reference.dequantize import dequantize
from kodkod.models.specs import DeltaNetSpec, MatrixSpec, NormSpec
from tests import tiny

HIDDEN = 128
SMALL = RecurrentShape(key_heads=2, value_heads=4, key_dim=16, value_dim=32, taps=4)
ODD = RecurrentShape(key_heads=1, value_heads=3, key_dim=21, value_dim=11, taps=3)
REAL = RecurrentShape(key_heads=1, value_heads=2, key_dim=128, value_dim=128, taps=4)  # of each head
CPU = torch.device("cpu")


def _dense(inputs, outputs, gains, generator):
    return {"weight": (torch.randn(outputs, inputs, generator=generator) * gains[:, None]).half()}


def _gptq(inputs, outputs, gains, generator):
    groups = inputs // 32
    return {
        "qweight": tiny._random_words(generator, inputs // 8, outputs),
        "qzeros": torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": (gains * (0.5 + torch.rand(groups, outputs, generator=generator)) / 5).half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // 32,
    }


FORMATS = {"dense": _dense, "exl2": tiny._exl2_linear, "exl3": tiny._exl3_linear, "gptq": _gptq}


class Sample:
    def __init__(self, folder, shape=SMALL, format="dense", plain=torch.float16, hidden=HIDDEN):
        self.folder, self.shape, self.hidden, heads = folder, shape, hidden, shape.value_heads
        sizes = {"in_proj_qkv": (hidden, shape.channels), "in_proj_z": (hidden, shape.width)}
        sizes |= {"out_proj": (shape.width, hidden), "in_proj_b": (hidden, heads), "in_proj_a": (hidden, heads)}
        matrices = [MatrixSpec(f"layer.{name}", *size) for name, size in sizes.items()]
        norm = NormSpec("layer.norm", shape.value_dim, 1e-6)
        self.spec = DeltaNetSpec("layer", *matrices, norm, shape.key_heads, shape.key_dim, shape.taps)
        generator = torch.Generator().manual_seed(0)
        self.tensors = {
            "conv1d.weight": (torch.randn(shape.channels, 1, shape.taps, generator=generator) / 2).to(plain),
            "A_log": torch.linspace(-5, 1, heads),  # from heads that remember hundreds of tokens to ones that forget
            "dt_bias": torch.randn(heads, generator=generator).to(plain),
            "norm.weight": (1 + torch.randn(shape.value_dim, generator=generator) / 4).to(plain),
        }
        for name in ("in_proj_b", "in_proj_a"):
            self.tensors[f"{name}.weight"] = (torch.randn(heads, hidden, generator=generator) / hidden**0.5).to(plain)
        stored = dict(self.tensors)
        for name, (inputs, outputs) in list(sizes.items())[:3]:
            parts = FORMATS[format](inputs, outputs, torch.full((outputs,), inputs**-0.5), generator)
            stored |= {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}
        folder.mkdir(exist_ok=True)
        save_file({f"layer.{name}": tensor for name, tensor in stored.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({}))

    def stored(self, rank=0, split=(1,)):
        sharder = Sharder(Shard(rank, tuple(size / sum(split) for size in split)))
        return StoredDeltaNet(Checkpoint(self.folder), self.spec, sharder)

    def inputs(self, rows, seed=1):
        return torch.randn(rows, self.hidden, generator=torch.Generator().manual_seed(seed)).half().float()

    def expected(self, x):
        """Transformers' results for one sequence."""
        from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig
        from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

        names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
        sizes = {f"linear_{name}": size for name, size in zip(names, self.shape[:5], strict=True)}
        layer = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(hidden_size=self.hidden, rms_norm_eps=1e-6, **sizes), 0)
        weights, checkpoint = dict(self.tensors), Checkpoint(self.folder)
        for matrix in self.spec.matrices:
            linear = find_linear(checkpoint, matrix.name, matrix.in_features, matrix.out_features)
            weight = linear.layer.read("weight") if linear.format.name == "FP16" else dequantize(linear.read(CPU))
            weights[f"{matrix.name.removeprefix('layer.')}.weight"] = weight
        layer.load_state_dict(weights)
        with torch.no_grad():
            return layer(x[None])[0]


def run(layer, x, decodes=(), prefills=(), step=None):
    """decodes: a `Run`'s fields for each. prefills: (source, target, tokens) for each."""
    kernels = layer.kernels
    x = x.to(kernels.device, kernels.dtype)
    return layer(layer.entry.start(x), step or state_step(decodes, prefills, x)).values()[0].float().cpu().clone()


STORY_TOKENS, STORY_SLOTS, STORY_RECORDS = 36, 5, 9


def story(layer, x):
    """Takes one sequence of STORY_TOKENS through every kind of step. Returns the results, and the token of each."""
    layer.recurrence.allocate_records(STORY_RECORDS)
    steps = [
        ([(0, 1)], [(0, 2, 19)], [0, *range(19)]),
        ([(1, 1), (2, 3), (0, 0)], [(2, 4, 2)], [1, 19, 0, 19, 20]),  # a snapshot that two rows start from
        # A draft that leaves a snapshot and ends wrongly, padding, and a result that is dropped.
        ([Run(4, 4, 21, range(0), range(1, 7), (2, 5)), (0, 0), (2, 0)], [], [*range(21, 27), 9, 0, 19]),
        # All its right tokens are applied while the next draft is recorded. Others go on from its snapshot.
        ([(1, 1), Run(4, 4, 27, range(1, 6), range(7, 9)), Run(5, 0, 25, range(3, 4))], [], [2, 27, 28, 29, 25]),
        ([Run(4, 4, 29, range(7, 8))], [(5, 5, 6), (2, 0, 3)], [29, *range(24, 30), 19, 20, 21]),
        ([(3, 2), (5, 5), (1, 1)], [], [20, 30, 3]),
    ]
    results = [run(layer, x[tokens], decodes, prefills) for decodes, prefills, tokens in steps]
    results[2] = results[2][[*range(6), 7, 8]]  # without the wrong guess
    del steps[2][2][6]
    tokens = [token for _, _, tokens in steps for token in tokens]
    # A prefill that leaves two snapshots on its way, and decodes from each.
    stopping = state_step([], [(4, 4, 0), (4, 1, 0), (1, 2, 0)], x.to(layer.kernels.device))
    results.append(run(layer, x[30:35], step=replace(stopping, prefills=(Prefill(5, 35, (2, 3)),))))
    results.append(run(layer, x[[32, 33, 35]], [(4, 4), (1, 1), (2, 2)]))
    return torch.cat(results), [*tokens, *range(30, 35), 32, 33, 35]


def assert_drafts_change_no_bits(layer, x, accepted=(2, 0, 5, 1), drafted=5):
    """Each draft has so many right tokens. The results, and the state at the end, are those of single tokens."""
    count, recurrence = sum(accepted) + len(accepted) + 1, layer.recurrence
    recurrence.allocate_records(2 * drafted)
    alone = torch.cat([run(layer, x[at, None], [Run(min(at, 1), 1, at)]) for at in range(count)])
    at, applied = 0, range(0)
    for index, right in enumerate(accepted):
        recorded = range(index % 2 * drafted, 2 * drafted)[:drafted]
        rows = torch.cat([x[at : at + right + 1], -x[: drafted - right]])
        got = run(layer, rows, [Run(min(2 * at, 2), 2, at, applied, recorded)])
        assert torch.equal(got[: right + 1], alone[at : at + right + 1])
        at, applied = at + right + 1, recorded[:right]
    assert torch.equal(run(layer, x[at, None], [Run(2, 2, at, applied)]), alone[at:])
    assert torch.equal(*recurrence.states[:2]) and torch.equal(*recurrence.history[:2])


def fill(step, *decodes, prefills=()):
    """Writes another step of the same shape into the tensors of one that was captured."""
    tensors = [
        (*each.states, each.depths, *each.records, each.positions)
        for each in (step, state_step(decodes, prefills, step.positions))
    ]
    for place, values in zip(*tensors, strict=True):
        place.copy_(values)


def assert_nans_stay_in_their_sequence(layer, x):
    clean = run(layer, x[:6], [(0, 0), (0, 2)], [(0, 0, 4)])
    spoilt = x[:9].clone()
    spoilt[[0, 2, 3, 4]] = torch.nan
    got = run(layer, spoilt, [(0, 1), (0, 2)], [(0, 3, 3), (0, 4, 4)])
    assert got[[0, 2, 3, 4]].isnan().all() and got[[1, 5, 6, 7, 8]].isfinite().all()
    torch.testing.assert_close(run(layer, x[:6], [(0, 1), (0, 2)], [(0, 3, 4)]), clean, atol=0, rtol=0)
    assert run(layer, x[:4], [(1, 1), (3, 3), (2, 2), (4, 4)]).isfinite().all()
