# Builds what a release ships, and keeps it as the run's artifacts. It publishes nothing.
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
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu, library: libtenstow_c.so }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu, library: libtenstow_c.so }
          - { runner: macos-15, target: aarch64-apple-darwin, library: libtenstow_c.dylib }
          - { runner: macos-15-intel, target: x86_64-apple-darwin, library: libtenstow_c.dylib }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc, library: tenstow_c.dll* }
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: rustup update --no-self-update stable && rustup default stable

      - name: Build for glibc 2.28
        if: runner.os == 'Linux'
        run: |
          scripts/wheel --target "$TARGET"
          . target/wheel-tools/bin/activate
          pip install cargo-zigbuild==0.24.1
          cargo zigbuild --release --locked --target "$TARGET.2.28" --package tenstow-cli --package tenstow-c
      - name: Build
        if: runner.os != 'Linux'
        run: |
          pip wheel --no-deps --wheel-dir target/wheels .
          cargo build --release --locked --target "$TARGET" --package tenstow-cli --package tenstow-c

      - name: Gather the command and the C library
        run: |
          mkdir dist
          cp "target/$TARGET/release/tenstow${{ runner.os == 'Windows' && '.exe' || '' }}" LICENSE-* dist
          cp "target/$TARGET/release"/${{ matrix.library }} dist
          # Otherwise a program that links it would look for it in this runner's folder.
          [ "$RUNNER_OS" != macOS ] || install_name_tool -id @rpath/libtenstow_c.dylib dist/libtenstow_c.dylib
          # An artifact's own archive would lose the command's permissions.
          tar -czf "tenstow-$TARGET.tar.gz" -C dist .

      - name: Classify the digit
        run: |
          pip install target/wheels/*.whl
          cd examples/digits
          for command in tenstow ../../dist/tenstow; do
            "$command" run model.onnx -i image=seven.npy -o result.npz
            python -c 'import numpy; assert numpy.load("result.npz")["digit"] == [7]'
          done
          python - <<'END'
          import ctypes, glob, numpy, tenstow

          session = tenstow.InferenceSession("model.onnx", memory_limit="64MiB")
          assert session.run(["digit"], {"image": numpy.load("seven.npy")})[0] == [7]
          assert ctypes.CDLL(min(glob.glob("../../dist/${{ matrix.library }}"))).OrtGetApiBase()
          END

      - uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.target }}
          path: |
            target/wheels/*.whl
            tenstow-*.tar.gz
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: rustup update --no-self-update stable && rustup default stable
      - run: pipx run build --sdist
      - name: Install it, and classify the digit
        run: |
          pipx install dist/*.tar.gz
          tenstow run examples/digits/model.onnx -i image=examples/digits/seven.npy | grep '^digit .* 7$'
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
