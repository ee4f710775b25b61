"""Adds the run-time checks to a kernel's unoptimised LLVM IR.

Clang's sanitizers skip every address space but the default, and those are the ones that matter
here. Before optimisation, each load and store in the IR is one access in the source, with the
alignment that its type demands, and each call is one call in the source.

Every function gains a first parameter, the site: a hash of the calls that led to it, and the
kernel line of the last. Faults use the line. The scheduler uses the hash to tell apart lanes that
reach one helper from different branches. Inlining folds it to a constant.
"""

import re

from .faults import Fault, Kind, quote
from .memory import region_start
from .translate import FILE_NAME

_SCALAR_BYTES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "half": 2, "float": 4}
_ACCESS = re.compile(
    r"(  (?:%\S+ = )?(load|store) (?:volatile )?(?:<(\d+) x )?(\w+)\b.*), "
    r"ptr addrspace\(\d\) (%[\w.]+), align (\d+)(.*)"
)
_FUNCTION = re.compile(r'@([\w.$]+|"[^"]+")\((\)?)')
_REMAINDER = re.compile(r"  %\S+ = srem (i\d+) ([^,]+), ([^,]+)")
_SITE = "%emu.site"


def instrument(ir: str, source: str, buffers: int) -> tuple[str, dict[int, int]]:
    """Returns the new IR and the bytes of each threadgroup variable in use, by index."""
    # The optimiser would trust these promises of alignment and drop the checks.
    ir = re.sub(r" align \d+(?= dereferenceable| %| @)", "", ir)
    # Unrolling checked accesses costs seconds of compile time and gains little.
    ir = ir.replace('"llvm.loop.unroll.full"', '"emu.ignored"')
    rewriter = _Rewriter(ir, source, buffers)
    lines = [rewriter.rewrite(text, f"%emu.{i}", i) for i, text in enumerate(ir.split("\n"))]
    return "\n".join(lines), rewriter.threadgroup_bytes


def _kernel_lines(ir: str) -> dict[str, int]:
    """Maps each debug location in the kernel's own text to its line."""
    files = set(re.findall(rf'(?m)^(!\d+) = !DIFile\(filename: "{FILE_NAME}"', ir))
    scopes = re.findall(r"(?m)^(!\d+) = .*!DI(?:Subprogram|Lexical).*? file: (!\d+)", ir)
    own = {scope for scope, file in scopes if file in files}
    locations = re.findall(r"(?m)^(!\d+) = .*!DILocation\(line: (\d+).*?scope: (!\d+)", ir)
    return {location: int(line) for location, line, scope in locations if scope in own}


class _Rewriter:
    def __init__(self, ir: str, source: str, buffers: int):
        self.source = source
        self.buffers = buffers
        self.lines = _kernel_lines(ir)
        self.functions = {
            _FUNCTION.search(line)[1] for line in re.findall(r"(?m)^define .*", ir)
        } - {"emu_access", "emu_remainder"}
        self.threadgroup_bytes = {}
        self.checked = False  # whether the current function has a site

    def rewrite(self, text: str, fresh: str, serial: int) -> str:
        """Rewrites one line of IR. `fresh` is a prefix for new names."""
        if text.startswith("define "):
            self.checked = _FUNCTION.search(text)[1] in self.functions
            return self._with_site(text, _SITE) if self.checked else text
        if not text.startswith("  "):
            return text
        location = re.search(r"!dbg (!\d+)", text)
        line = self.lines.get(location[1], 0) if location else 0
        if "addrspacecast" in text:
            raise Fault(f"a cast changes a pointer's address space\n{quote(self.source, line)}")
        if access := _ACCESS.match(text):
            return self._access(access, fresh, line or _SITE)
        if remainder := _REMAINDER.match(text):
            type_, left, right = remainder.groups()
            return (
                f"  {fresh}.o = or {type_} {left}, {right}\n"
                f"  {fresh}.n = icmp slt {type_} {fresh}.o, 0\n"
                f"  call void @emu_remainder(i64 {line or _SITE}, i1 zeroext {fresh}.n)"
                f"{_debug_location(text)}\n{text}"
            )
        if re.match(r"  (%\S+ = load|store) ", text):
            # Thread memory is not checked, so a misaligned cast there must not crash the process.
            return re.sub(r", align \d+", ", align 1", text)
        if " call " in text and (call := _FUNCTION.search(text)):
            return self._call(text, call[1], fresh, serial, line)
        return text

    def _access(self, match, fresh, site):
        head, verb, count, scalar, pointer, alignment, tail = match.groups()
        kind = Kind.READ if verb == "load" else Kind.WRITE
        size = int(count or 1) * _SCALAR_BYTES.get(scalar, 8)
        space = re.findall(r"addrspace\(\d\)", match[0])[-1]
        in_threadgroup = int(space == "addrspace(3)")
        return (
            f"  {fresh}.a = ptrtoint ptr {space} {pointer} to i64\n"
            f"  {fresh}.p = call ptr @emu_access(i64 {kind.value}, i64 {site}, i64 {fresh}.a, "
            f"i64 {size}, i64 {alignment}, i1 zeroext {in_threadgroup}){_debug_location(tail)}\n"
            f"{head}, ptr {fresh}.p, align 1{tail}"
        )

    def _call(self, text, callee, fresh, serial, line):
        result = text.partition(" = ")[0]
        if callee == "emu_site":
            return f"{result} = add i64 {_SITE}, 0"
        if callee == "emu_threadgroup":
            index, size = map(int, re.findall(r"i64 (?:noundef )?(\d+)", text))
            self.threadgroup_bytes[index] = size
            return f"{result} = add i64 {region_start(self.buffers + index)}, 0"
        if callee == "llvm.ubsantrap":
            site = line or (_SITE if self.checked else 0)
            check = re.search(r"i8 (\d+)", text)[1]
            arguments = f"i64 {Kind.TRAP.value}, i64 {site}, i64 {check}, i64 0, i64 0"
            return f"  call void @emu_fault({arguments})"
        if callee.startswith("llvm.mem") and re.search(r"addrspace\(\d\)[^,]* %", text):
            where = quote(self.source, line)
            raise Fault(f"the emulator cannot copy a struct between address spaces\n{where}")
        if callee not in self.functions:
            return text
        if not line:
            return self._with_site(text, _SITE)
        return (
            f"  {fresh}.h = and i64 {_SITE}, {-1 << 32}\n"
            f"  {fresh}.m = mul i64 {fresh}.h, 2654435761\n"
            f"  {fresh}.s = add i64 {fresh}.m, {serial << 32 | line}\n"
        ) + self._with_site(text, f"{fresh}.s")

    @staticmethod
    def _with_site(text, site):
        return _FUNCTION.sub(lambda m: f"@{m[1]}(i64 {site}{m[2] or ', '}", text, count=1)


def _debug_location(text):
    match = re.search(r", !dbg !\d+", text)
    return match[0] if match else ""
