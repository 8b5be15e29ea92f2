"""Reads a failed rank's Python and C++ stacks from its output."""

import itertools
import linecache
import re
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*call first\):\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_CPP_FRAME = re.compile(r"^\d+ +(?:void )?([\w:~]+)", re.MULTILINE)
_CPP_FRAMES_SHOWN = 8


class StackFrame(NamedTuple):
    module: str
    function: str
    file: str
    line: int

    @property
    def is_user_code(self) -> bool:
        installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib"))
        is_library = self.module.partition(".")[0] in ("paddle", "ampcheck")
        return not (is_library or self.file.startswith(("<", *installed)))

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {source}'.rstrip()


def dumped_frames(output: str) -> list[StackFrame]:
    """Parse faulthandler's dump into the frames from the job's target inwards, outermost first."""
    threads = _THREAD.findall(output)
    # faulthandler lists the main thread last.
    main = threads[-1][1] if threads else ""
    dump = next((text for kind, text in threads if kind != "Thread"), main)
    frames = []
    for escaped, line, function in _DUMPED_FRAME.findall(dump):
        file = escaped.encode().decode("unicode_escape", errors="replace")
        module = _module_of(file)
        if module.startswith("ampcheck.launch.") and module != "ampcheck.launch.trial":
            break
        if "runpy" not in file:
            frames.append(StackFrame(module, function, file, int(line)))
    return frames[::-1]


def cpp_calls(output: str) -> list[str]:
    """Return the innermost calls of Paddle's C++ traceback, without their arguments."""
    stack = output.rpartition("C++ Traceback")[2] if "C++ Traceback" in output else ""
    runs = ((name, len(list(run))) for name, run in itertools.groupby(_CPP_FRAME.findall(stack)))
    calls = [name if count == 1 else f"{name} ({count} times)" for name, count in runs]
    return calls[-_CPP_FRAMES_SHOWN:]


def stack_facts(stacks: Sequence[Sequence[StackFrame]]) -> dict[str, str]:
    """Return the stack's part of `RankFailure.facts`. The innermost frame is the first stack's."""
    frames = [frame for stack in stacks for frame in stack]
    if not frames:
        return {}
    innermost = next(stack for stack in stacks if stack)[-1]
    names = dict.fromkeys(f"{frame.module}:{frame.function}" for frame in frames)
    return {"module": innermost.module, "function": innermost.function, "stack": " ".join(names)}


def _module_of(file: str) -> str:
    path = Path(file).with_suffix("")
    roots = [Path(root) for root in sys.path if root and path.is_relative_to(root)]
    # An editable install, or a patched copy of Paddle, may not be on this process's `sys.path`.
    roots += [folder.parent for folder in path.parents if _is_known_package(folder)]
    parts = min((path.relative_to(root).parts for root in roots), key=len, default=(path.name,))
    return ".".join(parts).removesuffix(".__init__")


def _is_known_package(folder: Path) -> bool:
    return folder.name in ("paddle", "ampcheck") and (folder / "__init__.py").is_file()
