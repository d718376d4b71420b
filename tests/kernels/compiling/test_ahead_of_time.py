"""Every kernel compiles for every supported card."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.ahead_of_time import lanes_kept
from benchmarks.kernel_costs import late_loads
from kodkod.ipc.pool import Fault, Pool, PoolCall
from kodkod.kernels.gpu.runtime.toolchain import TRITON_RELEASES, triton_version
from tests import families
from tests.vectors import VECTORS

ROOT = Path(__file__).parents[3]
CAPABILITIES = ["75", "80", "86", "89", "90", "120"]
NOT_ON_TURING = {"scale_rows", "round_rows", "trellis_int8", "tile_matmul", "batch_matmul", "attend_pages"}


def output_of(module, *arguments, **variables):
    """In a process of its own."""
    environment = os.environ | variables
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def run():
    """As `output_of`, in one process for all, since starting takes longer than most of them."""

    def run(module, *arguments):
        result = pool.call(PoolCall("tests.kernels.compiling.as_main:run", (module, *map(str, arguments))))
        assert not isinstance(result, Fault), result.log
        return result

    with Pool(1, 3600, os.environ) as pool:
        yield run


def kernel_names():
    sources = "".join(path.read_text() for path in (ROOT / "kodkod/kernels").rglob("*.py"))
    return set(re.findall(r"\blaunch\(\s*(?:\w+\.)?(\w+),", sources))


def test_unspecialized_arguments_exist():
    """Triton ignores a name that is no parameter, and would compile anew for some of its values."""
    sources = "".join(path.read_text() for path in (ROOT / "kodkod/kernels").rglob("*.py"))
    for name, names in re.findall(r"^(_[A-Z]+) = (\[.*\])$", sources, re.MULTILINE):  # lists that kernels share
        sources = sources.replace(f"do_not_specialize={name})", f"do_not_specialize={names})")
    kernels = re.findall(r"do_not_specialize=\[(.*?)\]\s*\)\ndef (\w+)\((.*?)\):", sources, re.DOTALL)
    assert len(kernels) == sources.count("do_not_specialize=")
    for names, kernel, parameters in kernels:
        assert set(re.findall(r"\w+", names)) <= set(re.findall(r"\w+", parameters)), kernel


def compile_all(run, *arguments):
    lines = run("benchmarks.compile_all", *arguments).splitlines()
    absent = NOT_ON_TURING if "75" in arguments else set()
    assert {line.split()[1] for line in lines} == kernel_names() - absent


# sm_80 and sm_89 run the same code as sm_86.
@pytest.mark.parametrize(
    "capability", ["86", *(pytest.param(sm, marks=pytest.mark.slow) for sm in ("75", "90", "120"))]
)
def test_every_kernel_compiles(run, capability):
    compile_all(run, capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_variant_compiles(run, capability):
    compile_all(run, "--every-variant", capability)


@pytest.mark.parametrize("backend_name", ["tuned", pytest.param("portable", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("converter", "cache_mode"), [("exl2", "Q4"), pytest.param("exl3", "FP16", marks=pytest.mark.slow)]
)
def test_requests_use_only_the_variants_that_were_tried_at_load(run, converter, cache_mode, backend_name):
    folder = VECTORS / converter / "tiny-llama"
    assert run("tests.kernels.compiling.late_compiles", folder, backend_name, cache_mode).split() == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("converter", ["exl2", "exl3"])
def test_any_mix_of_chosen_products_is_compiled_at_load(run, converter, seed):
    assert run("tests.kernels.compiling.late_products", VECTORS / converter / "tiny-llama", seed).split() == []


@pytest.mark.slow
@pytest.mark.parametrize("release", [None, "{}.{}.0".format(*TRITON_RELEASES[0])], ids=["installed", "oldest"])
def test_tritons_launcher_delivers_every_parameter(tmp_path, release):
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    if release:
        variables["PYTHONPATH"] = str(tmp_path / "packages")
        output_of("pip", "install", "--no-deps", "--no-compile", "-t", variables["PYTHONPATH"], f"triton=={release}")
    version, *launched = output_of("tests.kernels.compiling.real_launches", tmp_path, **variables).split()
    assert (version, set(launched)) == (release or triton_version(), kernel_names())


CEILINGS = {
    "exl2-4bit-rows1": 2.3,
    "exl2-3bit-rows1": 2.5,
    "exl2-4bit-rows16": 2.5,
    "exl3-mul1-k4-rows1": 2.7,
    "exl3-mul1-k3-rows1": 3.3,
    "exl3-mul1-k4-rows8": 3.9,
    "exl3-mul1-k4-rows16": 4.8,
    "exl3-mcg-k4-rows1": 3.8,
    "attention-q4": 2.7,
    "attention-q4-rows8": 2.7,
}
NEAREST = {
    "exl2-mixed-8-4-3-rows1": "exl2-3bit-rows1",
    "exl2-mixed-6-3-2-rows1": "exl2-3bit-rows1",
    "exl2-mixed-6-5-rows1": "exl2-4bit-rows1",
    "exl2-mixed-8-5-4-rows16": "exl2-4bit-rows16",
    "gptq-rows1": "exl2-4bit-rows1",
    "exl3-mul1-k3.5-rows1": "exl3-mul1-k3-rows1",
    "exl3-mul1-k2.5-rows1": "exl3-mul1-k3-rows1",
}


def costs_under_their_ceilings(output, capabilities, names):
    report = json.loads(output)
    report.pop("step_bytes", None)
    assert report.pop("verify_bytes_ratio", 1) <= 1.1  # which only a run of every case has
    assert report.pop("sampling_launches") == 3
    assert report.pop("launches_per_layer") == {"exl2": 5, "exl3": 5}
    assert list(report) == [f"sm_{number}" for number in capabilities]
    for target, cases in report.items():
        for name, cost in cases.items():
            assert (cost["spill_bytes"], cost["late_loads"]) == (0, 0), (target, name)
            assert cost["registers"] <= 128 or name not in CEILINGS, (target, name)
    for name in names:
        assert 2 < report["sm_86"][name]["instructions_per_weight"] <= CEILINGS[name.removesuffix("-key-bias")], name
    return report


def test_each_tuned_kernel_stays_under_its_ceiling(run):
    names = "exl2-4bit-rows1", "exl3-mul1-k4-rows1", "attention-q4"
    output = run("benchmarks.kernel_costs", "--json", "--sm=86", *(f"--case={name}" for name in names))
    costs_under_their_ceilings(output, ["86"], names)


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [["86"], CAPABILITIES], ids=["sm_86", "all"])
def test_kernel_costs_stay_under_their_ceilings(chosen):
    output = output_of("benchmarks.kernel_costs", "--json", *(f"--sm={number}" for number in chosen))
    for target, cases in costs_under_their_ceilings(output, chosen, [*CEILINGS, "attention-q4-key-bias"]).items():
        instructions = {name: cost["instructions_per_weight"] for name, cost in cases.items()}
        for name, nearest in NEAREST.items():
            assert instructions[name] <= 1.25 * instructions[nearest], (target, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "halves", "integers"),
    [
        ("86", "HMMA.16816.F16", "IMMA.16832.S8.S8"),
        ("90", "HGMMA.64x128x16.F16", "IGMMA.64x128x32.S8.S8"),
        ("120", "HMMA.16816.F16", "IMMA.16832.S8.S8"),
    ],
)
def test_prefills_use_the_full_rate_instructions(capability, halves, integers):
    cases = "--case=prefill-exl2", "--case=prefill-exl3", "--case=batch-exl2", "--case=batch-exl3"
    costs = json.loads(output_of("benchmarks.kernel_costs", "--json", f"--sm={capability}", *cases))[f"sm_{capability}"]
    found = [(cost["matrix_instruction"].removesuffix(".SAT"), cost["spill_bytes"]) for cost in costs.values()]
    assert found == [(halves, 0), (integers, 0), ("HMMA.16816.F16", 0), ("HMMA.16816.F16", 0)]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "name"), [("75", "exl3-mcg-k4"), ("86", "exl3-mul1-k4"), ("120", "gptq")])
def test_experts_cost_what_a_dense_product_does(capability, name):
    costs = json.loads(output_of("benchmarks.expert_kernels", "--json", "--sm", capability, "--format", name))[name]
    for product, cost in costs.items():
        assert (cost["spill_bytes"], cost["late_loads"]) == (0, 0), product
    dense = costs["dense, 1 row"]
    for cost in (costs["gate and up, 1 row"], costs["down, 1 row"]):
        assert cost["instructions_per_weight"] <= 1.03 * dense["instructions_per_weight"]
        assert cost["registers"] <= 128
    for part in ("gate and up", "down"):  # twice the picks for little more work
        some, many = (costs[f"{part}, {rows} rows"]["instructions_per_weight"] for rows in (256, 2048))
        assert many <= 1.25 * some


@pytest.mark.slow
def test_experts_use_only_the_variants_that_were_tried_at_load():
    assert output_of("tests.kernels.compiling.late_experts").split() == []


@pytest.mark.slow
def test_a_recurrences_launches_and_variants_do_not_depend_on_the_tokens():
    assert output_of("tests.kernels.compiling.recurrent_compiles", "launches").split() == ["3", "3", "3", "3", "0"]


@pytest.mark.slow
def test_a_recurrent_models_requests_use_only_the_variants_that_were_compiled_at_load(tmp_path):
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1}
    families.quantized(tmp_path, "qwen3.5", "exl3", **heads, linear_num_value_heads=2)
    assert output_of("tests.kernels.compiling.late_compiles", tmp_path, "tuned", "FP16").split() == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["75", "86", "120"])
def test_the_recurrent_kernels_compile_without_spills(capability):
    lines = [line.split() for line in output_of("tests.kernels.compiling.recurrent_compiles", capability).splitlines()]
    assert {name for name, *_ in lines} == {"advance_rows", "prepare_chunks", "scan_chunks", "finish_chunks"}
    assert [line for line in lines if line[line.index("spilled") - 1] != "0"] == []


@pytest.mark.slow
@pytest.mark.parametrize("format", ["exl2", "exl3"])
def test_nemotrons_requests_use_only_the_variants_that_were_compiled_at_load(tmp_path, format):
    families.quantized(tmp_path, "nemotron-h", format)
    assert output_of("tests.kernels.compiling.late_compiles", tmp_path, "tuned", "FP16").split() == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["75", "86", "120"])
def test_mambas_kernels_compile_without_spills(capability):
    output = output_of("tests.kernels.compiling.recurrent_compiles", capability, "--mamba")
    spills = {name: rest[rest.index("spilled") - 1] for name, *rest in map(str.split, output.splitlines())}
    assert spills == dict.fromkeys(("advance_mamba", "prepare_mamba", "scan_mamba", "norm_groups"), "0")


def test_launches_for_each_layer_of_other_models_and_batches(run):
    assert run("tests.kernels.compiling.count_launches").split() == ["7", "7", "7", "7", "10", "10"]


@pytest.mark.parametrize(
    ("operand", "kept"),
    [("64xi32, #plain", True), ("128xi32, #plain", False), ("64xi32, #paired", False), ("8x8xi32, #plain", False)],
)
def test_a_layout_that_mixes_lanes_is_noticed(operand, kept):
    layout = "#{} = #ttg.blocked<{{sizePerThread = [{}], threadsPerWarp = [32], warpsPerCTA = [2], order = [0]}}>"
    asm = f'%1 = tt.elementwise_inline_asm "mov" %0 : tensor<{operand}> -> tensor<64xi32, #plain>'
    assert lanes_kept("\n".join([layout.format("plain", 1), layout.format("paired", 2), asm])) == kept


def test_a_weight_load_after_the_first_product_is_late():
    weights, activations = "LDG.E.128.STRONG.SM", "LDG.E.128.CONSTANT"
    assert late_loads([weights, "HMMA.16816.F32", activations, weights, "HMMA.16816.F32"]) == 1
