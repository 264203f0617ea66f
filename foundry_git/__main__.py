from foundry_git.cli.main import main

main()
