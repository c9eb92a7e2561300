# A policy would hash several headers together, so each header that names a family has its own route. Equal
# values hash alike, and the route that matches most headers wins. kustomization.yaml adds what they all share.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: usher-opencode-sub-agent}
spec:
  rules:
    - matches:
        - headers:
            - {name: x-parent-session-id, type: RegularExpression, value: .+}
            - {name: x-session-id, type: RegularExpression, value: .+}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: usher-opencode-sub-agent}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: usher-opencode-sub-agent}]
  loadBalancer: {type: ConsistentHash, consistentHash: {type: Headers, headers: [{name: x-parent-session-id}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: usher-opencode}
spec:
  rules:
    - matches:
        - headers:
            - {name: x-session-id, type: RegularExpression, value: .+}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: usher-opencode}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: usher-opencode}]
  loadBalancer: {type: ConsistentHash, consistentHash: {type: Headers, headers: [{name: x-session-id}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: usher-codex}
spec:
  rules:
    - matches:
        - headers:
            - {name: session-id, type: RegularExpression, value: .+}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: usher-codex}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: usher-codex}]
  loadBalancer: {type: ConsistentHash, consistentHash: {type: Headers, headers: [{name: session-id}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: usher-claude}
spec:
  rules:
    - matches:
        - headers:
            - {name: x-claude-code-session-id, type: RegularExpression, value: .+}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: usher-claude}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: usher-claude}]
  loadBalancer: {type: ConsistentHash, consistentHash: {type: Headers, headers: [{name: x-claude-code-session-id}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: usher-other}
spec:
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: usher-other}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: usher-other}]
  loadBalancer: {type: ConsistentHash, consistentHash: {type: SourceIP}}
