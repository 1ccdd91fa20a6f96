"""Convert what earlier releases stored to the current formats, so that no other code handles an earlier one.

There is one module for each type of file, and none needs torch. `cache/legacy_keys.py` finds earlier cache entries.
"""
