"""Recognises errors that a script gets only because its ranks have no GPU. Never imports Paddle."""

import re
import sys
import traceback

from ampcheck.errors import AmpcheckError, SetupError

_NO_GPU = re.compile(
    r"kernel `\w+` is not registered\.(?! Selected wrong (DataType|Layout))"
    r"|not compiled with (cuda|gpu|nccl|cinn)|CPU-only PaddlePaddle|in CPU only version"
    r"|(recompile|reinstall).* with (cuda|gpu|nccl)"
    r"|only (support|availa|implement)\w* ((on|in|for|by|with|paddle|compiled) )*(cuda|gpu|nvidia)"
    r"|(not|n't) (be )?(support|implement)\w* (on |in |for |by )?cpu"
    r"|ProcessGroup\w*.* does not support"
    r"|'paddle\.base\.(core|libpaddle)[\w.]*'.* attribute '\w*(cuda|gpu|nccl|stream|ipc|vmm)"
    r"|import name '\w*(cuda|gpu|nccl)\w*' from 'paddle\.base"
    r"|'paddle\.base\.libpaddle\.ProcessGroupGloo' object has no attribute"
    r"|lib(cu|nv|nccl)[\w-]*\.so|No such file or directory: '(nvidia-smi|nvcc)'|NVML",
    re.IGNORECASE,
)
_LONGEST_QUOTE = 300


def missing_feature(message: str) -> str:
    """Return the line of an error message that says what CPU ranks lack, or ""."""
    for line in message.splitlines():
        if _NO_GPU.search(line):
            return line.strip()[:_LONGEST_QUOTE]
    return ""


def behind(error: BaseException) -> SetupError | None:
    """Return the error to show in place of this one, if the emulation is its cause."""
    if isinstance(error, SystemExit):  # a script may log the error and exit
        return behind(error.__context__) if error.code and error.__context__ else None
    if isinstance(error, AmpcheckError) or not isinstance(error, Exception):
        return None
    if not (line := missing_feature(str(error))):
        return behind(error.__cause__) if error.__cause__ else None
    places = [
        f" ({frame.f_code.co_filename}:{number})"
        for frame, number in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0]
        not in ("paddle", "ampcheck", *sys.stdlib_module_names)
    ]
    return SetupError(
        f"the script needs something that the emulation of GPUs on CPU ranks lacks"
        f"{''.join(places[-1:])}:\n  {type(error).__name__}: {line}\nThe emulation is the cause, "
        "not the script. Turn that feature off, or run on GPUs with --device gpu."
    )
