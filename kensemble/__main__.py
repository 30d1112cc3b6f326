from kensemble.cli import main

main()
