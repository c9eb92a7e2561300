import codecs

import pytest
from click.testing import CliRunner

from policies.prompts.profiles import parse_profile
from proxy.addresses import listen_address, upstream_url
from proxy.commands.bench.command import bench
from proxy.commands.options import size_in_bytes
from proxy.commands.serve.command import run, serve
from proxy.commands.snapshots import snapshots
from proxy.llama.server_command import ServerCommand

PROFILE = '# für mich\nname = "mine"\nuser_agent = ["my-agent"]\n'


@pytest.mark.parametrize("typed", ["http://host:8080", "http://host:8080/", "host:8080/v1", " HTTP://host:8080/v1/ "])
def test_an_upstream_as_people_type_it(typed):
    assert upstream_url(typed) == "http://host:8080"


def test_addresses_and_sizes():
    assert upstream_url("https://host/llama/v1") == "https://host/llama"
    assert [listen_address(typed) for typed in ("0.0.0.0:1", ":2", "[::1]:3")] == [
        ("0.0.0.0", 1),
        ("127.0.0.1", 2),
        ("::1", 3),
    ]
    assert [size_in_bytes(typed) for typed in ("7", "2k", "1.5 MiB", "2Gi", "2GB")] == [
        7,
        2048,
        1572864,
        2**31,
        2 * 10**9,
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--upstream", "ftp://host"], "not a URL"),
        (["--upstream", "localhost:8081"], "own address"),
        (["--listen", "everywhere"], "not HOST:PORT"),
        (["--slot-dir-size", "lots"], "not a size"),
        (["--profile", "missing.toml"], "No such file"),
        (["--upstream-api-key", "one\ntwo"], "control character"),
        (["--", "no-such-program"], "cannot find"),
        (["--upstream", "host", "--", "true"], "not both"),
    ],
)
def test_a_bad_option_names_its_cause(arguments, cause):
    result = CliRunner().invoke(serve, arguments)
    assert result.exit_code == 2 and cause in result.output


def test_each_flag_has_a_variable():
    assert "not a URL" in CliRunner().invoke(serve, env={"USHER_UPSTREAM": "host:1,ftp://other"}).output
    flags = [parameter for parameter in serve.params if parameter.name != "words"]
    assert [flag.envvar for flag in flags] == [f"USHER_{flag.name.upper()}" for flag in flags]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + PROFILE.encode(),
        PROFILE.encode("utf-16"),
        PROFILE.replace("\n", "\r\n").encode(),
        PROFILE.replace("\n", "\r").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr"],
)
def test_a_profile_as_editors_save_it(saved):
    assert parse_profile(saved) == parse_profile(PROFILE.encode())


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b'name = "a"\nuseragent = []', "unknown field `useragent`"),
        (b'name = "a"\nuser_agent = "x"', r"Expected `array`.*user_agent"),
        (b'name = "a"\nkeep_alive = "ping"', "keep_alive"),
        (b"name = a", "line 1"),
        (b'name = "my agent"', "1 to 32 letters"),
        (PROFILE.encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_bad_profile_names_its_cause(saved, cause):
    with pytest.raises(ValueError, match=cause):
        parse_profile(saved)


@pytest.mark.parametrize(
    ("saved", "key"),
    [
        (b"one\ntwo\n", "two"),
        (b"one\n \n", "one"),
        (b"one\ntwo \n# a comment", "one"),
        ("one\r\n".encode("utf-16"), None),
    ],
)
def test_the_proxy_takes_only_a_key_that_a_header_can_hold(tmp_path, saved, key):
    (tmp_path / "keys").write_bytes(saved)
    assert ServerCommand(["llama-server", "--api-key-file", str(tmp_path / "keys")]).api_key == key


def test_an_option_after_the_command_is_told_where_it_goes():
    result = CliRunner().invoke(run, ["/nowhere/llama-server", "-m", "model.gguf", "--without", "snapshots"])
    assert result.exit_code == 2 and "--without is an option of the proxy" in result.output


def test_clear_deletes_only_the_proxys_files_and_takes_a_tilde(tmp_path):
    own = [f"usher-{'a' * 33}.bin", "usher-0123abcd-7.bin", "usher-0123abcd-scratch.bin"]
    for name in (*own, "usher-notes.bin"):
        (tmp_path / name).touch()
    (tmp_path / "usher-01234567.bin").mkdir()
    result = CliRunner().invoke(snapshots, ["clear"], env={"HOME": str(tmp_path), "USHER_SLOT_DIR": "~"})
    assert "Deleted 3 snapshots" in result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["usher-01234567.bin", "usher-notes.bin"]


@pytest.mark.parametrize("command", [bench, run, serve, *snapshots.commands.values()], ids=lambda each: each.name)
def test_every_slot_dir_takes_a_tilde(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (option,) = (each for each in command.params if "--slot-dir" in each.opts)
    assert option.type.convert("~", option, None) == tmp_path
