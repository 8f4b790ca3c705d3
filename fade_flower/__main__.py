from fade_flower.cli.main import main

main()
