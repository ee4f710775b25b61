name: Apple silicon

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    # GitHub's macOS runners are Apple silicon, so here the kernels run on Metal itself.
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ".[test]"
      - name: Require Metal
        run: python -c "import mlx.core as mx; assert mx.metal.is_available()"
      - run: pytest
      - name: Check the kernels at Flash's shapes
        if: ${{ !cancelled() }}
        run: dsv4 doctor --backend metal --shapes flash --layout q2
