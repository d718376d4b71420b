"""The kernels, compiled for processors that are not here."""

import pytest
from llvmlite import binding, ir

from kodkod.kernels.checks.random_weights import block_fields
from kodkod.kernels.cpu.attention.heads import AttentionShape, append
from kodkod.kernels.cpu.attention.layout import Side
from kodkod.kernels.cpu.jit.code import I64, Code
from kodkod.kernels.cpu.jit.compiler import write
from kodkod.kernels.cpu.jit.isa import ISAS
from kodkod.kernels.cpu.matmul.block_kernels import levels_of, multiply_blocks
from kodkod.kernels.cpu.matmul.grouped_kernels import multiply_section
from kodkod.kernels.ops.blocks.schemes import SCHEMES


def assembly(kernel, constants, name, triple, processor):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(processor)
    except RuntimeError:
        pytest.skip(f"this build of LLVM cannot compile for {triple}")
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64]), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    write(Code(builder, next(isa for isa in ISAS if isa.name == name), triple), kernel, constants, *function.args)
    builder.ret_void()
    return machine.emit_assembly(binding.parse_assembly(str(module)))


@pytest.mark.parametrize(
    ("name", "triple", "processor", "instruction"),
    [
        ("avx512-vnni", "x86_64-linux-gnu", "cascadelake", "vpdpbusd\t%zmm"),
        ("avx-vnni", "x86_64-linux-gnu", "alderlake", "{vex}\tvpdpbusd"),
        ("avx2", "x86_64-linux-gnu", "haswell", "vpmaddubsw"),
        ("generic", "x86_64-linux-gnu", "x86-64", "pmullw"),
        ("neon-dot", "aarch64-linux-gnu", "neoverse-n1", "sdot"),
        ("generic", "aarch64-linux-gnu", "cortex-a53", ".8h"),
    ],
)
def test_products_use_vectors_and_nothing_calls_a_library(name, triple, processor, instruction):
    product = assembly(multiply_section, {"bits": 4, "affine": True, "halves": False}, name, triple, processor)
    cache = assembly(append, {"shape": AttentionShape(32, 1, Side(4, 1), Side(16, 1), True)}, name, triple, processor)
    assert instruction in product
    assert not [line for line in (product + cache).splitlines() if line.startswith(("\tcall", "\tbl\t"))]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("name", "triple", "processor", "look_up"),
    [
        ("avx-vnni", "x86_64-linux-gnu", "alderlake", "vpshufb"),
        ("avx2", "x86_64-linux-gnu", "haswell", "vpshufb"),
        ("generic", "x86_64-linux-gnu", "x86-64", "pandn"),
        ("neon-dot", "aarch64-linux-gnu", "neoverse-n1", "tbl"),
        ("generic", "aarch64-linux-gnu", "cortex-a53", ".16b"),
    ],
)
def test_tables_grids_and_fp8_call_no_library(name, triple, processor, look_up):
    schemes = [block_fields(SCHEMES[each], 32, 1).scheme for each in ("NVFP4", "IQ3_S", "FP8")]
    variants = [{"scheme": scheme, "levels": levels_of(scheme)[0], "factored": True} for scheme in schemes]
    products = [assembly(multiply_blocks, constants, name, triple, processor) for constants in variants]
    assert look_up in products[0]
    assert not [line for line in "".join(products).splitlines() if line.startswith(("\tcall", "\tbl\t"))]
