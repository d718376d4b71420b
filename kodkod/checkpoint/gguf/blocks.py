"""The types that a GGUF tensor may have."""

from dataclasses import dataclass

FLOAT_TYPES = ("F32", "F16", "BF16")
_INTEGER_TYPES = ("I8", "I16", "I32", "I64")
_QUANTIZED_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4", "NVFP4"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
)
_UNLISTED = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}  # by the package


@dataclass(frozen=True)
class BlockType:
    """A type, whose blocks of `weights` values take `nbytes` each and run along a row."""

    name: str
    weights: int
    nbytes: int

    @property
    def quantized(self) -> bool:
        return self.name in _QUANTIZED_TYPES


def block_type(number: int) -> BlockType | str:
    """The type with this number, or what to call it if it does not run."""
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
    except ValueError:
        return _UNLISTED.get(number, f"number {number}, of a newer llama.cpp or of a fork")
    if kind.name not in (*FLOAT_TYPES, *_INTEGER_TYPES, *_QUANTIZED_TYPES):
        return kind.name
    return BlockType(kind.name, *gguf.GGML_QUANT_SIZES[kind])
