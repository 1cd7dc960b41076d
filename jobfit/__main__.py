from jobfit.cli import main

main()
