"""The `end2` command line. `main.py` dispatches to the commands, and `launch.py` starts a run or a sweep."""
