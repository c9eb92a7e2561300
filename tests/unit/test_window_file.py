import struct

import pytest

from proxy.llama.window_file import UnknownFormat, pad_window

HEADER = struct.pack("<4sII2i", b"qsgg", 4, 2, 7, 8)


def cache(positions, is_transposed):
    """One layer. A cell's key is its position twice, and its value is that once in each of two columns."""
    cells = b"".join(struct.pack("<iIi", position, 1, 1) for position in positions)
    data = [0 if position == 4 else position for position in positions]  # position 4 is the one that gets added
    rows = struct.pack("<iQ", 1, 2) + bytes(each for each in data for _ in range(2))
    values = struct.pack("<iII", 1, 1, 2) + bytes(data * 2) if is_transposed else rows
    return (
        struct.pack("<III", 2, 0, len(positions)) + cells + struct.pack("<IIII", is_transposed, 1, 0, 0) + rows + values
    )


@pytest.mark.parametrize("is_transposed", [0, 1])
def test_one_cell_of_zeros_is_added_before_the_window(tmp_path, is_transposed):
    start = HEADER + cache(range(8), is_transposed)
    (path := tmp_path / "slot").write_bytes(start + cache([7, 5, 6], is_transposed))
    expected = start + cache([4, 7, 5, 6], is_transposed)
    assert (pad_window(path, 3), path.read_bytes()) == (len(expected), expected)


WHOLE = HEADER + cache(range(8), 0) + cache([5, 6, 7], 0)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        WHOLE[:-1],
        WHOLE + b"more",
        WHOLE[:4] + b"\x05" + WHOLE[5:],
        HEADER + cache(range(8), 0) + cache([5, 7], 0),
        HEADER + cache(range(8), 0) * 2,
        HEADER + cache(range(8), 0) + cache([6, 7], 0),
    ],
    ids=["empty", "cut", "longer", "newer", "with-a-gap", "short", "first-cell-taken"],
)
def test_any_other_file_is_left_alone(tmp_path, data):
    (path := tmp_path / "slot").write_bytes(data)
    with pytest.raises(UnknownFormat):
        pad_window(path, 3)
    assert path.read_bytes() == data
