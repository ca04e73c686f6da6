from qcompress.cli.main import main

main()
