# Copy to .github/workflows/ in the repository that holds my_conf/.
# Its requirements.txt installs the orchestrator with the tensorrt extra.
name: INT8 nightly

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept the last sweep's figures first
        type: boolean

permissions:
  contents: read

concurrency: int8-nightly

jobs:
  sweep:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 720
    env:
      # Outside the checkout, which is cleaned on every run: the store and the gates' references live here.
      OUTPUT_DIR: /srv/int8/outputs
      MLFLOW_TRACKING_URI: ${{ secrets.MLFLOW_TRACKING_URI }}
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install -r requirements.txt
      - if: inputs.accept
        run: .venv/bin/python -m orchestrator accept "$OUTPUT_DIR"
      - name: Sweep
        run: |
          touch started
          .venv/bin/python -m orchestrator --config-dir my_conf +sweep=nightly "output_dir=$OUTPUT_DIR"
      - name: Collect the results, if tonight's sweep left any
        if: always()
        run: |
          if [ -e started ] && [ "$OUTPUT_DIR/latest/summary.md" -nt started ]; then
            cat "$OUTPUT_DIR/latest/summary.md" >> "$GITHUB_STEP_SUMMARY"
            mkdir int8-results
            cp "$OUTPUT_DIR"/latest/{report.html,junit.xml,results.csv,results.json} int8-results/
          fi
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: int8-results
          path: int8-results/
      - if: always()
        run: .venv/bin/python -m orchestrator prune "$OUTPUT_DIR" --days 30 --sweep-days 14
