from tools.peers.compare import main

main()
