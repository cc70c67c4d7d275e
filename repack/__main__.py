from repack.cli.main import main

main()
