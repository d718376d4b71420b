"""Instructions that each lane runs alone, after the PTX manual."""

from tests.virtual_gpu.ptx.forms import HALVES, NAMES, Form, Modifiers, c_type, width
from tests.virtual_gpu.ptx.parse import Unsupported

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "a == b", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b", "ne": "(a < b) | (a > b)"}
_FUNCTIONS = {"ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos", "tanh": "tanh", "sqrt": "sqrt", "abs": "fabs"}
_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def _is_float(kind: str) -> bool:
    return "f" in kind


def _flushing(m: Modifiers, kinds: list[str], result: str, code: str) -> str:
    if m.take("sat"):
        if not _is_float(result):
            raise Unsupported("saturating integers")
        code += " d = saturate(d);"
    if m.take("ftz"):
        if any(kind in HALVES for kind in kinds):
            raise Unsupported("flushing 16-bit floats")
        before = [f"{name} = flush({name});" for name, kind in zip(NAMES, kinds, strict=False) if "f32" in kind]
        code = " ".join([*before, code, "d = flush(d);" * ("f32" in result)])
    return code


def _extreme(name: str, m: Modifiers, count: int) -> str:
    """Of two or three floats. -0 is less than 0."""
    code = "int sign = (of_f32(a) ^ of_f32(b)) >> 31;"
    if m.take("abs"):
        code += "".join(f"{source} = __builtin_fabs({source});" for source in NAMES[:count])
    lost = "d != d" if m.take("NaN") else "{0} != {0}"
    wins = "(d < {0}) | ((d == {0}) & (of_f32(d) >> 31))"
    if name == "max":
        wins = "(d > {0}) | ((d == {0}) & (of_f32({0}) >> 31))"
    code += "d = a;" + "".join(f"d = {wins} | ({lost}) ? d : {{0}};".format(source) for source in NAMES[1:count])
    return code + "d = sign ? -d : d;" * bool(m.take("xorsign"))


def floating(name: str, m: Modifiers, count: int) -> Form:
    """With a second type, all sources but the last are of that type."""
    kind = m.types[0]
    sources = [m.types[-1]] * (count - 1) + [kind]
    if name in ("min", "max"):
        return Form([kind], sources, _flushing(m, sources, kind, _extreme(name, m, count)))
    f = "" if kind == "f64" else "f"
    rounding = m.take("rn", "approx", "full", *(("rz", "rm", "rp") if kind == "f32" else ()))
    if rounding in ("rz", "rm", "rp"):
        value = f"round_{rounding}((f128)a {'* b + c' if name == 'fma' else _SIGNS[name] + ' b'})"
    elif name == "div" and rounding == "approx":
        value = "a * flush(1 / b)"
    elif name in _SIGNS:
        value = f"a {_SIGNS[name]} b"
    elif name == "fma":
        value = "odd_sum(a * b, c)" if kind in HALVES else f"__builtin_fma{f}(a, b, c)"
    elif name in _FUNCTIONS:
        value = f"__builtin_{_FUNCTIONS[name]}{f}(a)"
    else:
        others = {"neg": "-a", "rcp": "1 / a", "rsqrt": f"1 / __builtin_sqrt{f}(a)"}
        value = (others | {"copysign": f"__builtin_copysign{f}(b, a)"})[name]
    return Form([kind], sources, _flushing(m, sources, kind, f"d = {value};"))


def integer(name: str, m: Modifiers, count: int) -> Form:
    (kind,) = m.types
    bits, signed = width(kind), kind[0] == "s"
    twice = f"{kind[0]}{2 * bits}" if bits < 64 else f"{'' if signed else 'unsigned '}__int128"
    if name in ("mul", "mad"):
        part = m.need("lo", "hi", "wide")
        result = twice if part == "wide" else kind
        product = {"lo": f"(u{max(bits, 32)})a * b", "hi": f"(({twice})a * b >> {bits})", "wide": f"({twice})a * b"}[
            part
        ]
        return Form([result], [kind, kind, result][:count], f"d = {product}{' + c' * (name == 'mad')};")
    if name in ("shl", "shr"):
        beyond = f"a >> {bits - 1}" if signed and name == "shr" else "0"
        return Form([kind], [kind, "u32"], f"d = b < {bits} ? a {'<<' if name == 'shl' else '>>'} b : {beyond};")
    if name == "bfe":
        code = (
            f"b &= 255, c &= 255; u32 end = b + c < {bits} ? b + c : {bits}; {c_type(kind)} top = a << ({bits} - end);"
        )
        beyond = f"c ? a >> {bits - 1} : 0" if signed else "0"
        return Form([kind], [kind, "u32", "u32"], f"{code} d = b < end ? top >> ({bits} - end + b) : {beyond};")
    if name == "bfi":
        code = f"c &= 255, e &= 255; u64 field = c < {bits} ? (e < 64 ? (1ull << e) - 1 : -1ull) << c : 0;"
        return Form([kind], [kind, kind, "u32", "u32"], f"{code} d = (b & ~field) | (a << c % {bits} & field);")
    if name in ("popc", "clz", "bfind") and not signed:
        zeros = f"a ? __builtin_clzll(a) - {64 - bits} : {bits}"
        value = {"popc": "__builtin_popcountll(a)", "clz": zeros, "bfind": f"{bits - 1} - ({zeros})"}[name]
        return Form(["u32"], [kind], f"d = {value};")
    minus_one = "b == -1" if signed else "0"  # which would trap the host, as would zero
    values = {name: f"a {sign} b" for name, sign in _SIGNS.items()} | {
        "div": f"!b ? -1 : {minus_one} ? -a : a / b",
        "rem": f"!b ? -1 : {minus_one} ? 0 : a % b",
        "min": "a < b ? a : b",
        "max": "a > b ? a : b",
        "neg": "-a",
        "abs": "a < 0 ? -a : a",
        "not": "!a" if kind == "pred" else "~a",
    }
    if count != (1 if name in ("neg", "abs", "not") else 2):
        raise Unsupported(f"{count} sources")
    relu = name in ("min", "max") and m.take("relu")
    return Form([kind], [kind] * count, f"d = {values[name]};" + " d = d < 0 ? 0 : d;" * bool(relu))


def carrying(name: str, m: Modifiers) -> Form:
    """The parser has made the carry an operand: the last destination, the last source, or both."""
    (kind,), gives, takes = m.types, bool(m.take("cc")), name.endswith("c")
    bits, count = width(kind), 3 if name.startswith("mad") else 2
    first, second = "a", "b"
    if count == 3:
        first, second = f"(__int128)a * b >> {bits * (m.need('lo', 'hi') == 'hi')}", "c"
    sign = {"add": "+", "mad": "+", "sub": "-"}[name[:3]]
    code = (
        f"__int128 whole = (__int128)(u{bits})({first}) {sign} (u{bits}){second} {sign} {NAMES[count] if takes else 0};"
    )
    code += " d = whole;" + f" d1 = whole >> {bits} & 1;" * gives
    return Form([kind] + ["pred"] * gives, [kind] * count + ["pred"] * takes, code)


def compare(m: Modifiers, results: int) -> Form:
    (kind,) = m.types
    tests = _COMPARISONS | {f"{name}u": f"({test}) | (a != a) | (b != b)" for name, test in _COMPARISONS.items()}
    tests |= {"num": "(a == a) & (b == b)", "nan": "(a != a) | (b != b)"}
    test = tests[m.need(*tests)]
    if kind in ("f16x2", "bf16x2") and results == 2:
        code = f"f32 first[64], second[64]; widen_{HALVES[kind]}(in0, first); widen_{HALVES[kind]}(in1, second);"
        code += "".join(
            f"LANES {{ f32 a = first[2 * l + {i}], b = second[2 * l + {i}]; out{i}[l] = {test}; }}" for i in (0, 1)
        )
        return Form(["pred"] * 2, [kind] * 2, warp=code)
    return Form(["pred"], [kind] * 2, _flushing(m, [kind] * 2, "pred", f"d = {test};"))


def convert(m: Modifiers) -> Form:
    to, source = m.types
    if to in ("f16x2", "bf16x2") and source == "f32" and m.take("rn"):
        pairs = "f32 pairs[64]; LANES pairs[2 * l] = as_f32(in1[l]), pairs[2 * l + 1] = as_f32(in0[l]);"
        return Form([to], [source] * 2, warp=f"{pairs} narrow_{HALVES[to]}(pairs, out0);")
    if to == "tf32" and m.take("rna"):
        return Form([to], [source], "d = a != a ? 0x7fffe000 : (of_f32(a) + 0x1000) & 0xffffe000;")
    whole = m.take(*_WHOLE)
    value = f"__builtin_{_WHOLE[whole]}{'f' * (source != 'f64')}(a)" if whole else "a"
    if _is_float(source) and not _is_float(to):
        top = 2 ** (width(to) - (to[0] == "s"))
        bottom = -top if to[0] == "s" else 0
        value = f"a != a ? 0 : a >= {top}.0 ? ({to}){top - 1}ull : a <= {bottom}.0 ? ({to}){bottom}.0 : ({to}){value}"
    elif rounding := m.take("rn", *(("rz", "rm", "rp") if to == "f32" else ())):
        nearest = "odd_f32(a)" if to in HALVES and source != "f32" else "a"
        value = nearest if rounding == "rn" else f"round_{rounding}(a)"
    return Form([to], [source], _flushing(m, [source], to, f"d = {value};"))


def move(m: Modifiers, results: int, sources: int) -> Form:
    (kind,) = m.types
    kind = kind if kind == "pred" else f"b{width(kind)}"
    part = width(kind) // max(results, sources)
    if results > 1:
        return Form([f"b{part}"] * results, [kind], "".join(f"d{i or ''} = a >> {i * part};" for i in range(results)))
    joined = " | ".join(f"({c_type(kind)}){NAMES[i]} << {i * part}" for i in range(sources))
    return Form([kind], [f"b{part}" if sources > 1 else kind] * sources, f"d = {joined};")


def dot(name: str, m: Modifiers) -> Form:
    first, second = (kind[0] for kind in m.types)
    if name == "dp4a":
        terms = [f"({first}8)(a >> {8 * i}) * ({second}8)(b >> {8 * i})" for i in range(4)]
    else:
        skipped = 16 * (m.need("lo", "hi") == "hi")
        terms = [f"({first}16)(a >> {16 * i}) * ({second}8)(b >> {8 * i + skipped})" for i in range(2)]
    return Form(["b32"], ["b32"] * 3, f"d = c + {' + '.join(terms)};")


def funnel(m: Modifiers) -> Form:
    amount = "c &= 31;" if m.need("wrap", "clamp") == "wrap" else "c = c < 32 ? c : 32;"
    left, right = "b << c | a >> (32 - c)", "a >> c | b << (32 - c)"
    value = f"!c ? b : c == 32 ? a : {left}" if m.need("l", "r") == "l" else f"!c ? a : c == 32 ? b : {right}"
    return Form(["b32"], ["b32"] * 3, f"{amount} d = {value};")
