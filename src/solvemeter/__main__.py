from solvemeter.benchmarks.cli.main import main

main()
