"""The files that `import counters` reads: plain tables, `perf stat -x` and LIKWID's CSV."""
