from pyweb.cli import main

main()
