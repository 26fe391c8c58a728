from icefeed.cli.main import main

main()
