# One device. BASE is the image for its JetPack; see docs/installing-devices.md.
#
#   export BASE=... DEVICE=/path/to/device-0 DATA=/path/to/images MEMORY_LIMIT=1g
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
        EXTRAS: ${EXTRAS:-}
        PACKAGE_INDEX: ${PACKAGE_INDEX:-}
        TORCH_INDEX: ${TORCH_INDEX:-}
    runtime: ${RUNTIME:-nvidia}
    # A Jetson's GPU needs the host's group render, whose name the image does not know. The default
    # is the user's own group, which adds nothing.
    group_add: [video, "${RENDER_GID:-1000}"]
    # A hard limit, which `fade join` takes as its memory-limit. The second counts memory and swap
    # together, so the same figure leaves no swap. 0 is no limit.
    mem_limit: ${MEMORY_LIMIT:-0}
    memswap_limit: ${MEMORY_LIMIT:-0}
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
      # For other programs to read the published model, set STATE to a folder of user 1000.
      - ${STATE:-state}:/state

volumes:
  state:
