from robnb.cli import main

main()
