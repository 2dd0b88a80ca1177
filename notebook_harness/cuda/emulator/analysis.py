"""What can be told about a function from its PTX alone: where pointers come from, and which loops wait."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from notebook_harness.cuda.emulator import ptx
from notebook_harness.cuda.emulator.ptx import BITS, Instruction, Operand, Register

#: A variable, or a kernel parameter and an offset in it. None stands for a pointer read from memory.
Root = ptx.Variable | ptx.Address | None

_NO_DESTINATION = frozenset({"st", "red", "bra", "call", "ret", "exit", "trap", "nanosleep", "prefetch"})
_WORK = frozenset({"st", "bar", "barrier", "shfl"})
_ORDERED = frozenset({"volatile", "relaxed", "acquire"})
_CONDITIONAL_UPDATES = "cas min max"


def leaves(operand: Operand | None) -> Iterator[Operand]:
    match operand:
        case ptx.Group(items):
            for item in items:
                yield from leaves(item)
        case ptx.Address(inner, _) | ptx.Negated(inner):
            yield from leaves(inner)
        case ptx.Register() | ptx.Variable() | ptx.Name():
            yield operand


def address_in(op: Instruction) -> ptx.Address | None:
    return next((operand for operand in op.operands if isinstance(operand, ptx.Address)), None)


def polls(op: Instruction) -> bool:
    """Whether it can see what another thread writes meanwhile."""
    return op.opcode == "atom" or (op.opcode == "ld" and bool(op.flags & _ORDERED))


def _written(op: Instruction) -> list[Register]:
    writes = op.opcode not in _NO_DESTINATION and (op.opcode not in ("bar", "barrier") or "red" in op.flags)
    return [leaf for leaf in leaves(op.operands[0]) if isinstance(leaf, Register)] if writes and op.operands else []


def _sources(op: Instruction) -> list[Operand]:
    return [leaf for operand in (op.guard, *op.operands[bool(_written(op)) :]) for leaf in leaves(operand)]


class Analysis:
    def __init__(self, function: ptx.Function) -> None:
        self.function = function
        self.instructions = [op for op in function.body or () if isinstance(op, Instruction)]
        self._definitions: dict[Operand, list[Instruction]] = defaultdict(list)
        self._uses: dict[Operand, list[Instruction]] = defaultdict(list)
        for op in self.instructions:
            for register in _written(op):
                self._definitions[register].append(op)
            for source in _sources(op):
                self._uses[source].append(op)

    @property
    def mentioned(self) -> list[Operand]:
        return list(self._uses)

    def is_used(self, operand: Operand) -> bool:
        return operand in self._uses

    def roots(self, address: ptx.Address) -> set[Root]:
        """What the address may have been computed from. Callers treat this as a hint, never as proof."""
        return {address.base} if isinstance(address.base, ptx.Variable) else self._roots.get(address.base, set())

    @cached_property
    def _roots(self) -> dict[Operand, set[Root]]:
        roots: dict[Operand, set[Root]] = defaultdict(set)
        pending = self.instructions[::-1]
        while pending:
            op = pending.pop()
            found: set[Root] = set()
            if address := address_in(op):
                if op.types and BITS[op.type] == 64 and op.type != "f64":
                    found.add(address if self.function.is_kernel and address.base in self.function.parameters else None)
            elif op.opcode != "setp":
                for source in _sources(op):
                    found |= {source} if isinstance(source, ptx.Variable) else roots.get(source, set())
            for register in _written(op) if found else ():
                if not found <= roots[register]:
                    roots[register] |= found
                    pending += self._uses.get(register, ())
        return roots

    @cached_property
    def _polling_loops(self) -> list[list[Instruction]]:
        """The loops that read a flag or an atomic, each ending with its backward branch."""
        if not any(map(polls, self.instructions)):
            return []
        starts, position, loops = {}, 0, []
        for statement in self.function.body or ():
            if isinstance(statement, ptx.Name):
                starts[statement] = position
                continue
            position += 1
            if statement.opcode == "bra" and statement.operands[0] in starts:
                loops.append(self.instructions[starts[statement.operands[0]] : position])
        return [loop for loop in loops if any(polls(op) and self._steers(op) for op in loop)]

    def _steers(self, op: Instruction) -> bool:
        """Whether a branch may depend on its result."""
        seen: set[Register] = set()
        pending = [op]
        while pending:
            for register in set(_written(pending.pop())) - seen:
                seen.add(register)
                pending += self._uses.get(register, ())
        # A value that goes through shared memory can steer other threads.
        return any(user.opcode == "bra" or "shared" in user.flags for r in seen for user in self._uses.get(r, ()))

    def may_wait(self, branch: Instruction) -> bool:
        """Whether this backward branch may be waiting for another thread."""
        return any(loop[-1] is branch for loop in self._polling_loops)

    @cached_property
    def flag_reads(self) -> set[ptx.Origin]:
        """Where a loop does nothing but watch one address. The compiler may copy such a read out of its loop."""
        found = set()
        for loop in self._polling_loops:
            if not any(op.opcode in _WORK for op in loop):
                changing = {register for op in loop for register in _written(op)}
                found |= {op.origin for op in loop if polls(op) and self._canonical(op)[0] not in changing}
        return found

    def has_fixed_address(self, op: Instruction) -> bool:
        return isinstance(self._canonical(op)[0], ptx.Variable)

    def is_peek(self, load: Instruction) -> bool:
        """A plain read that prepares a compare-and-swap, min or max of the same address, as is the custom."""
        update = self._conditional_updates.get(self._canonical(load)) if self._conditional_updates else None
        return update is not None and self._positions[id(load)] < self._positions[id(update)]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(op): position for position, op in enumerate(self.instructions)}

    @cached_property
    def _conditional_updates(self) -> dict[tuple[Operand | None, int], Instruction]:
        atomics = [op for op in self.instructions if op.opcode in ("atom", "red")]
        return {self._canonical(op): op for op in atomics if op.pick(_CONDITIONAL_UPDATES)}

    def _canonical(self, op: Instruction) -> tuple[Operand | None, int]:
        """An instruction's address, looking through copies and constant offsets."""
        address = address_in(op)
        base, offset = (address.base, address.offset) if address else (None, 0)
        seen = set()
        while base is not None and base not in seen and len(self._definitions.get(base, ())) == 1:
            seen.add(base)
            definition = self._definitions[base][0]
            match definition.opcode, definition.operands:
                case "mov" | "cvta" | "cvt", (_, source):
                    base = source
                case "add", (_, source, ptx.Immediate(value)):
                    base, offset = source, offset + value
        return base, offset
