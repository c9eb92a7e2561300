import re

import pytest
import yaml

from tests.deploy.containers import (
    API_KEY,
    IMAGE_USER,
    Container,
    Pod,
    assert_conversation_survives,
    seconds_to_stop,
)
from tests.deploy.families import FAMILIES
from tests.deploy.tools import DEPLOY, conda_program, output_of, python_program, wait_until

pytestmark = pytest.mark.extended
OLDEST_KUBERNETES = "1.30"


def kustomize(overlay):
    kubectl = conda_program("kubernetes-client", "1.34.3", "kubectl")
    return list(yaml.safe_load_all(output_of(kubectl, "kustomize", DEPLOY / "kubernetes" / overlay)))


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def pod_template(objects):
    return of_kind(objects, "StatefulSet")[0]["spec"]["template"]


def container(spec, objects):
    """With its variables filled in as the kubelet would."""
    maps = {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "ConfigMap")}
    env = {}
    for source in spec.get("envFrom", ()):
        env |= maps[source["configMapRef"]["name"]]
    for variable in spec["env"]:
        match variable:
            case {"value": value}:
                env[variable["name"]] = value
            case {"valueFrom": {"configMapKeyRef": {"name": name, "key": key}}}:
                env[variable["name"]] = maps[name][key]
            case {"valueFrom": {"secretKeyRef": {"name": "usher", "key": "api-key"}}}:
                env[variable["name"]] = API_KEY
    args = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in spec.get("args", ())]
    return Container(
        args, env, {mount["mountPath"]: mount["name"] for mount in spec["volumeMounts"] if mount["name"] != "tmp"}
    )


@pytest.mark.parametrize("overlay", ["base", "gateway"])
def test_the_built_in_kinds_match_the_schemas(overlay, tmp_path):
    built_in = [each for each in kustomize(overlay) if each["apiVersion"] in ("v1", "apps/v1")]
    (path := tmp_path / "objects.yaml").write_text(yaml.safe_dump_all(built_in))
    validate = python_program("kubernetes-validate", "1.37.0", "kubernetes-validate")
    report = output_of(validate, "--strict", "--kubernetes-version", OLDEST_KUBERNETES, path)
    assert report.count("passed for resource") == len(built_in) == 3


def test_the_server_outlives_the_proxy_which_has_time_to_save():
    objects = kustomize("base")
    pod = pod_template(objects)["spec"]
    [llama], [usher] = pod["initContainers"], pod["containers"]
    assert llama["restartPolicy"] == "Always"
    assert llama["resources"]["limits"]["nvidia.com/gpu"] == 1
    needed = usher["lifecycle"]["preStop"]["sleep"]["seconds"] + seconds_to_stop(container(usher, objects).env)
    assert pod["terminationGracePeriodSeconds"] > needed
    assert "{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) == IMAGE_USER


def test_the_service_and_the_pod_monitor_find_the_proxy():
    objects = kustomize("base")
    template, service = pod_template(objects), of_kind(objects, "Service")[0]["spec"]
    monitor = yaml.safe_load((DEPLOY / "kubernetes" / "podmonitor.yaml").read_text())["spec"]
    [port] = template["spec"]["containers"][0]["ports"]
    assert service["selector"] == monitor["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert service["ports"][0]["targetPort"] == monitor["podMetricsEndpoints"][0]["port"] == port["name"]


@pytest.mark.parametrize("client", FAMILIES)
def test_the_gateway_hashes_one_value_for_a_whole_family(client):
    objects = kustomize("gateway")
    policies = {
        each["spec"]["targetRefs"][0]["name"]: each["spec"] for each in of_kind(objects, "BackendTrafficPolicy")
    }
    wanted = {
        route["metadata"]["name"]: {
            header["name"] for header in route["spec"]["rules"][0]["matches"][0].get("headers", ())
        }
        for route in of_kind(objects, "HTTPRoute")
    }
    assert policies.keys() == wanted.keys()

    def hashed(headers):
        route = max((name for name in wanted if wanted[name] <= headers.keys()), key=lambda name: len(wanted[name]))
        method = policies[route]["loadBalancer"]["consistentHash"]
        return (
            " ".join(headers[h["name"]] for h in method["headers"]) if method["type"] == "Headers" else method["type"]
        )

    assert {hashed(headers) for headers in FAMILIES[client]("root")} == {"root"}
    assert hashed({}) == "SourceIP"


def test_its_flags_variables_and_probes_work_on_a_real_server(rig):
    objects = kustomize("base")
    spec = pod_template(objects)["spec"]
    [llama], [usher] = spec["initContainers"], spec["containers"]
    server = container(llama, objects)
    pod = Pod(rig, server, container(usher, objects), server_host="127.0.0.1")
    for probe in ("startupProbe", "livenessProbe"):
        assert "ok" in output_of(*(pod.local(word, server) for word in llama[probe]["exec"]["command"]))
    assert_conversation_survives(pod.restart, pod.proxy, API_KEY)
    ready, alive = (usher[probe]["httpGet"]["path"] for probe in ("readinessProbe", "livenessProbe"))
    assert [pod.proxy.get(path).status_code for path in (ready, alive)] == [200, 200]

    pod.server.kill()
    wait_until(lambda: pod.proxy.get(ready).status_code == 503)
    assert pod.proxy.get(alive).status_code == 200
