apiVersion: v1
kind: Service
metadata:
  name: usher
spec:
  selector:
    app.kubernetes.io/name: usher
  sessionAffinity: ClientIP # with several pods and no gateway, each client still meets its own cache
  ports:
    - {name: http, port: 8081, targetPort: http}
