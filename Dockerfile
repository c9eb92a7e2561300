# Any glibc image with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY policies policies
COPY proxy proxy
RUN python3 -m venv /opt/usher \
 && /opt/usher/bin/pip install --no-cache-dir --constraint constraints.txt . \
 && /opt/usher/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/usher /opt/usher
# A new volume at /slots takes this owner. Run llama-server as the same user: the proxy deletes its files.
RUN install -d -o 10001 -g 10001 -m 700 /slots
# HF_HOME is written only for a --tokenizer from the hub.
ENV PATH=/opt/usher/bin:/usr/local/bin:/usr/bin:/bin \
    HF_HOME=/tmp/huggingface \
    USHER_LISTEN=0.0.0.0:8081
USER 10001:10001
EXPOSE 8081
# Not /usher/ready: restarting the proxy does nothing for a server that is down or loading.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s CMD ["python3", "-c", "\
import os, urllib.request as http; from proxy.addresses import listen_address, url_of; \
http.build_opener(http.ProxyHandler({})).open(url_of(*listen_address(os.environ['USHER_LISTEN'])) + '/usher/health')"]
ENTRYPOINT ["usher"]
CMD ["serve"]
