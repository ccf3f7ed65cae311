name: Release

# It needs the variables REGISTRY (HOST/PATH) and REGISTRY_USER, and the secret REGISTRY_PASSWORD.
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
      - name: Install the toolchain for arm64
        run: |
          sudo chown -R "$USER" . ~/.cargo ~/.rustup
          sudo apt-get install -y gcc-aarch64-linux-gnu
          rustup target add aarch64-unknown-linux-gnu
      - run: make dist ARCHES="amd64 arm64"
      - name: make publish
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          REGISTRY_USER: ${{ vars.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          skopeo login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          make publish REGISTRY="$REGISTRY"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
