"""`end2 cache` counts and deletes cache entries."""

import os
import time

import pytest
from helpers import TINY

SECONDS_PER_DAY = 86_400


def run_cache_command(workspace, *arguments):
    """Run `end2 cache`, and return the number of entries that it prints for each namespace."""
    entry_counts = {}
    for line in workspace.run_command("cache", *arguments).stdout.splitlines():
        if "entries" in line:
            namespace, entry_count, *_ = line.split()
            entry_counts[namespace] = int(entry_count)
    return entry_counts


@pytest.mark.usefixtures("tables_only")
def test_cache_command_prunes_by_age_and_namespace(workspace):
    workspace.run_command(*TINY)
    user_file = workspace.directory / "cache" / "notes.txt"
    user_file.write_text("user content")
    initial_counts = run_cache_command(workspace)
    assert initial_counts["members"] == 3
    assert initial_counts["students"] == 1

    member_path = next(workspace.directory.glob("cache/v1/members/*/0.safetensors"))
    old_timestamp = time.time() - 3 * SECONDS_PER_DAY
    os.utime(member_path, (old_timestamp, old_timestamp))
    assert run_cache_command(workspace, "older_than=2") == initial_counts | {"members": 2}

    entry_counts = run_cache_command(workspace, "prune=students")
    assert entry_counts["members"] == 2
    assert entry_counts["students"] == 0

    entry_counts = run_cache_command(workspace, "prune=all")
    assert set(entry_counts.values()) == {0}
    assert user_file.exists()


def test_cache_command_suggests_namespace_for_typo(workspace):
    assert "prune=members?" in workspace.run_command("cache", "prune=member").assert_user_error()
