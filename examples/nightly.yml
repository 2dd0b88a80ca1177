# Save as .github/workflows/nightly.yml. The targets come from [tool.notebook-harness] in pyproject.toml.
name: nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
concurrency: nightly
jobs:
  layers:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the project, which depends on notebook-harness
        run: pip install .
      # These two small folders are all that the next night needs.
      - uses: actions/cache/restore@v4
        with:
          path: |
            nightly/history
            nightly/replay
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nightly-
      - name: Validate
        run: notebook-harness nightly --out nightly
      - name: Show what changed
        if: ${{ !cancelled() }}
        run: cat nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: |
            nightly/history
            nightly/replay
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: nightly
          path: nightly
