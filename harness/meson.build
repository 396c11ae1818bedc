py.extension_module(
  '_burstlog', 'counters/_burstlog.pyx', install: true, subdir: 'solvemeter/harness/counters',
)

py.install_sources(
  '__init__.py', 'efficiency.py', 'machine.py',
  'counters/__init__.py', 'counters/_burstlog.pyi', 'counters/base.py', 'counters/papi.py',
  'counters/perf.py', 'counters/perf_event.py', 'counters/selection.py',
  'energy/__init__.py', 'energy/account.py', 'energy/curve.py', 'energy/job.py', 'energy/node.py',
  'energy/timeline.py',
  'faults/__init__.py', 'faults/injection.py', 'faults/schedule.py',
  'launch/__init__.py', 'launch/allocation.py', 'launch/intel.py', 'launch/launched.py',
  'launch/launchers.py', 'launch/library.py', 'launch/mpich.py', 'launch/openmpi.py',
  'launch/pals.py', 'launch/placement.py', 'launch/processes.py', 'launch/srun.py',
  'meters/__init__.py', 'meters/base.py', 'meters/cray.py', 'meters/hwmon.py', 'meters/ipmi.py',
  'meters/load.py', 'meters/nvml.py', 'meters/rapl.py', 'meters/rapl_perf.py', 'meters/registry.py',
  'meters/sample_log.py', 'meters/sampler.py', 'meters/site.py',
  'nodes/__init__.py', 'nodes/agents.py', 'nodes/coverage.py', 'nodes/echo.py', 'nodes/measure.py',
  'nodes/monitor.py', 'nodes/node_run.py',
  'recording/__init__.py', 'recording/bursts.py', 'recording/clock.py', 'recording/gathering.py',
  'recording/logbook.py', 'recording/recorder.py', 'recording/session.py', 'recording/wrapping.py',
  'storage/__init__.py', 'storage/atomic.py', 'storage/configuration.py', 'storage/hdf5.py',
  'storage/reserved.py', 'storage/result.py', 'storage/rows.py', 'storage/run_file.py',
  'storage/settings.py',
  subdir: 'solvemeter/harness',
  preserve_path: true,
)
