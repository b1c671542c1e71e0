from mrc_cli.main import main

main()
