"""The lint passes our kernels, and nothing that lacks a precedent in Metal."""

import re
from pathlib import Path

import emulator
import mlx.core as mx
import op_cases
import pytest
from emulator.generate import generate, real_metal_kernel
from emulator.lint import KINDS, lint, precedents
from emulator.lint.tokens import expand
from small_kernels import needs_emulator, rejects, run

from dsv4_mlx.backend import Target, sources, tuning
from dsv4_mlx.backend.op import CHECK_SIZE
from dsv4_mlx.ops.by_expert import ByExpert

pytestmark = needs_emulator

KERNELS = Path(__file__).parents[2] / "kernels"
MLX_KERNELS = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
INTERNALS = re.compile(r"#pragma METAL internals : enable.*?(?:internals : disable|\Z)", re.DOTALL)

# What the lint must name, and the header and the body that hold it.
PLANTED = [
    ("derived class", "struct A { int a; }; struct B : A {};", ""),
    ("derived class", "template <typename U> struct B : U {};", ""),
    ("union", "union Bits { float f; uint u; };", ""),
    ("noexcept", "void f() noexcept {}", ""),
    ("static local variable", "", "static int calls = 0;"),
    ("static local variable", "template <int N> int f() { static const int n = N; return n; }", ""),
    ("LabelStmt", "", "again: ;"),
    ("goto", "", "{ goto done; done: ; }"),
    ("virtual", "struct A { virtual void f() {} };", ""),
    ("thread_local", "", "thread_local int calls;"),
    ("LambdaExpr", "", "[](int v) { return v; }(1);"),
    ("double", "", "double v = 1;"),
    ("long long", "#define WIDE long", "WIDE long v = 1;"),
    ("integer literal ll", "", "int v = 1ll;"),
    ("float literal l", "", "float v = 1.0L;"),
    ("fragment", "", "int fragment = 1;"),
    ("non-constant variable outside a function", "constexpr int kSize = 4;", ""),
    ("non-constant variable outside a function", "struct S { static const int n = 4; };", ""),
    ("non-static member function", "struct A { int f() { return 1; } };", ""),
    ("CXXConstructorDecl", "struct A { A() {} };", ""),
    ("bit-field or default member initialiser", "struct A { uint low : 4; };", ""),
    ("default argument", "int f(int v = 1) { return v; }", ""),
    ("operator", "struct A {}; A operator+(A a, A) { return a; }", ""),
    ("local CXXRecordDecl", "", "struct Local { int v; };"),
    ("pointer to a function or an array", "typedef int (*Call)(int);", ""),
    ("rvalue reference", "void f(thread int&& v) {}", ""),
    ("pointer or reference to a pointer", "void f(device float** p) {}", ""),
    ("PointerToIntegral cast", "size_t f(device float* p) { return (size_t)p; }", ""),
    ("address of a vector's component", "", "float2 v = 0; thread float* p = &v.y;"),
    ("address of a vector's component", "", "float2 v = 0; thread float* p = &(v[1]);"),
    ("StmtExpr", "", "int v = ({ 1; });"),
    ("BinaryConditionalOperator", "", "int v = 1; v = v ?: 2;"),
    ("CXXForRangeStmt", "", "int each[2] = {}; for (int v : each) {}"),
    ("StringLiteral", "", 'int v = "abc"[1];'),
    ("...", "void f(int, ...) {}", ""),
    ("asm", "", 'asm("nop");'),
    ("__int128", "", "__int128 v = 1;"),
    ("volatile", "#define JOIN(a, b) a##b", "JOIN(vola, tile) int v;"),
    ("__attribute__", "__attribute__((noinline)) void f() {}", ""),
    ("gnu::cold", "[[gnu::cold]] void f() {}", ""),
    ("#pragma METAL internals : enable", "#pragma METAL internals : enable", ""),
    ("#pragma clang loop vectorize(enable)", "",
     '_Pragma("clang loop vectorize(enable)") for (int n = 0; n < 2; ++n) {}'),
    ("#if", "#if 0\nunion Hidden {};\n#endif", ""),
    ("#include <cmath>", "#include <cmath>", ""),
    ("__builtin_popcount", "", "int v = __builtin_popcount(3u);"),
    ("emu::lane", "", "int v = emu::lane();"),
    ("fast::tanh", "", "float v = metal::fast::tanh(1.0f);"),
    ("M_PI_F", "", "float v = M_PI_F;"),
    ("hypot", "void f(int hypot) {}", "float v = hypot(3.0f, 4.0f);"),
]  # fmt: skip


def refusal(use):
    return f"no precedent in Metal for `{re.escape(use)}`"


def target_with(builder):
    return Target("metal", tuning.table_for("metal"), builder=builder, lazy=False)


@pytest.mark.parametrize(("use", "header", "body"), PLANTED, ids=[case[0] for case in PLANTED])
def test_what_has_no_precedent_is_refused(use, header, body, monkeypatch):
    own_header, own_body = sources.kernel("by_expert")
    monkeypatch.setattr(sources, "kernel", lambda _: (own_header, f"{body}\n{own_body}"))
    monkeypatch.setattr(sources, "needed", lambda text, _: f"{text}{header}\n")
    with pytest.raises(emulator.Fault, match=refusal(use)):
        ByExpert(16).check(target_with(emulator.metal_kernel))


@pytest.mark.parametrize("line", ["static int n;", "double n;", "#line 9"])
def test_a_refusal_quotes_its_line(line):
    body = (
        f'_Pragma("clang loop unroll(full)") for (int k = 0; k < 2; ++k) {{}}\n{line}\nout[i] = 0;'
    )
    rejects(rf"line \d+: {line}\n", body, header="#define TWO \\\n 2")


def test_comments_and_messages_are_not_code():
    body = '// goto\n/*\n#if union */ static_assert(true, "a double noexcept"); out[i] = 7;'
    assert run(body).tolist() == [7] * 64


@pytest.mark.parametrize(
    "header",
    [
        "void f(float* p) {}",
        "#define ELEMENT float\nvoid f(ELEMENT* p) {}",
        "void f(device float* p, const uint4 &v) {}",
        "template <typename U> void f(U& v) {}",
        "void f(metal::vec<float, 2>& v) {}",
        "void f(float (&v)[4]) {}",
        "struct Pair { int a; }; void f(Pair const* p) {}",
        "void f() { float v[4]; uint bits = *(uint*)v; }",
        "void f() { float v; uint bits = reinterpret_cast<uint&>(v); }",
    ],
)
def test_pointers_need_an_address_space(header):
    rejects("needs an address space", "out[i] = 0;", header=header)


def test_every_header_passes_whole():
    """A variant's source holds only the definitions that it reaches."""
    seen = set()
    for path in sorted(KERNELS.glob("*.metal")):
        header = sources.prelude("metal") + sources.kernel(path.stem)[0]
        if header not in seen:
            seen.add(header)
            kernel = real_metal_kernel(path.stem, ["x"], ["out"], "", header)
            launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
            outputs = {"output_shapes": [(1,)], "output_dtypes": [mx.float32]}
            lint(generate(kernel, [mx.zeros(8)], **launch, **outputs))
    included = {
        name
        for path in KERNELS.rglob("*.*")
        for name in re.findall(r'#include "include/(.*)"', path.read_text())
    }
    assert {path.name for path in KERNELS.glob("include/*")} == included | {"metal.h", "cuda.h"}


def test_the_tested_variants_reach_every_body_and_expand_its_macros():
    """The emulator lints each variant that test_ops.py runs, which covers the rest."""
    bodies = {}

    def builder(name, source, header, **_):
        bodies.setdefault(re.fullmatch(r"dsv4_(\w+)_\w+", name)[1], set()).add(header + source)
        return lambda output_shapes, output_dtypes, **_: [
            mx.zeros(*output) for output in zip(output_shapes, output_dtypes, strict=True)
        ]

    target = target_with(builder)
    for op in op_cases.ALL:
        op.kernel(target, *op.example(CHECK_SIZE))
    assert set(bodies) == {path.stem for path in KERNELS.glob("*.metal")}
    for name, texts in bodies.items():
        for macro in re.findall(r"#define (\w+)", sources.kernel(name)[1]):
            definition = re.compile(rf"#define {macro}\b(\(.*?\))?")
            marked = (definition.sub(r"\g<0> EXPANDED ", text) for text in texts)
            assert any("EXPANDED" in expand(text) for text in marked), (name, macro)


def test_every_entry_has_a_precedent_that_holds():
    for entry in precedents():
        assert set(entry) <= {"what", "spec", "mlx", *KINDS}
        assert entry.get("spec") or entry.get("mlx"), entry["what"]
        assert all(re.fullmatch(r"\d(\.\d+)*", section) for section in entry.get("spec", ()))
        for file, pattern in entry.get("mlx", {}).items():
            code = re.sub(r"//.*", "", INTERNALS.sub("", (MLX_KERNELS / file).read_text()))
            assert re.search(pattern, code), f"MLX's {file} does not show: {entry['what']}"
