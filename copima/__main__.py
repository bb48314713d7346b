from copima.cli.app import main

main()
