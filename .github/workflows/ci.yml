name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # It has nvcc. The runner has no GPU, so the CUDA code is compiled and its tests skip.
    container: nvidia/cuda:12.8.1-devel-ubuntu24.04
    timeout-minutes: 45
    env:
      # Optional: an index with torch's CPU build, which is a tenth of the size.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
