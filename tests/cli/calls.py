"""Shorthands for calling the jobs."""

import shlex

from spark_hist_boost.cli.options import parse_train_options


def options(flags="", data="unused"):
    return parse_train_options(["--data", str(data), "--output", "unused", *shlex.split(flags)])


def run(job, *argv):
    return job.main([str(argument) for argument in argv])
