"""Linux's seccomp and ptrace interfaces on x86-64."""

import ctypes
import errno
import functools
import io
import os
import struct
from collections.abc import Iterable

from ampcheck.errors import SetupError

CONTINUE, CONTINUE_TO_CALL, INTERRUPT, LISTEN = 7, 24, 0x4207, 0x4208
_GET_REGISTERS, _SET_REGISTERS, _GET_EVENT, _SEIZE = 12, 13, 0x4201, 0x4206
EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP = 4, 7, 128
# TRACESYSGOOD, TRACEFORK, TRACEVFORK, TRACECLONE, TRACEEXEC, TRACESECCOMP and EXITKILL.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 22, 38, 0x59616D61
_PRCTL, _MODE_FILTER = 157, 2
_RESTART_UNLESS_HANDLED = 514

AT_EMPTY_PATH = 0x1000
IOCTL = 16
_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_BITS, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_ALLOW, _TRACE, _MISSING = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS
_X86_64 = 0xC000003E
_NEWEST_CALL = 451
_HIDDEN_CALLS = (78, 425, 437)
"""getdents, io_uring_setup and openat2 fail with ENOSYS, so programs use older calls instead."""
_STAT_FLAGS = {262: 3, 332: 2}
"""Which argument of newfstatat and statx can say that the call is a plain fstat."""
OPEN_FLAGS = {2: 1, 257: 2}
"""Which argument of open and openat has the flags."""
_ATTRIBUTE_IOCTLS = (0x40086602, 0x401C5820, 0x40087602, 0x40806685)
"""These change a file through a read-only descriptor, as chattr does."""

_Registers = ctypes.c_int64 * 27
# Indexes into struct user_regs_struct.
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
_RESULT, _NUMBER, _INSTRUCTION, _CODE_SEGMENT, _STACK = 10, 15, 16, 17, 19
_RED_ZONE = 128
_PATH_MAX = 4096

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 4]


class CannotContain(SetupError):
    def __init__(self, action: str) -> None:
        super().__init__(
            f"the script was stopped before it could {action}, which cannot be contained. "
            "Leave that out of the run that you check."
        )


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def ptrace(request: int, thread: int, data: object = 0) -> None:
    if _libc.ptrace(request, thread, 0, data):
        raise error(ctypes.get_errno())


def seize(pid: int) -> None:
    ptrace(_SEIZE, pid, _OPTIONS)


def id_before_exec(thread: int) -> int:
    former = ctypes.c_ulong()
    ptrace(_GET_EVENT, thread, ctypes.byref(former))
    return former.value


@functools.lru_cache(64)
def memory_of(thread: int) -> io.FileIO:
    """Open the thread's memory. Callers must clear the cache when a thread exits or calls exec."""
    try:
        return io.FileIO(f"/proc/{thread}/mem", "r+")
    except PermissionError as denied:
        raise CannotContain("use files from a process that forbids debugging") from denied


def allow_tracer(pid: int) -> None:
    _libc.prctl(_PR_SET_PTRACER, pid, 0, 0, 0)  # only kernels with Yama know or need this


def restart_if_interrupted(thread: int) -> None:
    """Restart a call that failed with EINTR, unless a signal handler will run.

    Under ptrace, even an ignored signal interrupts a waiting call.
    """
    registers = _Registers()
    ptrace(_GET_REGISTERS, thread, registers)
    if registers[_NUMBER] >= 0 and registers[_RESULT] == -errno.EINTR:
        registers[_RESULT] = -_RESTART_UNLESS_HANDLED
        ptrace(_SET_REGISTERS, thread, registers)


def install_filter(code: bytes) -> None:
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    if _libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or _libc.prctl(
        _PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0
    ):
        raise error(ctypes.get_errno())


def compile_filter(traced: Iterable[int], stops_reads: bool) -> bytes:
    """Return a BPF program that stops these calls for the tracer. With no tracer, they fail."""

    def step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    def when(test: int, value: int, *body: bytes) -> list[bytes]:
        return [step(test, value, 0, len(body)), *body]

    allow, trace, missing = (step(_RETURN, action) for action in (_ALLOW, _TRACE, _MISSING))
    steps = [step(_LOAD, 4), step(_IF_EQUAL, _X86_64, 1), trace, step(_LOAD, 0)]
    steps += when(_IF_ABOVE, _NEWEST_CALL, missing)
    for number in _HIDDEN_CALLS:
        steps += when(_IF_EQUAL, number, missing)
    for number in traced:
        body = [trace]
        if number in _STAT_FLAGS:
            load = step(_LOAD, 16 + 8 * _STAT_FLAGS[number])
            body = [load, *when(_IF_BITS, AT_EMPTY_PATH, allow), trace]
        elif number in OPEN_FLAGS and not stops_reads:
            load = step(_LOAD, 16 + 8 * OPEN_FLAGS[number])
            body = [load, *when(_IF_BITS, os.O_ACCMODE | os.O_CREAT | os.O_TRUNC, trace), allow]
        elif number == IOCTL:
            tests = [part for code in _ATTRIBUTE_IOCTLS for part in when(_IF_EQUAL, code, trace)]
            body = [step(_LOAD, 24), *tests, allow]
        steps += when(_IF_EQUAL, number, *body)
    return b"".join([*steps, allow])


class Call:
    """A system call at which a thread has stopped. Changes take effect in `resume`."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self._registers = _Registers()
        ptrace(_GET_REGISTERS, thread, self._registers)
        self.number: int = self._registers[_NUMBER]
        self.arguments: list[int] = [self._registers[index] for index in _ARGUMENTS]
        if self._registers[_CODE_SEGMENT] != 0x33:
            raise CannotContain("run a 32-bit program")
        self.paths: list[str] = []
        """The real paths to which the call was redirected."""
        self.result: int | None = None
        """If set, this replaces the kernel's return value."""
        self.output_patches: dict[int, bytes] = {}
        """Bytes to write over the kernel's output, by address."""
        self._original = (self.number, [*self.arguments])
        self._free_stack: int = self._registers[_STACK] - _RED_ZONE

    def integer(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def read(self, address: int, size: int) -> bytes:
        if address <= 0:
            raise error(errno.EFAULT)
        return os.pread(memory_of(self.thread).fileno(), size, address)

    def write(self, address: int, data: bytes) -> None:
        if address <= 0 or os.pwrite(memory_of(self.thread).fileno(), data, address) < len(data):
            raise error(errno.EFAULT)

    def path(self, index: int) -> str:
        return os.fsdecode(self.read(self.arguments[index], _PATH_MAX).partition(b"\0")[0])

    def redirect(self, index: int, path: str, header: bytes = b"") -> None:
        self.arguments[index] = self._push(header + os.fsencode(path) + b"\0")
        self.paths.append(path)

    def _push(self, data: bytes) -> int:
        """Put `data` on the unused part of the thread's stack, and return its address."""
        self._free_stack = (self._free_stack - len(data)) & ~7
        self.write(self._free_stack, data)
        return self._free_stack

    def skip(self, result: int) -> None:
        self.number, self.result = -1, result

    def resume(self) -> bool:
        """Resume the thread. Return True if it will stop when the call returns, for `finish`."""
        if self.number == -1 and self.result is not None:
            self._registers[_RESULT] = self.result
            self._store(-1, self._original[1])
        elif self.output_patches or (self.number, self.arguments) != self._original:
            self._store(self.number, self.arguments)
            ptrace(CONTINUE_TO_CALL, self.thread)
            return True
        ptrace(CONTINUE, self.thread)
        return False

    def finish(self) -> None:
        """Restore the registers, which callers and restarted calls expect to be unchanged."""
        ptrace(_GET_REGISTERS, self.thread, self._registers)
        if self._registers[_RESULT] >= 0:
            if self.result is not None:
                self._registers[_RESULT] = self.result
            for address, data in self.output_patches.items():
                self.write(address, data)
        self._store(*self._original)
        ptrace(CONTINUE, self.thread)

    def _store(self, number: int, arguments: list[int]) -> None:
        self._registers[_NUMBER] = number
        for index, value in zip(_ARGUMENTS, arguments, strict=True):
            self._registers[index] = value
        ptrace(_SET_REGISTERS, self.thread, self._registers)


class FilterCall(Call):
    """Makes a thread add a seccomp filter, and then repeat the call that it was entering."""

    def __init__(self, thread: int, code: bytes) -> None:
        super().__init__(thread)
        program = self._push(struct.pack("HP", len(code) // 8, self._push(code)))
        self.number, self.arguments = _PRCTL, [_PR_SET_SECCOMP, _MODE_FILTER, program, 0, 0, 0]

    def finish(self) -> None:
        ptrace(_GET_REGISTERS, self.thread, self._registers)
        if failure := -self._registers[_RESULT]:
            raise CannotContain(f"go on without a seccomp filter ({os.strerror(failure)})")
        self._registers[_RESULT], arguments = self._original
        self._registers[_INSTRUCTION] -= 2  # the length of `syscall`
        self._store(-1, arguments)
        ptrace(CONTINUE, self.thread)
