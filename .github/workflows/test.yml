name: test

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
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install gRPC C++ and GoogleTest
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            g++ libgtest-dev pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler
      - name: Test
        run: scripts/test
        env:
          # A missing gRPC C++ then fails the build, so the native link's tests cannot be skipped.
          TORCHBEAST_NATIVE_GRPC: "ON"
          # PyPI's torch brings gigabytes of CUDA libraries, and the disk is small.
          PIP_NO_CACHE_DIR: "1"
