"""Takes the calls that native code makes of CUDA, by name, and gives each its result or its error code."""

import atexit
import ctypes
import enum
import functools
import inspect
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NewType, NoReturn, TypeVar

from notebook_harness.cuda import session
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.cuda.launch import Dim3
from notebook_harness.cuda.recording import is_recorded, recorded
from notebook_harness.cuda.virtual import libraries, symbols
from notebook_harness.cuda.virtual.call_sites import CallSite
from notebook_harness.errors import IncompleteError

#: A C `int` or enum. A parameter annotated `int` is a pointer or a size, and a `Dim3` takes two words.
Int = NewType("Int", int)
Handler = TypeVar("Handler", bound=Callable[..., int | None])


class Host(enum.IntEnum):
    """Who is calling, as native/ numbers them."""

    PROGRAM = 0
    PYCUDA = 1
    TORCH = 2


class Code(enum.IntEnum):
    """The runtime and the driver agree on those that both have."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    INVALID_PITCH = 12
    INVALID_SYMBOL = 13
    INVALID_DIRECTION = 21
    INVALID_FUNCTION = 98
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    OUT_OF_RESOURCES = 701
    ASSERT = 710
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILURE = 719
    COOPERATIVE_TOO_LARGE = 720
    NOT_SUPPORTED = 801


class CudaError(Exception):
    """The call gives this code. It is a finding too if it has a `fault`."""

    def __init__(self, code: int, fault: Fault | None = None) -> None:
        self.code, self.fault = code, fault


#: After one of these, a GPU fails every call of the process. It doesn't notice the other kinds.
_FATAL = {
    **dict.fromkeys(("out of bounds", "use after free", "address in the wrong kind of memory"), Code.ILLEGAL_ADDRESS),
    **dict.fromkeys(("misaligned", "misaligned matrix"), Code.MISALIGNED_ADDRESS),
    **dict.fromkeys(("trap", "deadlock", "endless loop", "stack overflow"), Code.LAUNCH_FAILURE),
    "call through a wild pointer": Code.LAUNCH_FAILURE,
    "failed assert": Code.ASSERT,
}
_SUFFIX = re.compile(r"(_v\d)?(_pt(sz|ds))?$")
#: Destructors call these, and can't take an exception.
_NEVER_RAISES = re.compile(r"Free|Destroy|Unload|__cuda(Unr|R)egister")
_WORKS_AFTER_A_FAULT = re.compile(r"__cuda(?!Launch)|Error(String|Name)$")
_CALLBACK = ctypes.CFUNCTYPE(
    ctypes.c_long,
    *(ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int),
    *(ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_uint64), ctypes.c_int),
)


class _Call(threading.local):
    name = ""
    host = Host.PROGRAM
    site: CallSite
    #: What PyCUDA's call should raise, in place of its error code.
    pending: BaseException | None = None


call = _Call()
#: By thread, since `call` lasts only one call in a thread that Python didn't start.
last_errors: dict[int, int] = {}
HANDLERS: dict[str, Callable[[Any], int | None]] = {}
#: In a program: the code of the fault that has ended its use of the GPU, and the findings that it has been told.
_fatal, _told = list[int](), set[object]()


def handles(*names: str) -> Callable[[Handler], Handler]:
    """The function gets the first of the call's arguments. If it gives None, the call succeeds."""

    def register(function: Handler) -> Handler:
        kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        for name in " ".join(names).split():
            HANDLERS[name] = lambda words: function(*_decoded(kinds, words))
        return function

    return register


def _decoded(kinds: list[Any], words: Any) -> list[Any]:
    values: list[Any] = []
    position = 0
    for kind in kinds:
        word = words[position]
        if kind == Dim3:
            position += 1
            values.append((word & 0xFFFFFFFF, word >> 32, words[position] & 0xFFFFFFFF))
        else:
            values.append(ctypes.c_int(word).value if kind is Int else word)
        position += 1
    return values


def put(address: int, value: Any, kind: Any = ctypes.c_uint64) -> None:
    """Through one of the call's pointers."""
    if not address:
        raise CudaError(Code.INVALID_VALUE)
    kind.from_address(address).value = value


def put_if_wanted(address: int, value: Any, kind: Any = ctypes.c_uint64) -> None:
    """Through a pointer that may be null."""
    if address:
        put(address, value, kind)


def refuse(code: int, kind: str, headline: str, *notes: str) -> NoReturn:
    """Ends the call with a finding, at the user's line."""
    _, text, line = source = call.site.source()
    quoted = "".join(text.split("\n")[line - 1 : line]).strip()
    details = (f"{call.site}  {quoted}", *notes)
    raise CudaError(code, Fault(kind, f"{headline} in {call.name}", details, (str(call.site),), (source,)))


def _dispatch(name: bytes, words: Any, host: int, error: Any, frames: Any, depth: int) -> int:
    outer = vars(call).copy()  # a callback may call CUDA too
    plain = _SUFFIX.sub("", name.decode(), count=1)
    call.name, call.host, call.site = plain, Host(host), CallSite(frames[:depth], host != Host.PROGRAM)
    try:
        if _fatal and not _WORKS_AFTER_A_FAULT.search(plain):
            return _fatal[0]
        return _answer(words)
    except BaseException as raised:
        code = _deliver(raised, error)
        last_errors.update({threading.get_ident(): code} if code else {})
        return code
    finally:
        vars(call).update({key: outer[key] for key in ("name", "host", "site") if key in outer})


def _answer(words: Any) -> int:
    try:
        if call.name not in HANDLERS:
            raise IncompleteError(f"{call.site}: the virtual GPU does not have {symbols.demangled(call.name)}")
        return HANDLERS[call.name](words) or 0
    except CudaError as error:
        if error.fault is None:
            raise
        with recorded(call.name):
            raise KernelError([error.fault]) from error
    except IncompleteError as error:
        if is_recorded(error):
            raise
        with recorded(call.name):
            raise


def _deliver(raised: BaseException, error: Any) -> int:
    """Python code gets the exception. A program is told on standard error, and gets what a GPU would give it."""
    if isinstance(raised, CudaError):
        return raised.code
    if call.host == Host.PROGRAM:
        return _tell_program(raised)
    if _NEVER_RAISES.search(call.name):
        if session.current().log is None:
            print(raised, file=sys.stderr)
    elif call.host == Host.TORCH:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(raised))
        error[0] = id(raised)
        return 0
    else:
        call.pending = raised
    return _code_of(raised) or Code.LAUNCH_FAILURE


def _code_of(raised: BaseException) -> int:
    if isinstance(raised.__cause__, CudaError):
        return raised.__cause__.code
    if not isinstance(raised, KernelError):
        return Code.NOT_SUPPORTED
    if (first := raised.faults[0]).kind != "launch limit":
        return next((_FATAL[fault.kind] for fault in raised.faults if fault.kind in _FATAL), 0)
    if "at once" in first.headline:
        return Code.COOPERATIVE_TOO_LARGE
    if "registers each" in first.headline:
        return Code.OUT_OF_RESOURCES
    is_shape = re.search(r": (grid\.[xyz]|block\.|a block has)", first.headline) and call.host != Host.PYCUDA
    return Code.INVALID_CONFIGURATION if is_shape else Code.INVALID_VALUE


def _tell_program(raised: BaseException) -> int:
    ctypes.CDLL(None).fflush(None)
    sys.stdout.flush()
    if not isinstance(raised, KernelError):  # what follows would only mislead
        if isinstance(raised, IncompleteError):
            print(f"INCOMPLETE  {raised}", file=sys.stderr)
        else:
            traceback.print_exc()
        os._exit(1)
    for fault in raised.faults:
        if (key := (fault.kind, fault.places)) not in _told:
            _told.add(key)
            print(f"FAILED  {fault}", file=sys.stderr, flush=True)
    code = _code_of(raised)
    if code not in _FATAL.values():
        return code
    _fatal.append(code)
    return 0  # a launch returns before its kernel runs


@functools.cache
def connect() -> object:
    """Before any library with stubs is loaded."""
    handler = ctypes.c_void_p.in_dll(libraries.load_globally(libraries.own_library("bridge.cpp")), "nh_handler")
    callback = _CALLBACK(_dispatch)
    handler.value = ctypes.cast(callback, ctypes.c_void_p).value
    atexit.register(setattr, handler, "value", None)
    return callback


def stubs_for(needed: set[str], host: Host) -> list[str]:
    names = sorted(filter(libraries.CUDA_SYMBOL.fullmatch, needed))
    return [f"NH_STUB({name}, nh_call_from_{host.name.lower()})" for name in names]
