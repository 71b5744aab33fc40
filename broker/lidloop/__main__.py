from lidloop.cli import main

main()
