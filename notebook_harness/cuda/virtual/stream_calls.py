"""Streams and events, for both the runtime's names and the driver's."""

import ctypes

from notebook_harness.cuda.virtual import streams
from notebook_harness.cuda.virtual.bridge import Code, CudaError, Int, handles, put, put_if_wanted, refuse

_DISABLE_TIMING = 2
_untimed: set[int] = set()


@handles("cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority")
@handles("cuStreamCreate cuStreamCreateWithPriority")
def create_stream(result: int) -> None:
    put(result, streams.new_stream())


@handles("cudaStreamSynchronize cudaStreamQuery cudaStreamAttachMemAsync cudaStreamSetAttribute")
@handles("cuStreamSynchronize cuStreamQuery cuStreamAttachMemAsync")
def check_stream(stream: int) -> None:
    if stream not in streams.DEFAULT and stream not in streams.alive:
        refuse(Code.INVALID_HANDLE, "invalid handle", "use of a stream that was destroyed, or never created,")


@handles("cudaStreamDestroy cuStreamDestroy")
def destroy_stream(stream: int) -> None:
    check_stream(stream)
    if stream in streams.DEFAULT:
        raise CudaError(Code.INVALID_HANDLE)
    streams.alive.remove(stream)


@handles("cudaStreamIsCapturing cudaStreamGetCaptureInfo cudaStreamGetPriority cudaStreamGetFlags cudaStreamGetDevice")
def zero_of_stream(stream: int, result: int) -> None:
    check_stream(stream)
    put(result, 0, ctypes.c_int)


@handles("cudaDeviceGetStreamPriorityRange")
def priorities(least: int, greatest: int) -> None:
    put_if_wanted(least, 0, ctypes.c_int)
    put_if_wanted(greatest, -5, ctypes.c_int)


@handles("cudaLaunchHostFunc")
def call_host_function(stream: int, function: int, argument: int) -> None:
    check_stream(stream)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)


@handles("cudaStreamAddCallback")
def call_back(stream: int, function: int, argument: int) -> None:
    check_stream(stream)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(function)(stream, 0, argument)


@handles("cudaEventCreateWithFlags cuEventCreate")
def create_event(result: int, flags: Int) -> None:
    put(result, event := streams.new_handle())
    streams.events[event] = None
    if flags & _DISABLE_TIMING:
        _untimed.add(event)


@handles("cudaEventCreate")
def create_plain_event(result: int) -> None:
    create_event(result, Int(0))


@handles("cudaEventSynchronize cudaEventQuery cuEventSynchronize cuEventQuery")
def check_event(event: int) -> None:
    if event not in streams.events:
        refuse(Code.INVALID_HANDLE, "invalid handle", "use of an event that was destroyed, or never created,")


@handles("cudaEventRecord cudaEventRecordWithFlags cuEventRecord")
def record(event: int, stream: int) -> None:
    check_event(event)
    check_stream(stream)
    streams.events[event] = streams.milliseconds()


@handles("cudaStreamWaitEvent cuStreamWaitEvent")
def wait(stream: int, event: int) -> None:
    check_stream(stream)
    check_event(event)


@handles("cudaEventElapsedTime cuEventElapsedTime")
def elapsed(result: int, start: int, end: int) -> None:
    check_event(start)
    check_event(end)
    began, ended = streams.events[start], streams.events[end]
    if began is None or ended is None or _untimed & {start, end}:
        raise CudaError(Code.INVALID_HANDLE)
    put(result, ended - began, ctypes.c_float)


@handles("cudaEventDestroy cuEventDestroy")
def destroy_event(event: int) -> None:
    check_event(event)
    del streams.events[event]
