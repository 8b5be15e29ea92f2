"""Supervises `paddle.distributed.launch`, and cleans up after it even if the launcher is killed."""

import os
import subprocess
import sys
import tempfile
import threading
from typing import NoReturn


def main(descriptor: str, *arguments: str) -> NoReturn:
    os.setpgid(0, 0)  # leave Ctrl-C to the launcher
    # Its logs contain the whole environment, including secrets, so keep them out of CI's artifacts.
    try:
        private = tempfile.TemporaryDirectory(prefix="ampcheck-launch-")
    except OSError as error:
        sys.exit(f"cannot make a temporary folder: {error}. Set TMPDIR to one with free space.")
    with private as folder:
        command = [sys.executable, "-m", "paddle.distributed.launch", f"--log_dir={folder}"]
        launch = subprocess.Popen([*command, *arguments], cwd=folder)

        def kill_when_launcher_exits() -> None:
            os.read(int(descriptor), 1)
            launch.kill()

        threading.Thread(target=kill_when_launcher_exits, daemon=True).start()
        code = launch.wait()
    sys.exit(code if code >= 0 else 128 - code)
