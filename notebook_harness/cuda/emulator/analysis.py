"""What can be told about a function from its PTX alone: where pointers come from, and which loops wait."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import BITS, Instruction, Operand, Register

#: A variable, or a kernel parameter and an offset in it. None stands for a pointer read from memory.
Root = ptx.Variable | ptx.Address | None

_NO_DESTINATION = frozenset({"bra", "call", "nanosleep"})
#: After these, a run of loads can't go on.
_BREAKS = frozenset({"bra", "call", "bar", "barrier", "shfl", "vote", "match", "redux", "mma", "movmatrix"})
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
    return op.opcode == "atom" or "test_wait" in op.flags or (op.opcode == "ld" and bool(op.flags & _ORDERED))


def written_space(op: Instruction) -> str:
    """Where it writes to memory that threads share: "global", "shared", "generic", or "" if it doesn't."""
    if op.opcode == "cp":
        return "shared" if op.pick("ca cg") and len(op.operands) > 2 else ""
    stores = op.opcode in ("st", "atom", "red") or op.pick("store init")
    if not stores or not op.types or op.pick("param local"):
        return ""
    return "shared" if op.opcode == "mbarrier" else op.pick("global shared", "generic")


def destinations(op: Instruction) -> list[Register]:
    if not op.operands or isinstance(op.operands[0], ptx.Address) or op.opcode in _NO_DESTINATION:
        return []
    if op.opcode in ("bar", "barrier") and "red" not in op.flags:
        return []
    return [leaf for leaf in leaves(op.operands[0]) if isinstance(leaf, Register)]


def sources(op: Instruction) -> list[Operand]:
    return [leaf for operand in (op.guard, *op.operands[bool(destinations(op)) :]) for leaf in leaves(operand)]


class Analysis:
    def __init__(self, function: ptx.Function) -> None:
        self.function = function
        self.instructions = [op for op in function.body or () if isinstance(op, Instruction)]
        self._definitions: dict[Operand, list[Instruction]] = defaultdict(list)
        self._uses: dict[Operand, list[Instruction]] = defaultdict(list)
        for op in self.instructions:
            for register in destinations(op):
                self._definitions[register].append(op)
            for source in sources(op):
                self._uses[source].append(op)

    @property
    def mentioned(self) -> list[Operand]:
        return list(self._uses)

    def is_used(self, operand: Operand) -> bool:
        return operand in self._uses

    def constant(self, operand: Operand) -> tuple[ptx.Immediate, str] | None:
        """The number that an operand always is, and the type that it was given as."""
        if isinstance(operand, ptx.Immediate):
            return operand, operand.type
        match self._definitions.get(operand):
            case [Instruction(operands=(Register(), ptx.Immediate() as value), guard=None) as op]:
                return (value, op.type) if op.opcode == "mov" and op.types else None
        return None

    @cached_property
    def branch_targets(self) -> set[Operand]:
        return {op.operands[0] for op in self.instructions if op.opcode == "bra"}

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
                for source in sources(op):
                    found |= {source} if isinstance(source, ptx.Variable) else roots.get(source, set())
            for register in destinations(op) if found else ():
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
        return [loop for loop in loops if any(polls(op) and self.steers(op) for op in loop)]

    def steers(self, op: Instruction) -> bool:
        """Whether a branch may depend on its result."""
        seen: set[Register] = set()
        pending = [op]
        while pending:
            for register in set(destinations(pending.pop())) - seen:
                seen.add(register)
                pending += self._uses.get(register, ())
        # A value that goes through shared memory can steer other threads.
        return any(user.opcode == "bra" or "shared" in user.flags for r in seen for user in self._uses.get(r, ()))

    def clears_a_field(self, op: Instruction) -> bool:
        """Whether it masks a word only to put other bits into it, as a write to a bit field does."""
        if op.opcode != "and" or not any(map(self.constant, op.operands[1:])):
            return False
        return all(user.opcode in ("or", "st", "mov", "cvt") for user in self._uses.get(op.operands[0], ()))

    def is_one_of_many(self, store: Instruction) -> bool:
        """Whether other stores go to fixed offsets from this one, as in the copy of a struct."""
        return self._stores_by_base[self._canonical(store)[0]] > 1

    @cached_property
    def _stores_by_base(self) -> Counter[Operand | None]:
        return Counter(self._canonical(op)[0] for op in self.instructions if op.opcode == "st")

    def summed_lanes(self, operand: Operand) -> int:
        """If it is a float that a butterfly of shuffles has added up, the bits in which the lanes of one sum differ."""
        lanes, step = 0, self._definition(operand)
        while step and step.opcode in ("add", "fma") and step.types and step.type[0] == "f":
            terms = [self._definition(term) for term in step.operands[1:]]
            shuffle = next((op for op in terms if op and op.opcode == "shfl" and "bfly" in op.flags), None)
            distance = self.constant(shuffle.operands[2]) if shuffle else None
            if not (shuffle and distance) or distance[0].value.bit_count() != 1 or lanes & distance[0].value:
                break
            offered = self._definition(shuffle.operands[1])
            is_fused = step.opcode == "fma" and offered and offered.opcode == "mul"
            if not (offered and (is_fused or any(term is offered for term in terms))):
                break
            lanes, step = lanes | distance[0].value, offered
        return lanes % 32

    def _definition(self, operand: Operand) -> Instruction | None:
        """The one instruction that computes it, looking through copies."""
        for _ in self.instructions:
            found = self._definitions.get(operand, ())
            if len(found) != 1 or found[0].opcode != "mov":
                return found[0] if len(found) == 1 else None
            operand = found[0].operands[-1]
        return None

    def may_wait(self, branch: Instruction) -> bool:
        """Whether this backward branch may be waiting for another thread."""
        return any(loop[-1] is branch for loop in self._polling_loops)

    @cached_property
    def flag_reads(self) -> set[ptx.Origin]:
        """Where a loop does nothing but watch one address. The compiler may copy such a read out of its loop."""
        found = set()
        for loop in self._polling_loops:
            if not any(op.opcode in _WORK for op in loop):
                changing = {register for op in loop for register in destinations(op)}
                found |= {op.origin for op in loop if polls(op) and self._canonical(op)[0] not in changing}
        return found

    def claims_flag(self, store: Instruction) -> bool:
        """Whether this store is to the address that the access before it was polling, as in a lock with no atomic."""
        if not self.flag_reads or id(store) not in self._positions:
            return False
        earlier = reversed(self.instructions[: self._positions[id(store)]])
        load = next((op for op in earlier if address_in(op) and "param" not in op.flags), store)
        is_poll = load.opcode == "ld" and polls(load) and load.origin in self.flag_reads
        return is_poll and self._canonical(load) == self._canonical(store)

    def span(self, load: Instruction, address: ptx.Address) -> tuple[int, int]:
        """The least and greatest offset in a run of like loads from one register. One bounds test serves all."""
        offsets = self._runs_of_loads.get(id(load), [address.offset])
        return min(offsets), max(offsets)

    @cached_property
    def _runs_of_loads(self) -> dict[int, list[int]]:
        runs = {}
        open_runs: dict[Operand, dict[tuple[int, int], list[int]]] = defaultdict(dict)
        for op in self.function.body or ():
            if isinstance(op, ptx.Name) or op.opcode in _BREAKS:
                open_runs.clear()
                continue
            address = address_in(op)
            if op.opcode == "ld" and op.types and address and not op.guard and (size := op.access_size):
                runs[id(op)] = open_runs[address.base].setdefault((size, address.offset % size), [])
                runs[id(op)].append(address.offset)
            for register in destinations(op):
                open_runs.pop(register, None)
        return runs

    def has_fixed_address(self, op: Instruction) -> bool:
        return isinstance(self._canonical(op)[0], ptx.Variable)

    def is_peek(self, load: Instruction) -> bool:
        """A plain read that prepares a compare-and-swap, min or max of the same address, as is the custom."""
        update = self._conditional_updates.get(self._canonical(load)) if self._conditional_updates else None
        return update is not None and self._positions.get(id(load), math.inf) < self._positions[id(update)]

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
