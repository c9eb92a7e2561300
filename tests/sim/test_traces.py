"""The benchmark on recorded sessions, with a made-up recording."""

import json
import lzma

import pytest
from click.testing import CliRunner

from tests.benchmarks.sessions import main


def request(tokens, stop, input_type):
    hashes = list(range(tokens // 64))
    return {"type": "n", "in": tokens, "out": 100, "stop": stop, "hash_ids": hashes, "input_types": [input_type]}


TURNS = [request(3000, "tool_use", "text"), request(3500, "end_turn", "tool_result"), request(3700, "end_turn", "text")]
SESSION = json.dumps({"tool_tokens": 1000, "system_tokens": 1000, "requests": TURNS})


def replay(folder, data, name="trace.jsonl"):
    (folder / name).write_bytes(data)
    options = ["--machine", "strix-qwen", "--slots", "1", "--people", "1", "--json", folder / "out.json"]
    return CliRunner().invoke(main, list(map(str, [folder / name, *options])))


def test_a_rewriting_template_waits_for_the_tool_loop_again(tmp_path):
    result = replay(tmp_path, f"\ufeff{SESSION}\r\n\r\n".encode())
    assert result.stdout.startswith("Simulated")
    rows = [line.split(" | ") for line in result.stdout.splitlines() if " direct " in line]
    rewriting, keeping = (float(row[6].split()[0]) for row in rows)
    assert rewriting > 2 * keeping
    assert replay(tmp_path, lzma.compress(SESSION.encode()), "trace.xz").stdout == result.stdout


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        ("", "trace.jsonl", "no session"),
        (f"{SESSION}\n{{", "trace.jsonl", "line 2"),
        ('{"id": 1}', "trace.jsonl", "tool_tokens"),
        (SESSION.replace('"out"', '"other"'), "trace.jsonl", "needs `in`, `out`"),
        (SESSION, "trace.xz", "no whole .xz"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, data, name, cause):
    result = replay(tmp_path, data.encode(), name)
    assert (result.exit_code, cause in result.stderr) == (2, True)
