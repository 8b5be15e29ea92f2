"""Encodes plain data, dataclasses and NumPy arrays. Unlike pickle, decoding never runs code.

NumPy is imported only when an array is met, so that a launcher can start its fork server first.
"""

from typing import TypeVar

import msgpack
import msgspec

_ARRAY = 1
_T = TypeVar("_T")


def encode(value: object) -> bytes:
    """Encode None, bools, numbers, text, bytes, arrays, and containers and dataclasses of them."""
    return msgspec.msgpack.encode(value, enc_hook=_encode_numpy)


def decode(data: bytes) -> object:
    """Decode to lists, dicts and read-only arrays. Raises ValueError on damaged data."""
    return msgpack.unpackb(data, ext_hook=_decode_array, strict_map_key=False)


def stream_decoder() -> msgpack.Unpacker:
    """Return a decoder that is fed bytes as they arrive, and yields each complete value."""
    return msgpack.Unpacker(ext_hook=_decode_array, strict_map_key=False, max_buffer_size=0)


def decode_all(data: bytes) -> list[object]:
    """Decode values that were written one after another. A cut-off last value is left out."""
    unpacker = stream_decoder()
    unpacker.feed(data)
    return list(unpacker)


def canonical(value: object) -> bytes:
    """Encode with dicts and sets sorted, so that equal values give equal bytes in any process."""
    return msgspec.msgpack.encode(value, enc_hook=_encode_numpy, order="deterministic")


def convert(decoded: object, into: type[_T]) -> _T:
    """Build dataclasses from decoded data. Raises ValueError if it does not fit their types."""
    return msgspec.convert(decoded, into, from_attributes=True)


def _encode_numpy(value: object) -> object:
    import numpy as np

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return msgspec.msgpack.Ext(_ARRAY, encode([value.dtype.str, value.shape, value.tobytes()]))
    raise TypeError(f"cannot encode a {type(value).__name__}")


def _decode_array(_code: int, data: bytes) -> object:
    import numpy as np

    dtype, shape, content = msgpack.unpackb(data)
    return np.frombuffer(content, dtype).reshape(shape)
