name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [.ci/wheels, .github/workflows/wheels.yml, builder/**, MANIFEST.in, pyproject.toml, setup.py]
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist

  accept:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Every wheel, and every pair of the oldest and the newest torch and JAX.
        include:
          - { python: "3.11", tag: cp311, torch: "2.11", jax: "0.10" }
          - { python: "3.12", tag: cp312, torch: "2.11", jax: "0.12" }
          - { python: "3.13", tag: cp313, torch: "2.16", jax: "0.10" }
          - { python: "3.14", tag: cp314, torch: "2.16", jax: "0.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: dist
      - run: >-
          pip install --no-cache-dir "torch==${{ matrix.torch }}.*" "jax==${{ matrix.jax }}.*"
          matplotlib mpmath opt_einsum pandas pytest pytest-xdist QuantLib scipy tqdm
      - run: >-
          python -m builder.accept dist/*-${{ matrix.tag }}-*.whl --without gpu --record record.json
          --numprocesses auto --dist worksteal
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: record-${{ matrix.tag }}
          path: record.json
