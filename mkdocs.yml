site_name: solvemeter
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site can be opened from the disk.
theme: {name: readthedocs, highlightjs: false}
exclude_docs: |
  tools/
  __pycache__/
  *.campaign/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Measure a solve: how-to/measure-a-solve.md
      - Solve my own matrix: how-to/solve-your-own-matrix.md
      - Measure a sparse solve: how-to/solve-a-sparse-system.md
      - Benchmark my own solver: how-to/benchmark-your-own-solver.md
      - Compare protections: how-to/compare-protections.md
      - Trace my program: how-to/trace-a-program.md
      - Find lost time: how-to/find-lost-time.md
      - Study scaling: how-to/study-scaling.md
      - Measure a job's energy: how-to/measure-energy.md
      - Account for every job: how-to/account-for-every-job.md
      - Run on my cluster: how-to/run-on-a-cluster.md
      - Check a machine: how-to/check-a-machine.md
      - Run a campaign: how-to/run-a-campaign.md
      - Recover a killed job: how-to/recover-a-killed-job.md
      - Gate my CI: how-to/gate-ci.md
      - Use pandas and xarray: how-to/analyse-results.md
      - Predict a job's cost: how-to/predict-a-job.md
      - Predict IPC: how-to/predict-ipc.md
      - Analyse scheduler logs: how-to/import-scheduler-logs.md
      - Solve from Python: how-to/solve-from-python.md
      - Measure from Python: how-to/measure-from-python.md
      - Publish results: how-to/publish-results.md
      - Reproduce C6EnPLS: how-to/reproduce-c6enpls.md
      - Troubleshooting: how-to/troubleshooting.md
  - Explanations:
      - explanation/solvers.md
      - explanation/conjugate-gradients.md
      - explanation/verification.md
      - explanation/fault-tolerance.md
      - explanation/silent-errors.md
      - How advise estimates: explanation/advice.md
      - explanation/energy.md
      - explanation/accounting.md
      - explanation/tracing.md
      - explanation/call-sites.md
      - explanation/waits-and-replay.md
      - explanation/threads.md
      - explanation/counters.md
      - explanation/interruptions.md
      - explanation/statistics.md
      - explanation/predictions.md
      - explanation/performance.md
  - Reference:
      - reference/commands.md
      - reference/api.md
      - reference/results.md
      - reference/matrices.md
      - reference/campaign-file.md
      - reference/launchers.md
      - reference/meters.md
      - reference/reports.md
      - reference/output-files.md
      - reference/formats.md
      - reference/trace-imports.md
      - reference/scheduler-logs.md
      - reference/glossary.md
  - development.md
