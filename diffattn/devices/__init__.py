"""The hardware, the processes of one command, and attention over packed examples."""
