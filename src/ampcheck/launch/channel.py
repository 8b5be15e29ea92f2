"""Messages between two processes. Each has a kind, a value for `codec`, and file descriptors."""

import contextlib
import os
import socket
from collections import deque
from collections.abc import Sequence

from ampcheck import codec

Message = tuple[str, object]

_READ_BYTES = 1 << 18
_MAX_FILES = 8


def encode_message(kind: str, value: object = None) -> bytes:
    return codec.encode([kind, value])


class Channel:
    """One end of a stream socket. If the other end closes, `ended` is set and nothing is raised."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.ended = False
        self.files: deque[int] = deque()
        self._decoder = codec.stream_decoder()
        self._messages: deque[Message] = deque()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, kind: str, value: object = None, files: Sequence[int] = ()) -> None:
        self.send_bytes(encode_message(kind, value), files)

    def send_bytes(self, data: bytes, files: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            sent = socket.send_fds(self.socket, [data], files) if files else 0
            if sent < len(data):
                self.socket.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> Message | None:
        """Wait for the next message. Return None once the other end has closed."""
        while not self._messages and not self.ended:
            self._read()
        return self._messages.popleft() if self._messages else None

    def receive_ready(self) -> list[Message]:
        """Return the complete messages after a single read, so that a partial one cannot block."""
        self._read()
        messages = list(self._messages)
        self._messages.clear()
        return messages

    def close(self) -> None:
        self.ended = True
        self.socket.close()
        while self.files:
            os.close(self.files.pop())

    def _read(self) -> None:
        try:
            data, files, _, _ = socket.recv_fds(self.socket, _READ_BYTES, _MAX_FILES)
        except OSError:
            data, files = b"", []
        self.ended = not data
        self.files += files
        self._decoder.feed(data)
        self._messages.extend((kind, value) for kind, value in self._decoder)
