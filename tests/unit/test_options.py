import codecs

import pytest
from click.testing import CliRunner

from policies.prompts.profiles import parse_profile
from proxy.addresses import listen_address, upstream_url
from proxy.commands.options import size_in_bytes
from proxy.commands.serve.command import serve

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
        (PROFILE.encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_bad_profile_names_its_cause(saved, cause):
    with pytest.raises(ValueError, match=cause):
        parse_profile(saved)
