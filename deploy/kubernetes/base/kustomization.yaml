apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [statefulset.yaml, service.yaml]
images:
  # Build the Dockerfile, push it where the cluster can pull from, and name it here.
  - {name: llama-usher, newName: registry.example.com/llama-usher, newTag: local}
  - {name: llama-server, newName: ghcr.io/ggml-org/llama.cpp, newTag: server-cuda}
configMapGenerator:
  - name: usher
    literals:
      - MODEL=model.gguf # in the claim "models"
      - CONTEXT=131072
      - SLOTS=4
      - UBATCH=512
