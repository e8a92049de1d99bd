name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    name: ${{ matrix.steps }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Every step of .ci/run. They are spread out because one runner's disk is small for three copies of torch.
        steps: [lint package sanitize, cuda, oldest, newest, cpu test, cpu slow]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is `python3`.
          python-version: |
            3.10
            3.14
            3.12
      - run: bash .ci/run ${{ matrix.steps }}
        env:
          OLDEST_PYTHON: python3.10
          NEWEST_PYTHON: python3.14
