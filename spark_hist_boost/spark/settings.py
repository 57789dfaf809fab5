"""What Spark's configuration and scheduler say about where a fit may run."""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from spark_hist_boost.collective.tracker import NetworkSettings
from spark_hist_boost.errors import InputError
from spark_hist_boost.spark.refusals import read_conf

_DISK_ENCRYPTION = "spark.io.encryption.enabled"
_CONNECT_RESULT_BYTES = 1 << 27  # the most in one gRPC message
_NETWORK_ENCRYPTION = (
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.ssl.rpc.enabled",
)


@dataclass(frozen=True)
class ClusterSettings(NetworkSettings):
    """Where the driver may listen, and what else a fit needs of Spark's configuration."""

    listens_on_driver: bool
    encrypts_network: bool
    encrypts_disk: bool
    max_result_bytes: int
    allocates_dynamically: bool
    is_local: bool = False  # whether all tasks run in the driver's JVM

    @classmethod
    def of(cls, spark: SparkSession) -> "ClusterSettings":
        context: Any = spark.sparkContext._jsc.sc()
        conf = context.conf()
        host = conf.get("spark.driver.host")
        return cls(
            host.strip("[]"),
            conf.get("spark.driver.bindAddress", host).strip("[]"),
            _ports(spark),
            _timeout(spark),
            _flag(spark, "spark.histBoost.listenOnDriver", "true"),
            any(conf.getBoolean(key, False) for key in _NETWORK_ENCRYPTION),
            conf.getBoolean(_DISK_ENCRYPTION, False),
            conf.getSizeAsBytes("spark.driver.maxResultSize", "1g") or 1 << 40,
            context.executorAllocationManager().isDefined(),
            context.isLocal(),
        )

    @classmethod
    def of_connect(cls, spark: SparkSession) -> "ClusterSettings":
        """Read the settings of a Connect client, which has no address that executors could reach.

        A server may hide that it encrypts its network, so the fit's connections always are.
        """
        return cls(
            "",
            "",
            _ports(spark),
            _timeout(spark),
            listens_on_driver=False,
            encrypts_network=True,
            encrypts_disk=_flag(spark, _DISK_ENCRYPTION, "false"),
            max_result_bytes=_CONNECT_RESULT_BYTES,
            allocates_dynamically=_flag(spark, "spark.dynamicAllocation.enabled", "false"),
        )


def task_slots(spark: SparkSession) -> int:
    """Return how many tasks the present executors can run at once. Spark has no public API."""
    context: Any = spark.sparkContext._jsc.sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())


def _ports(spark: SparkSession) -> range:
    port = int(_number(spark, "spark.histBoost.port", "0", 0, 65535))
    retries = int(_number(spark, "spark.port.maxRetries", "16", 0, 2**31)) if port else 0
    return range(port, min(port + retries, 65535) + 1)


def _timeout(spark: SparkSession) -> float:
    return _number(spark, "spark.histBoost.timeout", "60", 1, 86400)


def _flag(spark: SparkSession, key: str, default: str) -> bool:
    if (text := read_conf(spark, key, default).strip().lower()) not in ("true", "false"):
        raise InputError(f"{key} must be true or false, not '{text}'.")
    return text == "true"


def _number(spark: SparkSession, key: str, default: str, least: int, most: int) -> float:
    text = read_conf(spark, key, default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise InputError(f"{key} must be a whole number from {least} to {most}, not '{text}'.")
    return int(text)
