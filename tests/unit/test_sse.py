from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.llama import sse

EVENTS = [b'data: {"a":"\xc3\xa9"}\n\n', b":\n\n", b"event: x\r\ndata: 1\r\ndata: 2\r\n\r\n", b"data: [DONE]\n\n"]


def split(stream, cuts):
    splitter, edges = sse.EventSplitter(), [0, *sorted(cuts), len(stream)]
    events = [event for start, end in pairwise(edges) for event in splitter.feed(stream[start:end])]
    return events, splitter.rest


def test_every_split_of_a_stream_gives_the_same_events():
    stream = b"".join(EVENTS) + b"data: cut"
    for cuts in (*combinations(range(len(stream)), 2), range(len(stream))):
        assert split(stream, cuts) == (EVENTS, b"data: cut")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([b"\n", b"\r", b"data:", b"x", b"\xff"])).map(b"".join), st.sets(st.integers(0, 60)))
def test_any_bytes_in_any_pieces_come_out_whole_and_cut_alike(stream, cuts):
    events, rest = split(stream, cuts)
    assert b"".join(events) + rest == stream
    assert (events, rest) == split(stream, [])


def test_the_data_of_an_event():
    assert [sse.data_of(event) for event in EVENTS] == ['{"a":"é"}'.encode(), None, b"1\n2", b"[DONE]"]


def test_a_line_may_be_of_any_length():
    event = b"data: " + b"x" * 3_000_000 + b"\n\n"
    assert split(event, range(0, len(event), 1000)) == ([event], b"")
