# One device. BASE is the image for its JetPack; see docs/deployment.md.
#
#   export BASE=... DEVICE=/path/to/device-0 DATA=/path/to/images
#   export RENDER_GID=$(getent group render | cut -d: -f3)
#   docker compose -f docker/compose.device.yaml up --build --detach
#
# Without a GPU, also export RUNTIME=runc. The device's folder must belong to user 1000.
name: fade-device

services:
  device:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: device
      args:
        BASE: ${BASE:-docker.io/library/python:3.12-slim}
        PACKAGE_INDEX: ${PACKAGE_INDEX:-}
    runtime: ${RUNTIME:-nvidia}
    # A Jetson's GPU needs the host's group render, whose name the image does not know. The default
    # is the user's own group, which adds nothing.
    group_add: [video, "${RENDER_GID:-1000}"]
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local  # It rotates.
    volumes:
      - type: bind
        source: ${DEVICE:?Set DEVICE to the full path of this device's folder}
        target: /device
        read_only: true
      - type: bind
        source: ${DATA:?Set DATA to the full path of its images}
        target: /data
        read_only: true
      - state:/state

volumes:
  state:
