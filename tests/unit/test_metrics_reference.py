"""The reference pages say what the code does."""

import re
from pathlib import Path

import pytest
import yaml
from prometheus_client.metrics import MetricWrapperBase

from policies.views import Cause, Reason, SlotState
from proxy.telemetry import metrics

ROOT = Path(__file__).parents[2]
METRICS = {each for each in vars(metrics).values() if isinstance(each, MetricWrapperBase)}


def rows(page, heading):
    """The cells of the table rows that start with a name, in one section."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| `")]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_names_types_and_labels():
    in_code = [(m._name + "_total" * (m._type == "counter"), m._type, list(m._labelnames)) for m in METRICS]
    documented = [(*names(name), kind, names(labels)) for name, kind, labels, _ in rows("metrics.md", "Reference")]
    assert sorted(documented) == sorted(in_code)


def test_every_label_value_is_listed():
    reference = set(names((ROOT / "docs/metrics.md").read_text()))
    explained_elsewhere = {*Cause, *Reason}
    values = {value for metric in METRICS if metric._labelnames for each in metric._metrics for value in each}
    assert {value for value in values if "://" not in value} - explained_elsewhere - reference == set()


def test_every_alert_is_described():
    groups = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    alerts = [rule["alert"] for group in groups for rule in group["rules"]]
    assert [names(row[0])[0] for row in rows("metrics.md", "Alerts")] == alerts


@pytest.mark.parametrize(
    ("heading", "values"), [("Cache misses", Cause), ("Placement reasons", Reason), ("Slot states", SlotState)]
)
def test_the_status_guide_explains_every_value(heading, values):
    assert sorted(names(row[0])[0] for row in rows("status.md", heading)) == sorted(values)
