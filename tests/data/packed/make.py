"""Writes this folder with the formats' own packers. It needs llama-cpp-python, compressed-tensors, autoawq, auto-round
and nvidia-modelopt, and nothing of kodkod.

`gguf.safetensors` has rows of blocks by type. Each other file has a layer's tensors as on disk, `x`, the product
`expected_y` with the weights that the packer's library decodes, and its quantization_config as metadata.
"""

import ctypes
import json
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

HERE = Path(__file__).parent
GGUF_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *("NVFP4", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"),
)
SQUARE = 128, 128  # outputs and inputs of a layer that can be every matrix of a tiny model
OBLONG = 96, 256


def weights(outputs, inputs):
    """Rows and groups differ in size, so that a scale in the wrong place shows."""
    gains = torch.randn(outputs, inputs // 16).mul(0.4).exp().repeat_interleave(16, 1)
    return (torch.randn(outputs, inputs) + 0.2 * torch.randn(outputs, 1)) * gains * 0.03


def save(name, tensors, decoded, settings):
    x = torch.randn(4, decoded.shape[1]).half()
    tensors = {key: value.detach().clone().contiguous() for key, value in tensors.items()}
    tensors |= {"x": x, "expected_y": x.float() @ decoded.detach().float().T}
    save_file(tensors, HERE / f"{name}.safetensors", {"quantization_config": json.dumps(settings)})


def llama_cpp():
    folder = Path(find_spec("llama_cpp").origin).parent
    quantize = ctypes.CDLL(str(folder / "lib/libggml-base.so")).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    rows, inputs, blocks = 20, 768, {}
    for name in GGUF_TYPES:
        kind, source, importance = gguf.GGMLQuantizationType[name], weights(rows, inputs), torch.rand(inputs) + 0.1
        source[3, :256] = 0
        size, nbytes = gguf.GGML_QUANT_SIZES[kind]
        blocks[name] = torch.zeros(rows, inputs // size * nbytes, dtype=torch.uint8)
        quantize(kind, source.data_ptr(), blocks[name].data_ptr(), 0, rows, inputs, importance.data_ptr())
    save_file(blocks, HERE / "gguf.safetensors")


def rounded(shape, bits, group, symmetric):
    """A layer on an integer grid, with its scales and zero points [outputs, groups]."""
    source, top = weights(*shape), 2**bits - 1
    group = shape[1] if group == -1 else group
    runs = F.pad(source, (0, -shape[1] % group)).unflatten(1, (-1, group))
    scales = ((2 * runs.abs().amax(2) if symmetric else runs.amax(2) - runs.amin(2)) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-runs.amin(2) / scales).round().clamp(1, top)
    codes = (runs / scales[..., None] + zeros[..., None]).round().clamp(0, top)
    linear = torch.nn.Linear(shape[1], shape[0], bias=False)
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)[:, : shape[1]]
    return linear, scales, zeros


def awq():
    package = ModuleSpec("awq", None, is_package=True)  # its __init__ imports models that transformers has dropped
    package.submodule_search_locations = find_spec("awq").submodule_search_locations
    sys.modules["awq"] = module_from_spec(package)
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM as RoundedGemm
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for name, shape, group in (("awq_g32", SQUARE, 32), ("awq_one_group", OBLONG, -1)):
        linear, scales, zeros = rounded(shape, 4, group, False)
        size = shape[1] if group == -1 else group
        packed = WQLinear_GEMM.from_linear(linear, 4, size, False, scales.T, zeros.T)
        decoded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T
        settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
        save(name, packed.state_dict(), decoded, settings)
    linear, scales, zeros = rounded(OBLONG, 4, 128, True)
    packed = RoundedGemm.from_linear(linear, 4, 128, False, scales.T.contiguous(), zeros.T.contiguous(), "cpu")
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "packing_format": "auto_round:auto_awq"}
    save("auto_round_awq", packed.state_dict(), linear.weight, settings)


def auto_round():
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing as packer

    for name, packing, shape, bits, group, symmetric in (
        ("auto_round_2", "auto_round:auto_gptq", OBLONG, 2, 32, True),
        ("auto_round_2_asym", "auto_round", OBLONG, 2, 16, False),
        ("auto_round_3_short_last", "auto_round:auto_gptq", (96, 320), 3, 128, True),
        ("auto_round_4_asym", "auto_round:gptqmodel", OBLONG, 4, 64, False),
        ("auto_round_6_g96", "auto_round:auto_gptq", (96, 192), 6, 96, True),
        ("auto_round_8_asym", "auto_round", OBLONG, 8, -1, False),
        ("gptq_3_asym_actorder", "auto_round:auto_gptq", SQUARE, 3, 32, False),
        ("gptq_8_actorder", "auto_round:auto_gptq", OBLONG, 8, 64, True),
    ):
        linear, scales, zeros = rounded(shape, bits, group, symmetric)
        packed = packer(packing, bits, group, symmetric)(bits, group, shape[1], shape[0], bias=False)
        packed.device = "cpu"
        packed.pack(linear, scales, zeros, None, device="cpu")
        scheme = {"bits": bits, "group_size": group, "sym": symmetric}
        settings = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 128, "sym": True}
        settings["extra_config"] = {"layer": scheme}
        if name.startswith("gptq"):
            packed.register_buffer("g_idx", (torch.randperm(shape[1]) // group).int())
            settings = {"quant_method": "gptq", "desc_act": True} | scheme
        decoded = linear.weight if "short" in name else packed(torch.eye(shape[1])).T  # which fails on a short group
        save(name, packed.state_dict(), decoded, settings)


def compressed_tensors():
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def preset(name):
        return q.preset_name_to_scheme(name, ["Linear"]).weights

    arguments, ints, floats = q.QuantizationArgs, "pack-quantized", "float-quantized"
    for name, layout, shape, args in (
        ("ct_w4a16", ints, OBLONG, arguments(num_bits=4, group_size=128)),
        ("ct_w4a16_asym", ints, SQUARE, arguments(num_bits=4, group_size=32, symmetric=False)),
        ("ct_w4a16_rows", ints, (100, 256), arguments(num_bits=4, strategy="channel", symmetric=False)),
        ("ct_w3a16_asym", ints, OBLONG, arguments(num_bits=3, group_size=64, symmetric=False)),
        ("ct_w8a16", ints, SQUARE, arguments(num_bits=8, strategy="channel")),
        ("ct_w8a16_asym", ints, OBLONG, arguments(num_bits=8, group_size=128, symmetric=False)),
        ("ct_w8a8", "int-quantized", OBLONG, arguments(num_bits=8, strategy="channel")),
        ("ct_fp8_tensor", floats, OBLONG, preset("FP8")),
        ("ct_fp8_rows", floats, SQUARE, preset("FP8_DYNAMIC")),
        ("ct_fp8_ragged_blocks", floats, (160, 320), preset("FP8_BLOCK")),
        ("ct_mxfp8", "mxfp8-quantized", OBLONG, preset("MXFP8A16")),
        ("ct_nvfp4", "nvfp4-pack-quantized", SQUARE, preset("NVFP4A16")),
        ("ct_mxfp4", "mxfp4-pack-quantized", SQUARE, preset("MXFP4A16")),
    ):
        source = weights(*shape).bfloat16()
        tall, wide = args.block_structure or (shape[0] if args.strategy == "tensor" else 1, args.group_size or shape[1])
        tiles = F.pad(source, (0, -shape[1] % wide, 0, -shape[0] % tall)).unflatten(1, (-1, wide))
        low, high = (extreme(tiles.unflatten(0, (-1, tall)), (1, 3)) for extreme in (torch.amin, torch.amax))
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        state = {"weight_global_scale": generate_gparam(low.min(), high.max())} if "nvfp4" in name else {}
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state |= {"weight": source, "weight_scale": scale, "weight_zero_point": zero}
        scheme = q.QuantizationScheme(targets=["Linear"], weights=args, format=layout)
        compressor = BaseCompressor.get_value_from_registry(layout)
        packed = compressor.compress(state, scheme)
        # The library would round what it decodes to BF16.
        if "fp4" in name:
            codes = unpack_fp4_from_uint8(packed["weight_packed"], *shape, dtype=torch.float32)
            scale = compressor._decompress_scale(packed["weight_scale"], torch.float32)
            decoded = dequantize(codes, scale, args=args, global_scale=state.get("weight_global_scale"))
        else:
            wider = {} if "mx" in name else {"weight_scale": packed["weight_scale"].float()}
            decoded = compressor.decompress(packed | wider, scheme)["weight"]
        assert (decoded - source).norm() < 0.3 * source.norm()
        config = q.QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"])
        save(name, packed, decoded, config.model_dump(mode="json"))


def transformers_fp8():
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, shape, block, kind in (
        ("fp8_blocks", (128, 256), (128, 128), "float"),
        ("fp8_small_blocks", SQUARE, (32, 64), "ue8m0"),
    ):
        quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block, scale_fmt=kind))
        packed = {key[2:]: x for key, x in Fp8Quantize(quantizer).convert({"a.weight": weights(*shape)}).items()}
        decoded = Fp8Dequantize(quantizer)._dequantize_one(packed["weight"], packed["weight_scale_inv"], torch.float32)
        save(name, packed, decoded, quantizer.quantization_config.to_dict())


def modelopt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, overall = NVFP4QTensor.quantize(weights(*OBLONG), 16)
    decoded = packed.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    save("modelopt_nvfp4", tensors, decoded, convert_hf_quant_config_format(settings))


if __name__ == "__main__":
    for write in (llama_cpp, awq, auto_round, compressed_tensors, transformers_fp8, modelopt):
        if write.__name__ in sys.argv or len(sys.argv) == 1:
            torch.manual_seed(0)
            write()
