name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The real node needs root. The runner has Rust and conda already.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
