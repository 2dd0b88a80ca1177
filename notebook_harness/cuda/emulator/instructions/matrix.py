"""Tensor cores: `mma`, `wmma`, `ldmatrix` and `movmatrix`. Every lane of the warp must be at the same one."""

from collections.abc import Iterator
from contextlib import contextmanager

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import BITS, Instruction, Operand, UnsupportedError
from notebook_harness.cuda.emulator.accesses import COLLECTIVE, ThreadEmitter
from notebook_harness.cuda.emulator.emitter import items, llvm
from notebook_harness.cuda.emulator.instructions.fragments import MMA_SHAPES, WMMA_SHAPES, Fragment, product_of
from notebook_harness.cuda.emulator.instructions.table import define
from notebook_harness.cuda.emulator.state import C

_TYPES = "f16 bf16 tf32 f32 f64 s8 u8 s4 u4 s32"
_ROWS, _ROW_BYTES = 8, 16
#: TF32 keeps 10 bits of fraction, and the rest are cut off.
_TF32_ERROR = 2.0**-10
#: GPUs move a tile in pieces of 16 bytes. The ISA asks for up to 32.
_NEEDED_ALIGNMENT, _ASKED_ALIGNMENT = 16, 32
_POINTER = ptx.Register("element's address", "b64")


def _meet(emit: ThreadEmitter, meeting: int) -> None:
    emit.wait(C.AT_WARP_OPERATION, meeting | C.ALIGNED, "-1")


@contextmanager
def _as_plain(emit: ThreadEmitter, mnemonic: str, *operands: Operand) -> Iterator[None]:
    """A lane's share of a matrix is checked as an ordinary access would be."""
    op = emit.instruction
    emit.instruction = Instruction(f"{mnemonic}.{COLLECTIVE}", operands, origin=op.origin)
    yield
    emit.instruction = op


@define("mma", f"{_TYPES} e4m3 e5m2", f"sync aligned row col satfinite rn {MMA_SHAPES}")
@define("wmma", _TYPES, f"mma sync aligned row col satfinite rn {WMMA_SHAPES}", needs="mma")
def multiply(emit: ThreadEmitter, op: Instruction) -> None:
    d, a, b, c = map(items, op.operands)
    product, (*given, result) = product_of(op, [len(a), len(b), len(c), len(d)])
    operands, position = emit.in_warp("operands"), 0
    for fragment, registers in zip(given, (a, b, c), strict=True):
        for register in registers:
            value = emit.read(register, fragment.word)
            emit.do(f"store {llvm(fragment.word)} {value}, ptr {emit.offset(operands, position)}")
            position += BITS[fragment.word] // 8
    emit.do(f"store i64 {emit.kernel.add_product(product)}, ptr {emit.in_warp('product')}")
    if "tf32" in op.types:
        emit.note_approximation(_TF32_ERROR, relative=True)
    if result.type != "s32":
        emit.count(2 * product.problems * product.m * product.n * product.k // C.WARP_SIZE)
    _meet(emit, C.MATRIX_PRODUCT)
    results, word = emit.in_warp("results"), result.word
    for i, register in enumerate(d):
        emit.write(register, emit(f"load {llvm(word)}, ptr {emit.offset(results, i * BITS[word] // 8)}"), word)


def _piece(emit: ThreadEmitter, lane: str, byte: str, type_: str) -> str:
    """Part of what another lane offered."""
    return emit(f"load {llvm(type_)}, ptr {emit.offset(emit.in_warp('snapshot', lane), emit.cast(byte, 'u32', 'u64'))}")


def _pair(emit: ThreadEmitter, low: str, high: str) -> str:
    low, high = (emit.cast(half, "b16", "b32") for half in (low, high))
    return emit(f"or i32 {low}, {emit(f'shl i32 {high}, 16')}")


@define("ldmatrix", "b16", "sync aligned m8n8 x1 x2 x4 trans shared")
def load_matrices(emit: ThreadEmitter, op: Instruction) -> None:
    """Each of the first 8, 16 or 32 lanes reads a row. Then four lanes share each row, or with `.trans` column."""
    targets, address = items(op.operands[0]), op.operands[1]
    if len(targets) != int(op.pick("x1 x2 x4")[1:]):
        raise UnsupportedError("this many registers")
    with emit.when(emit(f"icmp ult i32 {emit.lane()}, {_ROWS * len(targets)}")):
        with _as_plain(emit, "ld.shared.v4.b32", *op.operands):
            row = emit(f"load <4 x i32>, ptr {emit.access(address, 'read')}, align 1")
        emit.do(f"store <4 x i32> {row}, ptr {emit.in_warp('offered')}, align 1")
    _meet(emit, C.MATRIX_MOVE)
    line, position = emit(f"lshr i32 {emit.lane()}, 2"), emit(f"and i32 {emit.lane()}, 3")
    for i, target in enumerate(targets):
        if "trans" in op.flags:
            first, byte = emit(f"add i32 {emit(f'shl i32 {position}, 1')}, {_ROWS * i}"), emit(f"shl i32 {line}, 1")
            value = _pair(emit, *(_piece(emit, emit(f"add i32 {first}, {j}"), byte, "b16") for j in (0, 1)))
        else:
            value = _piece(emit, emit(f"add i32 {line}, {_ROWS * i}"), emit(f"shl i32 {position}, 2"), "b32")
        emit.write(target, value, "b32")


@define("movmatrix", "b16", "sync aligned m8n8 trans")
def transpose(emit: ThreadEmitter, op: Instruction) -> None:
    """Lane 4r + c holds columns 2c and 2c + 1 of row r."""
    emit.offer(emit.cast(emit.read(op.operands[1], "b32"), "b32", "u64"))
    _meet(emit, C.MATRIX_MOVE)
    lane = emit.lane()
    first = emit(f"or i32 {emit('shl i32 ' + emit(f'and i32 {lane}, 3') + ', 3')}, {emit(f'lshr i32 {lane}, 3')}")
    byte = emit(f"and i32 {emit(f'lshr i32 {lane}, 1')}, 2")
    emit.result(_pair(emit, *(_piece(emit, emit(f"add i32 {first}, {j}"), byte, "b16") for j in (0, 4))), "b32")


class _Stored:
    """A fragment's matrix in memory, as a `wmma.load` or `wmma.store` gives it."""

    def __init__(self, emit: ThreadEmitter, op: Instruction, address: Operand) -> None:
        self.emit, self.op, self.address = emit, op, address
        self.fragment = Fragment.of(op, op.pick("a b", "c"), op.type)
        self.by_rows = "row" in op.flags
        # A register's elements lie along k, or for an accumulator along a row.
        is_whole = self.by_rows == (self.fragment.role != "b") or self.fragment.per_register == 1
        #: The type that one access moves.
        self.piece = self.fragment.word if is_whole else f"b{BITS[op.type]}"
        self.space = f".{op.pick('global shared')}" if op.pick("global shared") else ""

    def stride(self) -> str:
        """In bits."""
        given = self.op.operands[2:]
        elements = self.emit.read(given[0], "u32") if given else str(self.fragment.shape[self.by_rows])
        return self.emit(f"mul i64 {self.emit.cast(elements, 'u32', 'u64')}, {BITS[self.op.type]}")

    def meet(self, registers: int) -> None:
        emit, start, stride = self.emit, self.emit.read(self.address, "u64"), self.stride()
        line_bits = self.fragment.shape[self.by_rows] * BITS[self.op.type]
        size = min(registers * BITS[self.fragment.word], line_bits) // 8

        def misses(value: str, alignment: int) -> str:
            return emit(f"icmp ne i64 {emit(f'and i64 {value}, {min(size, alignment) - 1}')}, 0")

        either = emit(f"or i64 {start}, {emit(f'lshr i64 {stride}, 3')}")
        emit.fault_if(misses(either, _NEEDED_ALIGNMENT), C.MISALIGNED_MATRIX, start)
        emit.fault_if(misses(start, _ASKED_ALIGNMENT), C.LOOSE_MATRIX, start)
        emit.offer(start)
        emit.do(f"store i64 {stride}, ptr {emit.offset(emit.in_warp('offered'), 8)}")
        _meet(emit, C.MATRIX_IN_MEMORY)

    def pieces(self) -> Iterator[tuple[int, int, ptx.Address]]:
        """For each access of this lane: its register, its first bit there, and its address."""
        emit, fragment, bits = self.emit, self.fragment, BITS[self.op.type]
        start, stride = emit.read(self.address, "u64"), self.stride()

        def distance(lane: int, element: int) -> str:
            line, along = fragment.place(lane, element)[:: 1 if self.by_rows else -1]
            return emit(f"add i64 {emit(f'mul i64 {stride}, {line}')}, {along * bits}")

        lane = emit.cast(emit.lane(), "u32", "u64")
        by_line = emit(f"mul i64 {emit(f'lshr i64 {lane}, 2')}, {distance(4, 0)}")
        own = emit(f"add i64 {by_line}, {emit('mul i64 ' + emit(f'and i64 {lane}, 3') + ', ' + distance(1, 0))}")
        for element in range(0, fragment.per_lane, BITS[self.piece] // bits):
            offset = emit(f"lshr i64 {emit(f'add i64 {own}, {distance(0, element)}')}, 3")
            emit.write(_POINTER, emit(f"add i64 {start}, {offset}"), "b64")
            register, position = divmod(element, fragment.per_register)
            yield register, position * bits, ptx.Address(_POINTER, 0)


@define("wmma", _TYPES, f"load a b c sync aligned row col global shared {WMMA_SHAPES}", needs="load")
def load_fragment(emit: ThreadEmitter, op: Instruction) -> None:
    stored, targets = _Stored(emit, op, op.operands[1]), items(op.operands[0])
    word, values = stored.fragment.word, dict[int, str]()
    for register, first_bit, address in stored.pieces():
        with _as_plain(emit, f"ld{stored.space}.{stored.piece}", ptx.Name("_"), address):
            piece = emit(f"load {llvm(stored.piece)}, ptr {emit.access(address, 'read')}, align 1")
        moved = emit(f"shl {llvm(word)} {emit.cast(piece, stored.piece, word)}, {first_bit}")
        values[register] = emit(f"or {llvm(word)} {values.get(register, 0)}, {moved}")
    for i, target in enumerate(targets):  # a half-precision factor has eight registers, so small ones repeat
        emit.write(target, values[i % len(values)], word)
    stored.meet(len(targets))


@define("wmma", "f16 f32 f64 s32", f"store d sync aligned row col global shared {WMMA_SHAPES}", needs="store")
def store_fragment(emit: ThreadEmitter, op: Instruction) -> None:
    stored, registers = _Stored(emit, op, op.operands[0]), items(op.operands[1])
    stored.meet(len(registers))
    word = stored.fragment.word
    for register, first_bit, address in stored.pieces():
        whole = emit.read(registers[register], word)
        piece = emit.cast(emit(f"lshr {llvm(word)} {whole}, {first_bit}"), word, stored.piece)
        with _as_plain(emit, f"st{stored.space}.{stored.piece}", address, registers[register]):
            emit.do(f"store {llvm(stored.piece)} {piece}, ptr {emit.access(address, 'write', (piece,))}, align 1")
