apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: usher
spec:
  gatewayClassName: eg # your GatewayClass for Envoy Gateway
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata:
  name: usher
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: usher}]
  connection:
    bufferLimit: 2Mi # only a request that fits can be retried
