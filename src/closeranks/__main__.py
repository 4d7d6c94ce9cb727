from closeranks.cli import main

main()
