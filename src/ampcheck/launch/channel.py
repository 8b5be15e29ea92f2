"""Messages between two processes: a word, a value that `codec` can carry, and open files."""

import contextlib
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from ampcheck import codec

Message = tuple[str, Any]

_LENGTH = struct.Struct("!Q")
_CHUNK = 1 << 18
_MOST_FILES = 8


def frame(word: str, value: Any = None) -> bytes:
    body = codec.encode([word, value])
    return _LENGTH.pack(len(body)) + body


class Channel:
    """One end of a stream socket. The loss of the other end shows only as `ended`."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.ended = False
        self.files: deque[int] = deque()
        self._buffer = bytearray()
        self._messages: deque[Message] = deque()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, word: str, value: Any = None, files: Sequence[int] = ()) -> None:
        self.send_frame(frame(word, value), files)

    def send_frame(self, data: bytes, files: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            sent = socket.send_fds(self.socket, [data], files) if files else 0
            if sent < len(data):
                self.socket.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> Message | None:
        """Wait for the next message. None when the other end has gone."""
        while not self._messages and not self.ended:
            self._read()
        return self._messages.popleft() if self._messages else None

    def receive_ready(self) -> list[Message]:
        """Read once from a socket that is readable: a sender that stops halfway blocks nobody."""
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
            data, files, _, _ = socket.recv_fds(self.socket, _CHUNK, _MOST_FILES)
        except OSError:
            data, files = b"", []
        self.ended = not data
        self.files += files
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            word, value = codec.decode(bytes(memoryview(self._buffer)[_LENGTH.size : end]))
            del self._buffer[:end]
            self._messages.append((word, value))
