"""What the file of an empty slot says about the server's cache."""

import itertools
import struct

from policies.calls import CacheLayout

MAGIC = b"qsgg"
VERSIONS = (2, 3, 4)  # 2 on b9864, 3 from b10867 to b11401, 4 on b11434
_HEADER_BYTES = (12, 28)  # the header of a file without tokens: plain, and as newer builds wrap the token list


def read_layout(data: bytes) -> CacheLayout | None:
    """Reads the KV cache's layout from an empty slot's saved file, or returns None for an unknown format.

    The layout is the number of streams (1 if all slots share the cache), and whether a second cache, such as a sliding
    window, follows. After its tokens the file has each attention cache: the number of streams, and each stream's number
    of cells.
    """
    try:
        magic, version, words = struct.unpack_from("<4sII", data)
        (streams,) = struct.unpack_from("<I", data, start := 12 + 4 * words)
    except struct.error:
        return None
    end = start + 4 + 4 * streams
    if magic != MAGIC or version not in VERSIONS or not streams or end > len(data) or any(data[start + 4 : end]):
        return None
    rest = data[end:]
    return CacheLayout(streams, True if rest == data[start:end] else None if rest else False)


def layout_of_size(size_bytes: int, slot_count: int) -> CacheLayout | None:
    """Infers the KV cache's layout from the size of an empty slot's saved file, when the proxy cannot read the file.

    The layout is the number of streams (1 if all slots share the cache), and whether a second cache, such as a sliding
    window, follows. Returns None unless exactly one layout gives that size.
    """
    fitting = [
        CacheLayout(streams, caches == 2)
        for header, streams, caches in itertools.product(_HEADER_BYTES, {1, slot_count}, (1, 2))
        if header + caches * (4 + 4 * streams) == size_bytes
    ]
    return fitting[0] if len(fitting) == 1 else None
