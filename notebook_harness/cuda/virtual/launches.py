"""Runs a launch that the user's own launcher made."""

from dataclasses import replace

from notebook_harness.cuda import sampling, session, variables
from notebook_harness.cuda.arguments import Arguments
from notebook_harness.cuda.compile import registers
from notebook_harness.cuda.compile.signature import short_name
from notebook_harness.cuda.emulator import device
from notebook_harness.cuda.emulator.loading import Mode, load
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.cuda.launch import PLAIN_SHARED, Dim3, Launch, Needs, capacity_of
from notebook_harness.cuda.recording import recorded
from notebook_harness.cuda.virtual import properties, symbols
from notebook_harness.cuda.virtual.call_sites import CallSite
from notebook_harness.cuda.virtual.modules import Function
from notebook_harness.cuda.virtual.pointers import Translation
from notebook_harness.errors import IncompleteError

_NO_ARGUMENTS = Arguments(b"", [], [])


def needs_of(function: Function) -> Needs:
    return load(function.kernel, Mode.PLAIN).needs


def largest_block(function: Function) -> int:
    return needs_of(function)._replace(registers=registers.count(function.kernel)).largest_block


def most_dynamic_shared(function: Function) -> int:
    return PLAIN_SHARED - needs_of(function).static_shared if function.opted_in is None else function.opted_in


def blocks_per_multiprocessor(function: Function, threads: int, shared: int) -> int:
    needs = needs_of(function)
    if threads > largest_block(function) or shared > most_dynamic_shared(function):
        return 0
    launch = Launch(function.kernel, (1, 1, 1), (threads, 1, 1), shared, _NO_ARGUMENTS)
    return launch.resident_blocks(needs.static_shared) // properties.CAPACITY.multiprocessors


def launch(
    function: Function,
    grid: Dim3,
    block: Dim3,
    shared: int,
    parameters: bytes,
    cooperative: bool = False,
    limits: tuple[tuple[str, str], ...] = (),
    site: CallSite | None = None,
) -> None:
    """Raises `KernelError` for a fault, and `IncompleteError` for what the emulator can't run."""
    name = symbols.describe(function.symbol)[0]
    with session.launching(), recorded(name, "emulator", grid, block, shared) as record:
        record.by_launcher, record.limits = True, limits
        kernel, now = function.kernel, session.current()
        if now.is_claimed and (edited := next((s.path for s in function.module.stamps if s.is_stale()), None)):
            raise IncompleteError(
                f"{edited.name} has been edited since its extension was loaded, so a verdict would be on the old code. "
                "Load it again, or restart Python."
            )
        bare = Launch(kernel, grid, block, shared, _NO_ARGUMENTS, capacity_of(kernel.capability))
        try:
            bare.check_limits()
            _check_launcher(function, bare, len(parameters), cooperative)
        except KernelError as error:
            raise KernelError([_launched_at(site or CallSite([], True), fault) for fault in error.faults]) from None
        translation = Translation(kernel.parameters, function.offsets[:-1], parameters[: function.offsets[-1]])
        with translation.arguments(False, {}) as direct:
            may_walk = not (now.sampled and sampling.is_huge(replace(bare, arguments=direct)))
        in_memory = function.moves_pointers and may_walk
        held = {short_name(symbol): content for symbol, content in variables.of(kernel).in_use.items()}
        with translation.arguments(in_memory, held) as arguments:
            device.run(replace(bare, arguments=arguments), now, record)


def _launched_at(site: CallSite, fault: Fault) -> Fault:
    return replace(fault, details=(*fault.details, f"it is launched at {site}"), places=(*fault.places, str(site)))


def _check_launcher(function: Function, launch: Launch, given: int, cooperative: bool) -> None:
    """For what `nh.Kernel` does by itself, and a launcher must."""
    needs = needs_of(function)
    if launch.shared > (most := most_dynamic_shared(function)) >= 0:
        reason = f"it asks for {launch.shared} bytes of dynamic shared memory, and may have {most}"
        advice = "opt in to more with cudaFuncSetAttribute and cudaFuncAttributeMaxDynamicSharedMemorySize"
        raise KernelError([launch.refusal("a GPU", reason, advice)])
    if needs.cooperative and not cooperative:
        raise KernelError([launch.refusal("a GPU", "grid.sync() needs cudaLaunchCooperativeKernel")])
    if given < function.offsets[-1]:
        reason = f"its parameters take {function.offsets[-1]} bytes, but it was given {given}"
        raise KernelError([launch.refusal("a GPU", reason)])
    if cooperative:
        launch.check_limits(needs._replace(cooperative=True))
