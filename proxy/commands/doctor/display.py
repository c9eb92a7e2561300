"""Prints the doctor's report in a terminal."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from proxy.commands.doctor.report import Report
from proxy.llama.client import Json

_STYLES = {"wrong-answers": "bold red", "slow": "bold yellow", "note": "bold cyan"}


def show(report: Report, extras: Json) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in sorted(report.findings, key=lambda each: (-(each.seconds or 0), list(_STYLES).index(each.severity))):
        cost = "" if finding.seconds is None else f"  {finding.seconds:,.1f} s"
        body = Text.assemble(
            (finding.id + cost, "bold"), f"\n{finding.summary}\n", ("Fix: ", "bold"), f"{finding.fix}\n"
        )
        table.add_row(Text(finding.severity.replace("-", " "), _STYLES[finding.severity]), body)
    for unchecked in report.not_checked:
        table.add_row(Text("not checked", "magenta"), Text.assemble((unchecked.id, "bold"), f": {unchecked.reason}"))
    for passed in report.passed:
        table.add_row(Text("passed", "green"), passed.summary)
    console.print(table)
    console.print(
        f"\n{len(report.findings)} found, {len(report.passed)} passed, {len(report.not_checked)} not checked."
    )
    for comparison in extras.get("vary", []):
        console.print(comparison["summary"])
    if advice := extras.get("recommended"):
        console.print("\nRecommended command line:", style="bold")
        console.print(f"  {advice['with_usher']}\n", soft_wrap=True)  # one line, so that it can be pasted
        for note in advice["notes"]:
            console.print(note)
