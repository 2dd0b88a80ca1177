"""Lowers runtime/: plain host functions, with raw pointers and no checks."""

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import Operand, UnsupportedError
from notebook_harness.cuda.emulator import instructions
from notebook_harness.cuda.emulator.emitter import Emitter, parameter_at

_HOST = """
define internal i32 @nh_resume(i64 %kernel, i64 %launch, i64 %thread, i64 %frame) alwaysinline {
  %function = inttoptr i64 %kernel to ptr
  %state = call preserve_nonecc i32 %function(i64 %launch, i64 %thread, i64 %frame)
  ret i32 %state
}
define internal void @nh_fill(i64 %start, i32 %value, i64 %count) alwaysinline {
  %pointer = inttoptr i64 %start to ptr
  %byte = trunc i32 %value to i8
  call void @llvm.memset.p0.i64(ptr %pointer, i8 %byte, i64 %count, i1 0)
  ret void
}
define internal void @nh_copy(i64 %target, i64 %source, i64 %count) alwaysinline {
  %to = inttoptr i64 %target to ptr
  %from = inttoptr i64 %source to ptr
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 0)
  ret void
}
define internal void @nh_add_products(i64 %sums, i64 %left, i64 %right, i64 %depth, i64 %stride) alwaysinline {
start:
  %to = inttoptr i64 %sums to ptr
  %row = inttoptr i64 %left to ptr
  %columns = inttoptr i64 %right to ptr
  %first = load <8 x double>, ptr %to, align 8
  br label %term
term:
  %k = phi i64 [0, %start], [%next, %term]
  %before = phi <8 x double> [%first, %start], [%after, %term]
  %a.at = getelementptr double, ptr %row, i64 %k
  %a = load <1 x double>, ptr %a.at, align 8
  %as = shufflevector <1 x double> %a, <1 x double> poison, <8 x i32> zeroinitializer
  %b.index = mul i64 %k, %stride
  %b.at = getelementptr double, ptr %columns, i64 %b.index
  %bs = load <8 x double>, ptr %b.at, align 8
  %after = call <8 x double> @llvm.fma.v8f64(<8 x double> %as, <8 x double> %bs, <8 x double> %before)
  %next = add i64 %k, 1
  %more = icmp ult i64 %next, %depth
  br i1 %more, label %term, label %done
done:
  store <8 x double> %after, ptr %to, align 8
  ret void
}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @calloc(i64, i64)
declare void @free(i64)
declare i32 @PyErr_CheckSignals()
"""


def lower_runtime(module: ptx.Module) -> str:
    declarations: set[str] = set()
    functions = [_NativeEmitter(f, declarations).text() for f in module.functions.values() if f.body]
    return "\n".join([_HOST, *functions, *sorted(declarations)])


def _integer(variables: list[ptx.Variable]) -> str:
    return f"i{8 * variables[0].size}" if variables else "void"


class _NativeEmitter(Emitter):
    def access(self, address: Operand, action: str, values: tuple[str, ...] = ()) -> str:
        if found := parameter_at(address, self.instruction.access_size):
            return self.offset(self.slot(found[0]), found[1])
        return self(f"inttoptr i64 {self.read(address, 'u64')} to ptr")

    def address_of(self, variable: ptx.Variable) -> str:
        if variable.space != "local":
            raise UnsupportedError("a global variable in the runtime")
        return self(f"ptrtoint ptr {self.slot(variable)} to i64")

    def special(self, name: str) -> tuple[str, str]:
        raise UnsupportedError(f"{name} in the runtime")

    def _passed(self, variable: ptx.Variable) -> str:
        type_ = _integer([variable])
        return f"{type_} {self(f'load {type_}, ptr {self.slot(variable)}')}"

    def call_function(self, name: str, arguments: list[ptx.Variable], results: list[ptx.Variable]) -> None:
        call = f'call {_integer(results)} @"{name}"({", ".join(map(self._passed, arguments))})'
        self.do(f"store {_integer(results)} {self(call)}, ptr {self.slot(results[0])}" if results else call)

    def leave(self) -> None:
        self.end(f"ret {self._passed(self.function.returns[0])}" if self.function.returns else "ret void")

    def text(self) -> str:
        parameters = [f"{_integer([p])} %argument{i}" for i, p in enumerate(self.function.parameters)]
        for typed, parameter in zip(parameters, self.function.parameters, strict=True):
            self.do(f"store {typed}, ptr {self.slot(parameter)}")
        if lacking := instructions.lower_body(self):
            raise UnsupportedError(f"the emulator's runtime uses `{lacking[0][0].mnemonic}`, which it can't lower")
        head = f'define {_integer(self.function.returns)} @"{self.function.name}"({", ".join(parameters)}) {{'
        return "\n".join([head, *self.prologue(), "br label %start", *self.body(), "}"])
