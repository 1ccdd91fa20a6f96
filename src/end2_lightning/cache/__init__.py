"""The on-disk cache of members, teacher outputs and students: its keys, its storage and its maintenance."""
