name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    # glibc 2.28, as PyTorch's own wheels need, with nvcc.
    container: pytorch/manylinux2_28-builder:cuda13.0
    strategy:
      matrix:
        python: [cp311, cp312, cp313, cp314]
    env:
      PYTHON_BIN: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: PATH="$PYTHON_BIN:/usr/local/cuda/bin:$PATH" scripts/wheel
      - name: Run the wheel, and hold its version against the tag
        run: |
          "$PYTHON_BIN/python" -m venv /tmp/check
          /tmp/check/bin/pip install dist/*.whl
          /tmp/check/bin/moeq verify tests/data/released/v1/w4afp8
          if [ "$GITHUB_REF_TYPE" = tag ]; then
            test "$(/tmp/check/bin/moeq --version)" = "moeq ${GITHUB_REF_NAME#v}"
          fi
      - name: Keep one sdist
        if: matrix.python != 'cp311'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
