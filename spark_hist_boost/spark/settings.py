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

    encrypts_network: bool
    encrypts_disk: bool
    max_result_bytes: int
    is_local: bool = False  # whether all tasks run in the driver's JVM

    @classmethod
    def of(cls, spark: SparkSession) -> "ClusterSettings":
        context: Any = spark.sparkContext._jsc.sc()
        conf = context.conf()
        host = conf.get("spark.driver.host")
        port = int(_number(spark, "spark.histBoost.port", "0", 0, 65535))
        last_port = min(port + conf.getInt("spark.port.maxRetries", 16), 65535) if port else 0
        return cls(
            host.strip("[]"),
            conf.get("spark.driver.bindAddress", host).strip("[]"),
            range(port, last_port + 1),
            _timeout(spark),
            any(conf.getBoolean(key, False) for key in _NETWORK_ENCRYPTION),
            conf.getBoolean(_DISK_ENCRYPTION, False),
            conf.getSizeAsBytes("spark.driver.maxResultSize", "1g") or 1 << 40,
            context.isLocal(),
        )

    @classmethod
    def of_connect(cls, spark: SparkSession) -> "ClusterSettings":
        """Read the settings of a Connect client, which has no port that executors could reach."""
        encrypts_disk = read_conf(spark, _DISK_ENCRYPTION, "false").lower() == "true"
        return cls("", "", range(0), _timeout(spark), False, encrypts_disk, _CONNECT_RESULT_BYTES)


def task_slots(spark: SparkSession) -> int:
    """Return how many tasks the present executors can run at once. Spark has no public API."""
    context: Any = spark.sparkContext._jsc.sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())


def _timeout(spark: SparkSession) -> float:
    return _number(spark, "spark.histBoost.timeout", "60", 1, 86400)


def _number(spark: SparkSession, key: str, default: str, least: int, most: int) -> float:
    text = read_conf(spark, key, default)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise InputError(f"{key} must be a whole number from {least} to {most}, not '{text}'.")
    return int(text)
