name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # Debian, as root: .ci/run installs Chromium with apt, and Ubuntu has it only as a snap.
    container:
      image: mambaorg/micromamba:2-debian12
      options: --user root
    timeout-minutes: 60
    steps:
      - run: apt-get update -qq && apt-get install -y -qq ca-certificates git make
      - uses: actions/checkout@v4
      - run: .ci/run
