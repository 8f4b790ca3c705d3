# Two images from one file. From the root of a clone:
#
#   docker build -f docker/Dockerfile --target server -t fade-server .
#   docker build -f docker/Dockerfile --target device -t fade-device --build-arg BASE=... .
#
# docs/installing-devices.md lists the bases for CUDA and JetPack, and the extras. Any Debian or
# Ubuntu with Python 3.11 or later and pip will do.

ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS base
USER root
# Empty: pip's own default. The base's settings for pip are dropped, since JetPack's images name an
# index that is gone, and NVIDIA's pin packages against Flower's versions.
ARG PACKAGE_INDEX=""
ENV PIP_INDEX_URL=${PACKAGE_INDEX} PIP_EXTRA_INDEX_URL="" PIP_CONSTRAINT="" PIP_CONFIG_FILE=/dev/null
COPY . /usr/src/fade
RUN install -d -o 1000 -g 1000 /state

FROM base AS device
ARG EXTRAS=""
# Only for a base without torch. Empty: a CPU build.
ARG TORCH_INDEX=""
RUN sh /usr/src/fade/docker/install.sh device "${EXTRAS}"
# A number and no account, since Ubuntu's bases have a user 1000 already. torch wants a name.
ENV PATH=/opt/fade/bin:${PATH} HOME=/state USER=fade XDG_CACHE_HOME=/state/cache
ENV PIP_CONSTRAINT=/opt/fade/kept.txt PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /state
ENTRYPOINT ["fade"]
CMD ["join", "/device", "--data-dir", "/data", "--state-dir", "/state"]

FROM base AS server
RUN apt-get update \
    && apt-get install -y --no-install-recommends nginx \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=""
ARG TORCH_INDEX=""
RUN sh /usr/src/fade/docker/install.sh server "${EXTRAS}"
ENV PATH=/opt/fade/bin:${PATH} HOME=/state USER=fade XDG_CACHE_HOME=/state/cache
USER 1000:1000
WORKDIR /state
EXPOSE 8443
ENTRYPOINT ["fade"]
CMD ["run", "--fleet", "/server", "--out", "/state/run", "--resume"]
