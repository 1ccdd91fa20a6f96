"""The entry point of `python -m end2_lightning`, which is equivalent to the `end2` command."""

from end2_lightning.cli.main import main

if __name__ == "__main__":
    main()
