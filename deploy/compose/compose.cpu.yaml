# docker compose -f compose.yaml -f compose.cpu.yaml up --build
services:
  llama:
    image: ${LLAMA_IMAGE:-ghcr.io/ggml-org/llama.cpp:server}
    deploy: !reset null
