# A whole fleet on one machine: a server and three devices, with TLS, on the shipped sample.
#
#   docker compose -f docker/compose.yaml up --build
#
# Each sees only its own key and images. The run folder is /state/run in the volume server-state.
name: fade

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  depends_on:
    setup: {condition: service_completed_successfully}

x-server-build: &server-build
  context: ..
  dockerfile: docker/Dockerfile
  target: server
  args:
    PACKAGE_INDEX: ${PACKAGE_INDEX:-}
    TORCH_INDEX: ${TORCH_INDEX:-}

x-device: &device
  <<: *confined
  build:
    <<: *server-build
    target: device
  restart: unless-stopped
  environment: {OMP_NUM_THREADS: "1"}  # The three share this machine's cores.

services:
  setup:
    build: *server-build
    user: root
    network_mode: none
    entrypoint: [sh, /demo.sh, /volumes]
    command: []
    volumes:
      - ./demo.sh:/demo.sh:ro
      - authority:/volumes/authority
      - server:/volumes/server
      - server-status:/volumes/server-status
      - device-0:/volumes/device-0
      - device-1:/volumes/device-1
      - device-2:/volumes/device-2

  server:
    <<: *confined
    build: *server-build
    restart: on-failure
    command: >-
      run --fleet /server --out /state/run --resume
      --set num-server-rounds=20 --set epsilon=0.15
    volumes: ["server:/server:ro", "server-state:/state", "server-status:/server/status"]

  device-0:
    <<: *device
    command: join /device --state-dir /state --memory-budget 64MiB
    volumes: ["device-0:/device:ro", "device-0-state:/state"]

  device-1:
    <<: *device
    command: join /device --state-dir /state --memory-budget 8MiB
    volumes: ["device-1:/device:ro", "device-1-state:/state"]

  device-2:
    <<: *device
    command: join /device --state-dir /state --memory-budget 5MiB
    volumes: ["device-2:/device:ro", "device-2-state:/state"]

volumes:
  authority:
  server:
  server-state:
  server-status:
  device-0:
  device-0-state:
  device-1:
  device-1-state:
  device-2:
  device-2-state:
