# Two images from one file. From the root of a clone:
#
#   docker build -f docker/Dockerfile --target server -t fade-server .
#   docker build -f docker/Dockerfile --target device -t fade-device --build-arg BASE=... .
#
# docs/deployment.md lists the bases for CUDA and JetPack. Any Debian or Ubuntu with Python 3.11 or
# later and pip will do.

ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS base
USER root
# Empty: pip's own default. The base's settings for pip are dropped, since JetPack's images name an
# index that is gone, and NVIDIA's pin packages against Flower's versions.
ARG PACKAGE_INDEX=""
ENV PIP_INDEX_URL=${PACKAGE_INDEX} PIP_EXTRA_INDEX_URL="" PIP_CONSTRAINT="" PIP_CONFIG_FILE=/dev/null

FROM base AS wheel
COPY . /source
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM base AS device
# Only for a base without torch.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY docker/install.sh docker/device.txt /tmp/fade/
COPY --from=wheel /wheel /tmp/fade
RUN sh /tmp/fade/install.sh /tmp/fade/device.txt
# A number and no account, since Ubuntu's bases have a user 1000 already. torch wants a name.
ENV PATH=/opt/fade/bin:${PATH} HOME=/state USER=fade XDG_CACHE_HOME=/state/cache
USER 1000:1000
WORKDIR /state
ENTRYPOINT ["fade"]
CMD ["join", "/device", "--data-dir", "/data", "--state-dir", "/state"]

FROM base AS server
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends nginx \
    && rm -rf /var/lib/apt/lists/*
COPY docker/install.sh docker/device.txt docker/server.txt /tmp/fade/
COPY --from=wheel /wheel /tmp/fade
RUN sh /tmp/fade/install.sh /tmp/fade/server.txt
ENV PATH=/opt/fade/bin:${PATH} HOME=/state USER=fade XDG_CACHE_HOME=/state/cache
USER 1000:1000
WORKDIR /state
EXPOSE 8443
ENTRYPOINT ["fade"]
CMD ["run", "--fleet", "/server", "--out", "/state/run", "--resume"]
