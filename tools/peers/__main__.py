from tools.peers.compare import main

if __name__ == "__main__":
    main()
