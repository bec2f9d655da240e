from ckprof.cli.main import main

main()
