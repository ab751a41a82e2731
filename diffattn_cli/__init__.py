"""The command line. It imports diffattn, and with it torch, only once a command runs, so that `--help` is quick."""
