"""A task's arena, inside real tasks."""

import pyarrow as pa


def test_a_task_knows_its_configuration_and_maps_files_in_the_executors_folder(spark):
    def probe(batches):
        import os

        from pyspark import TaskContext

        from spark_hist_boost import quota
        from spark_hist_boost.arena import is_mapped
        from spark_hist_boost.spark.task_memory import thread_arena

        container_memory, quota.container_memory = quota.container_memory, lambda: 1 << 30
        try:  # The JVM's heap alone fills that container.
            arena = thread_arena(1)
        finally:
            quota.container_memory = container_memory
        small, large = (arena.zeros((size << 20,), "u1") for size in (10, 90))
        found = {
            "master": TaskContext.get().getLocalProperty("spark.master"),
            "mapped": is_mapped(large) and not is_mapped(small),
            "is_local": str(arena._folder) in os.environ["SPARK_LOCAL_DIRS"].split(","),
        }
        yield from (pa.RecordBatch.from_pylist([found]) for _ in batches)

    schema = "master string, mapped boolean, is_local boolean"
    (row,) = spark.range(0, 1, 1, 1).mapInArrow(probe, schema).collect()
    assert tuple(row) == (spark.sparkContext.master, True, True)
