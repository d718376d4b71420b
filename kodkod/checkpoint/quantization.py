"""A quantizer's settings, and the refusal of those that would change what its tensors mean. Free of torch.

Each matrix is recognised by its own tensors, so lists of ignored layers are not needed. Settings that round activations
or the cache are passed over, which only makes the result more exact.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from kodkod.errors import KodkodError
from kodkod.system.files import is_present, read_json, read_optional_json

WHAT_RUNS = (
    "Download an EXL3, EXL2, GGUF, GPTQ, AWQ, FP8 or FP4 version of the model, or its original safetensors weights."
)
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
"""The files in which quantizers leave the settings that config.json lacks, and the method that each stands for."""

INTEGER_WIDTHS = (2, 3, 4, 5, 6, 8)

Settings = Mapping[str, Any]

_AUTO_ROUND = ("auto-round", "intel/auto-round")
_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
    **dict.fromkeys(("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static"), "floats"),
}
_AUTO_ROUND_INTEGERS = ("int", "int_sym", "int_asym")
_AUTO_ROUND_FLOATS = ("fp", "fp8", "mx_fp", "mx_fp4", "mx_fp8", "nv_fp", "nv_fp4")
_ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config", "transform_config")
_COMPRESSED_LAYOUTS = (
    *("dense", "mixed-precision", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MIXED_PRECISION"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
)


@dataclass(frozen=True)
class Quantization:
    """What the settings say that a matrix's tensors do not."""

    layout: str  # gptq or gptq_v2, if the tensors are GPTQ's
    act_order: bool
    symmetric: bool  # every layer is said to be
    asymmetric: bool  # some layer is said not to be
    mixes_widths: bool  # some layer has neither 4 bits nor 16
    by_gptqmodel: bool
    group_sizes: frozenset[int]  # all that are named, in inputs
    group_by_layer: Mapping[str, int]
    block_heights: frozenset[int]  # in outputs

    @classmethod
    def of(cls, settings: Settings) -> "Quantization":
        schemes = _schemes(settings)
        shapes = [
            scheme.get(key) for scheme in schemes for key in ("weight_block_size", "block_structure", "group_size")
        ]
        blocks = [shape for shape in shapes if isinstance(shape, list) and len(shape) == 2]
        sizes = [*shapes, settings.get("q_group_size"), *(block[1] for block in blocks)]
        by_layer = {name: _object(own).get("group_size") for name, own in _object(settings.get("extra_config")).items()}
        asymmetric = any(scheme.get("sym") is False for scheme in schemes)
        return cls(
            layout=_gptq_layout(settings),
            act_order=any(
                each.get("desc_act") or each.get("actorder") in ("group", "dynamic", True) for each in schemes
            ),
            symmetric=settings.get("sym") is True and not asymmetric,
            asymmetric=asymmetric,
            mixes_widths=any(scheme.get("bits") in (2, 3, 5, 6, 8) for scheme in schemes),
            by_gptqmodel="gptqmodel" in str(_object(settings.get("meta")).get("quantizer")).lower(),
            group_sizes=frozenset(filter(_is_size, sizes)),
            group_by_layer={name: size for name, size in by_layer.items() if _is_size(size)},
            block_heights=frozenset(filter(_is_size, (block[0] for block in blocks))),
        )


def read_settings(folder: Path | None, config: Mapping[str, Any]) -> Settings:
    """The settings in config.json and, where that is silent, those in the quantizer's own file in `folder`."""
    places = config, _object(config.get("text_config") or config.get("llm_config"))
    keys = "quantization_config", "compression_config", "quantization"
    own = next((_object(place[key]) for place in places for key in keys if place.get(key)), {})
    for name, method in SETTINGS_FILES.items():
        if folder is None or not is_present(folder / name):
            continue
        if not own:
            content = read_json(folder / name)
            return {"quant_method": method, **content, **_object(content.get("quantization"))}
        if method == "gptq" and _method(own) in ("", "gptq", *_AUTO_ROUND):
            return {**read_optional_json(folder / name), **own}
    return own


def check_quantization(where: str, config: Mapping[str, Any], folder: Path | None = None) -> None:
    """Refuse a model whose quantization belongs to another runtime."""
    settings = read_settings(folder, config)
    method = _method(settings)
    if method not in _FAULTS:
        label = method.upper() if len(method) <= 4 else method
        raise KodkodError(f"{where} is quantized with {label:.40}, which kodkod does not run. {WHAT_RUNS}")
    if fault := next(_FAULTS[method](settings), None):
        raise KodkodError(f"{where} is {fault:.200}, which kodkod does not run. {WHAT_RUNS}")


def quantization_label(settings: Settings) -> str:
    """A short name for the format, such as W4A16 or FP8, or none if the settings name no quantization."""
    method = _method(settings)
    if isinstance(bits := settings.get("bits", settings.get("w_bit")), int | float) and method:
        return f"{method.upper()} {bits}bpw"
    if method == "compressed-tensors":
        return "+".join(dict.fromkeys(map(_weights_label, filter(None, _schemes(settings)[1:]))))
    return str(settings.get("quant_algo") or method).upper()


def _weights_label(weights: Settings) -> str:
    bits, group = weights.get("num_bits", 8), weights.get("group_size")
    if weights.get("type") != "float":
        return f"W{bits}A16"
    return f"{'MX' if group == 32 else 'NV' if bits == 4 else ''}FP{bits}"


def _gptq_layout(settings: Settings) -> str:
    """How a quantizer's settings say that its tensors are packed: gptq, gptq_v2, or another runtime's name."""
    if _method(settings) in _AUTO_ROUND:
        packing = str(settings.get("packing_format"))
        return _AUTO_ROUND_PACKINGS.get(packing, packing)
    if settings.get("is_marlin_format"):
        return "marlin"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq")


def _schemes(settings: Settings) -> list[Settings]:
    """The settings of the whole model, followed by those that some of its layers have instead."""
    by_layer = [_object(each) for key in ("extra_config", "dynamic") for each in _object(settings.get(key)).values()]
    groups = [_object(_object(group).get("weights")) for group in _object(settings.get("config_groups")).values()]
    return [settings, *by_layer, *groups]


def _object(value: object) -> Settings:
    return value if isinstance(value, dict) else {}


def _is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0


def _method(settings: Settings) -> str:
    if method := settings.get("quant_method"):
        return str(method).lower().replace("compressed_tensors", "compressed-tensors")
    if settings.keys() <= {"bits", "group_size", "mode"} and "group_size" in settings:
        return "mlx"
    return "modelopt" if "quant_algo" in settings else "compressed-tensors" if "sparsity_config" in settings else ""


def _gptq(settings: Settings) -> Iterator[str]:
    if settings.get("bits", 4) not in INTEGER_WIDTHS:
        yield f"{settings['bits']}-bit GPTQ"
    if (layout := _gptq_layout(settings)) not in ("gptq", "gptq_v2"):
        yield f"GPTQ repacked as '{layout}'"


def _awq(settings: Settings) -> Iterator[str]:
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        yield f"{bits}-bit AWQ"
    for key in ("version", "format", "checkpoint_format"):
        if (version := str(settings.get(key) or "gemm").lower()) != "gemm":
            yield f"AWQ in the version '{version}' instead of 'gemm'"
    if settings.get("backend") == "llm-awq":
        yield "AWQ packed for 'llm-awq'"


def _auto_round(settings: Settings) -> Iterator[str]:
    if not settings.get("packing_format"):
        yield "an AutoRound model with no packing_format"
    if (layout := _gptq_layout(settings)) not in _AUTO_ROUND_PACKINGS.values():
        yield f"an AutoRound model packed as '{layout}'"
    if any(map(settings.get, _ROTATIONS)):
        yield "an AutoRound model with rotated activations"
    for scheme in _schemes(settings):
        bits, kind = scheme.get("bits") or settings.get("bits") or 4, scheme.get("data_type")
        if bits in (16, 32):
            continue
        if layout == "floats":
            if kind not in (None, *_AUTO_ROUND_FLOATS) or bits not in (4, 8):
                yield f"an AutoRound model with {bits}-bit weights of the type '{kind}', packed as floats"
        elif kind not in (None, *_AUTO_ROUND_INTEGERS):
            yield f"an AutoRound model with weights that are not integers ('{kind}'), packed as '{layout}'"
        elif scheme.get("act_bits") not in (None, 16, 32):
            yield "an AutoRound model packed for quantized activations"
        elif bits not in ((4,) if layout == "awq" else INTEGER_WIDTHS):
            yield f"an AutoRound model with {bits}-bit weights, packed as '{layout}'"


def _compressed_tensors(settings: Settings) -> Iterator[str]:
    model = "a compressed-tensors model"
    transforms = settings.get("transform_config")
    if _object(transforms).get("config_groups", transforms):
        yield f"{model} with transforms (transform_config)"
    if (layout := _object(settings.get("sparsity_config")).get("format") or "dense") != "dense":
        yield f"{model} with sparsity, stored as '{layout}'"
    if settings.get("moe_sparsity_config"):
        yield f"{model} with pruned experts (moe_sparsity_config)"
    for group in (settings, *map(_object, _object(settings.get("config_groups")).values())):
        if (layout := group.get("format") or "dense") not in _COMPRESSED_LAYOUTS:
            yield f"{model} in the format '{layout}'"
    for weights in _schemes(settings)[1:]:
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if not ((kind == "int" and bits in INTEGER_WIDTHS) or (kind == "float" and bits in (4, 8))):
            yield f"{model} with {bits}-bit weights of the type '{kind}'"


def _modelopt(settings: Settings) -> Iterator[str]:
    for scheme in (settings, *map(_object, _object(settings.get("quantized_layers")).values())):
        if (algorithm := str(scheme.get("quant_algo") or "FP8").upper()) not in _MODELOPT_ALGORITHMS:
            yield f"a ModelOpt model in {algorithm}"
        if scheme.get("pre_quant_scale"):
            yield "a ModelOpt model with scaled inputs (pre_quant_scale)"


def _fp8(settings: Settings) -> Iterator[str]:
    if (kind := settings.get("fmt") or "e4m3") != "e4m3":
        yield f"FP8 of the kind '{kind}'"
    if (kind := settings.get("expert_dtype") or "fp8") != "fp8":
        yield f"FP8 with the expert_dtype '{kind}'"


_FAULTS: dict[str, Callable[[Settings], Iterator[str]]] = {
    **dict.fromkeys(("", "exl2", "exl3", "mxfp4"), lambda settings: iter(())),
    **dict.fromkeys(_AUTO_ROUND, _auto_round),
    **dict.fromkeys(("modelopt", "modelopt_fp4"), _modelopt),
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
}
"""For each quant_method that runs, what its settings ask for that does not."""
