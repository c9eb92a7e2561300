"""The options that `usher run` and `usher serve` share, and how their help is laid out."""

import shlex
from typing import Any

import click

from proxy.commands import options
from proxy.llama.server_command import server_words

_COUNT = click.IntRange(min=1)
_SECONDS = click.FloatRange(min=0)
_TIMEOUT = click.FloatRange(min=0, min_open=True)

WHAT_IT_DOES = """
The command gets a private port, --no-cache-idle-slots and --slot-save-path DIR. For right answers, a sliding-window
model also gets a --batch-size equal to its ubatch, and under --swa-full --cache-ram 0. Apart from the batch size, a
flag that you have set yourself wins. Nothing that is added changes the context size or the use of VRAM.

Snapshots of conversations are written to --slot-dir. With a command, that is by default llama-usher/slots in your
cache folder. They hold your prompts. `usher snapshots` lists and deletes them. The same folder keeps a history of
the requests' counts and times, with no prompt text. The log goes to standard error, and nothing else is written.
"""


class Option(click.Option):
    def __init__(self, flag: str, explanation: str, **more: Any) -> None:
        variable = "USHER_" + flag.removeprefix("--").replace("-", "_").upper()
        super().__init__([flag], envvar=variable, help=explanation, **more)
        self.group = ""
        if isinstance(self.type, click.IntRange | click.FloatRange):
            self.metavar = "N" if isinstance(self.type, click.IntRange) else "SECONDS"


class ProxyCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.params:
            if isinstance(parameter, Option) and (record := parameter.get_help_record(ctx)):
                groups.setdefault(parameter.group, []).append(record)
        for name, records in groups.items():
            with formatter.section(name):
                formatter.write_dl(records)
        formatter.write_paragraph()
        formatter.write_text("Each option is also a variable: --slot-dir is USHER_SLOT_DIR.")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            at = found.start if (found := server_words(typed)) else None
            if at is None or "--" in typed[:at] or error.option_name in {word.partition("=")[0] for word in typed[:at]}:
                raise
            wanted = shlex.join([*typed[:at], "--", *typed[at:]])
            raise click.UsageError(f"the server's command needs -- before it: usher {self.name} {wanted}") from None


def group(name: str, *members: Option) -> list[click.Parameter]:
    for member in members:
        member.group = name
    return list(members)


def shared(drain_s: float) -> list[click.Parameter]:
    return [
        *group(
            "Features",
            Option(
                "--without",
                "Turn off snapshots, pacing, coalescing, work-ahead, system-merging or all. Repeatable.",
                type=options.FEATURE,
                multiple=True,
            ),
            Option("--profile", "A client profile to add. Repeatable.", type=options.PROFILE, multiple=True),
            Option("--show-prompt-text", "Show first words and changed words on the page.", is_flag=True),
            Option(
                "--keep-alive", "Seconds between keep-alives on a silent stream; 0 for none.", type=_SECONDS, default=10
            ),
            Option(
                "--tokenizer",
                "A tokenizer.json or a Hugging Face repository, to count tokens locally.",
                metavar="PATH_OR_HUB_REPO",
            ),
        ),
        *group(
            "Snapshots",
            Option("--slot-dir", "Their folder, which is the server's --slot-save-path.", type=options.FOLDER),
            Option("--slot-dir-size", "Disk space for them.", type=options.SIZE, default="20GiB"),
            Option("--write-budget", "What they may write in 24 hours.", type=options.SIZE, default="100GiB"),
        ),
        *group(
            "The server",
            Option(
                "--upstream-api-key", "The key for the proxy's own calls. Never lent to a client.", type=options.KEY
            ),
            Option(
                "--ubatch",
                "Its --ubatch-size, where that is not in the command.",
                type=_COUNT,
                default=512,
            ),
        ),
        *group(
            "Limits",
            Option(
                "--max-body-size",
                "The largest request body, also after decompression.",
                type=options.SIZE,
                default="64MiB",
            ),
            Option("--max-buffered", "Requests and replies held in memory, in all.", type=options.SIZE, default="1GiB"),
            Option("--max-nesting", "The deepest JSON.", type=click.IntRange(8, 250), default=200),
            Option(
                "--max-queue", "Requests that may wait for a slot, per model.", type=click.IntRange(min=0), default=512
            ),
            Option("--max-conversations", "Conversations remembered.", type=_COUNT, default=4096),
        ),
        *group(
            "Time-outs, in seconds",
            Option("--client-timeout", "For a client that stops reading or sending.", type=_TIMEOUT, default=60),
            Option("--stall-timeout", "For a server with work that makes no progress.", type=_TIMEOUT, default=600),
            Option("--drain-timeout", "For running requests to end, at a stop.", type=_SECONDS, default=drain_s),
            Option("--save-timeout", "For saving conversations after that.", type=_SECONDS, default=20),
        ),
    ]
