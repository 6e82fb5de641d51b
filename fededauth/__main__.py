from fededauth.cli import main

main()
