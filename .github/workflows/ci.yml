name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: nvidia/cuda:13.0.0-devel-ubuntu24.04
      volumes: ["/usr/local/lib/android:/unused"]
    env:
      DEBIAN_FRONTEND: noninteractive
    steps:
      - name: Make room for two copies of PyTorch and a trained model
        run: rm -rf /unused/*
      - run: apt-get update -qq && apt-get install -y -qq git python3
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/test

  arm:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: scripts/test-arm
