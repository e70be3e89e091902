# A tag such as v0.1.0 drafts a release with a wheel and an archive for each system. A manual run only builds them.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu}
          - {runner: macos-15, target: aarch64-apple-darwin}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
          - {runner: windows-2025, target: x86_64-pc-windows-msvc}
    runs-on: ${{ matrix.runner }}
    env:
      NAME: tokenmill-${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # On Linux this builds in a container with an old C library, so the program runs on old distributions too.
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: stable
          manylinux: "2_28"
          args: --release --out wheels

      # The wheel's program is a Python script, so the archive needs a build of its own.
      - name: Build the program
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: stable
          manylinux: "2_28"
          working-directory: crates/cli
          args: --release --locked --strip --bindings bin --out ../../program

      - name: Install the wheel, and answer a prompt outside the checkout
        run: |
          python -m pip install wheels/*.whl
          cp tests/fixtures/tiny/llama/model.gguf "$RUNNER_TEMP"
          cd "$RUNNER_TEMP"
          tokenmill run -m model.gguf --max-tokens 8 --json mill < /dev/null | jq --exit-status '.output_ids | length > 0'
          python -c 'import tokenmill; assert tokenmill.Model("model.gguf").generate("mill", max_tokens=8).output_ids'

      - name: Check the tag against the version
        if: github.ref_type == 'tag'
        run: tokenmill --version | grep --fixed-strings "tokenmill ${GITHUB_REF_NAME#v} ("

      - name: Pack the program
        run: |
          python -m zipfile --extract program/*.whl unpacked
          mkdir -p "$NAME/completions" dist
          install -m 755 unpacked/*.data/scripts/tokenmill* "$NAME"
          cp -R README.md LICENSE-* docs "$NAME"
          # Each file has the name by which its shell loads it.
          for pair in bash:tokenmill.bash zsh:_tokenmill fish:tokenmill.fish powershell:tokenmill.ps1 elvish:tokenmill.elv; do
            tokenmill completions "${pair%:*}" > "$NAME/completions/${pair#*:}"
          done
          if [ "$RUNNER_OS" = Windows ]; then
            python -m zipfile --create "dist/$NAME.zip" "$NAME"
          else
            tar -czf "dist/$NAME.tar.gz" "$NAME"
          fi
          cp wheels/*.whl dist

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ env.NAME }}
          path: dist
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum tokenmill-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes tokenmill-* SHA256SUMS
