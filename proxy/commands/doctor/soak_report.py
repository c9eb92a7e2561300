"""Turns the tallies of one or more soaks into rates, comparisons and findings."""

from collections import Counter
from dataclasses import asdict

from proxy.commands.doctor.rates import chance_of_difference, confidence_interval
from proxy.commands.doctor.report import Finding, NotChecked, Passed, Report
from proxy.commands.doctor.soak import Tally
from proxy.llama.client import Json

BASELINE = "baseline"
_FIX = (
    "Restart the server, and try a newer llama.cpp and GPU driver. On Vulkan, users report that such failures stop "
    "with a newer Mesa (26.2.4), and with GGML_VK_SERIALIZE_SUBMISSIONS=1, which is a diagnostic; the cause is "
    "unconfirmed. To test it: usher doctor --soak 200 --vary GGML_VK_SERIALIZE_SUBMISSIONS=1 -- llama-server ..."
)


def soak_report(tallies: dict[str, Tally]) -> tuple[Report, Json]:
    """Turns the failure counts of `usher doctor --soak`, a repeated stress test, into a report and its JSON figures.

    `tallies` has the counts for the unchanged server and for each environment variable that was tried, and each of
    those is compared with the unchanged server.
    """
    report = Report()
    for setting, tally in tallies.items():
        where = f"{setting}: " if len(tallies) > 1 else ""
        figures: Json = {"setting": setting} | _figures(tally)
        low, high = figures["interval_95"]
        summary = f"{where}{figures['failures']} of {tally.runs} runs failed (95% interval {low:.1%} to {high:.1%})."
        if tally.failures:
            report.add(Finding("flaky-backend", "wrong-answers", f"{summary} {_pattern(tally)}", _FIX, figures))
        else:
            report.add(Passed("flaky-backend", f"{summary} Cases: {', '.join(tally.cases)}.", figures))
        for case, reason in tally.skipped.items():
            report.add(NotChecked(f"soak-{case}", where + reason))
    settings = [setting for setting in tallies if setting != BASELINE]
    comparisons = [_compare(name, tallies[name], tallies[BASELINE], len(settings)) for name in settings]
    return report, {"soak": _figures(tallies[BASELINE]), "vary": comparisons}


def _figures(tally: Tally) -> Json:
    failures = len(tally.failed_runs)
    by_case = Counter(failure.case for failure in tally.failures)
    return {
        "runs": tally.runs,
        "failures": failures,
        "rate": failures / tally.runs,
        "interval_95": [round(bound, 6) for bound in confidence_interval(failures, tally.runs)],
        "failures_by_case": {case: by_case[case] for case in tally.cases},
        "largest_accepted_difference": round(tally.largest_accepted_difference, 4),
        "failed": [asdict(failure) for failure in tally.failures],
    }


def _pattern(tally: Tally) -> str:
    counts = Counter((failure.case, failure.kind) for failure in tally.failures)
    first, failed = tally.failures[0], tally.failed_runs
    text = ", ".join(f"{case} {kind}: {count}" for (case, kind), count in counts.items())
    text = f"By case: {text}. First in run {first.run}: {first.detail}."
    if tally.failures[-1].kind == "crash":
        return f"{text} The soak ended in run {tally.runs}, when the server stopped answering."
    if len(failed) == tally.runs > 1 and {kind for _, kind in counts} == {"mismatch"}:
        return f"{text} A small difference in every run can be a quantised model's rounding: see --tolerance."
    if len(failed) >= 5 and 1 < failed[0] == tally.runs - len(failed) + 1:
        return f"{text} Every later run failed too, so this may be one lasting fault, and the interval does not hold."
    return text


def _compare(setting: str, tally: Tally, baseline: Tally, comparisons: int) -> Json:
    failures, base_failures = len(tally.failed_runs), len(baseline.failed_runs)
    # Bonferroni: trying many settings must not turn up one by luck.
    p_value = min(1.0, comparisons * chance_of_difference(failures, tally.runs, base_failures, baseline.runs))
    significant = p_value < 0.05
    direction = "less" if failures / tally.runs < base_failures / baseline.runs else "more"
    verdict = f"It fails {direction} often, by more than chance" if significant else "Chance alone could explain that"
    summary = (
        f"{setting}: {failures} of {tally.runs} runs failed, against {base_failures} of {baseline.runs} without it. "
        f"{verdict} (p = {p_value:.2g})."
    )
    return {"setting": setting, "summary": summary, "p_value": p_value, "significant": significant} | _figures(tally)
