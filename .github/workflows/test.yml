name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The runner has Chrome already.
      - run: sudo apt-get update -qq
      - run: sudo apt-get install -y -qq --no-install-recommends dataset-fashion-mnist texlive-latex-recommended nginx
      - run: bash .ci/run
      - run: .venv/bin/pytest -m lengthy

  # What `make arm64` emulates. Both sides are installed as docs/installing-devices.md says.
  arm64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update -qq
      - run: sudo apt-get install -y -qq --no-install-recommends python3-pip nginx
      - run: sudo sh docker/install.sh device
      - run: sudo PREFIX=/opt/fade-server sh docker/install.sh server
      - run: systemd-analyze verify docker/fade-device.service
      - run: /opt/fade-server/bin/python scripts/arm64.py /opt/fade build/check
      - if: failure()
        run: tail -n 100 build/check/*.log
