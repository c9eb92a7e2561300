"""The files in deploy/, against a real Prometheus that scrapes a real proxy."""

import math
import re
import shutil
import subprocess
from pathlib import Path

import orjson
import pytest
import yaml

from proxy.addresses import free_port
from tests.observability.traffic import SWARM_REQUESTS, play_swarm
from tests.rig.models import POISON
from tests.rig.processes import Endpoint
from tests.rig.talk import CHAT, eventually, talk

pytestmark = pytest.mark.extended

DEPLOY = Path(__file__).parents[2] / "deploy"
SELECTOR = re.compile(r"\b(?:up\b|(?:usher|gen_ai|process)_\w+)(?:\{.*?\})?")


def deployed(name):
    return yaml.safe_load((DEPLOY / "prometheus" / name).read_text())


def alert_rules():
    return [rule for group in deployed("alerts.yml")["groups"] for rule in group["rules"]]


def dashboard_targets():
    panels = orjson.loads((DEPLOY / "grafana/dashboards/usher.json").read_bytes())["panels"]
    return [target for panel in panels for target in panel["targets"]]


def promtool(program, *arguments, text=None):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=text, cwd=DEPLOY / "prometheus", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus(Endpoint):
    def query(self, expression):
        reply = self.get("/api/v1/query", params={"query": expression}).json()
        assert reply["status"] == "success", (expression, reply)
        return reply["data"]["result"]

    def find(self, expression):
        """Waits, since a scrape that times out on a busy machine hides every series until the next one."""
        print(expression)
        return eventually(lambda: [each for each in self.query(expression) if math.isfinite(float(each["value"][1]))])

    def values(self, expression):
        return [float(series["value"][1]) for series in self.query(expression)]

    def alerts(self):
        return {alert["labels"]["alertname"] for alert in self.get("/api/v1/alerts").json()["data"]["alerts"]}


def start_prometheus(rig, program, proxy):
    """With the deployed configuration, except for the target's address and the pace."""
    config, port = deployed("prometheus.yml"), free_port()
    config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{proxy.port}"]
    folder = shutil.copytree(DEPLOY / "prometheus", rig.folder / "prometheus")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [program("prometheus"), f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    command.append(f"--web.listen-address=127.0.0.1:{port}")
    return rig.run(Prometheus(command, port, folder / "prometheus.log", "/-/ready"))


def test_promtool_accepts_the_configuration_and_every_alert_is_tested(program):
    promtool(program, "check", "config", "prometheus.yml")
    promtool(program, "test", "rules", "alerts.test.yml")
    cases = [case for test in deployed("alerts.test.yml")["tests"] for case in test["alert_rule_test"]]
    for fires in (True, False):
        tested = {case["alertname"] for case in cases if ("exp_alerts" in case) is fires}
        assert tested == {rule["alert"] for rule in alert_rules()}


def test_every_query_finds_its_series_and_real_faults_raise_alerts(rig, program):
    server, proxy = rig.pair("nan", "-np", "4")
    prometheus = start_prometheus(rig, program, proxy)
    eventually(lambda: prometheus.values("usher_upstream_up") == [1])
    play_swarm(proxy)
    answered = 'sum(usher_requests_total{result="answered"})'
    eventually(lambda: prometheus.values(answered) == [SWARM_REQUESTS])
    assert prometheus.find(f"usher_tokens_reused_total == {proxy.metric('usher_tokens_reused_total')} > 0")
    own = (line for line in proxy.get("/metrics").text.splitlines(keepends=True) if "llamacpp:" not in line)
    promtool(program, "check", "metrics", text="".join(own))

    for target in dashboard_targets():
        expression = re.sub(r"\$__(rate_interval|range)", "5m", target["expr"])
        found = prometheus.find(expression)
        for label in re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")):
            assert all(label in series["metric"] for series in found), expression
    for rule in alert_rules():
        # With `bool` a comparison keeps its series, so only a wrong name or label leaves nothing.
        assert prometheus.find(re.sub(r"(?<=\s)(==|<|>)(?=\s)", r"\1 bool", rule["expr"]))
        for selector in SELECTOR.findall(rule["expr"]):
            assert prometheus.find(selector)

    eventually(lambda: prometheus.alerts() == set())
    assert proxy.post(CHAT, talk("poisoned", 20).say(POISON).body(max_tokens=400)).status_code == 502
    eventually(lambda: "UsherNonFiniteLogits" in prometheus.alerts())
    server.kill()
    eventually(lambda: "UsherUpstreamDown" in prometheus.alerts())
    proxy.kill()
    eventually(lambda: "UsherDown" in prometheus.alerts())
