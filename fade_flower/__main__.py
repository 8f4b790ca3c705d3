from fade_flower.app.cli.main import main

main()
