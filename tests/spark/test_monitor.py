import pytest

from spark_hist_boost.spark import monitor


class WithoutTasks(monitor.Monitor):
    def _running_tasks(self):
        return 0


@pytest.mark.parametrize(("tags", "warnings"), [("aaaaaaaaaa", 1), ("aaaabbbbcd", 0)])
def test_only_one_jobs_long_wait_for_a_slot_is_reported(tags, warnings, caplog):
    watcher = WithoutTasks()
    watcher.close()  # The test polls in place of its thread.
    for tag in tags:
        watcher.awaited = tag
        watcher._poll_queue()
    assert caplog.text.count("none is free") == warnings
