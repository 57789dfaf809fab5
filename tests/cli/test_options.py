import pytest

from spark_hist_boost import InputError
from spark_hist_boost.cli.options import TrainOptions, parse_train_options
from tests.cli.calls import options

REQUIRED = ["--data", "d", "--output", "o"]


def test_flags_win_over_the_config_file(tmp_path):
    config = tmp_path / "job.toml"
    config.write_text(
        'data = "d"\noutput = "o"\nlabel = "y"\ndrop = ["a"]\noverwrite = true\n'
        "[set]\nmaxIter = 5\nseed = 1\n"
    )
    flags = ["--label", "z", "--drop", "b,c", "--drop", "e", "--set", "maxIter=7", "--no-overwrite"]
    assert parse_train_options(["--config", str(config), *flags]) == TrainOptions(
        "d", "o", label="z", drop=["b", "c", "e"], set={"maxIter": 7, "seed": 1}
    )


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("stepSize=1e-2", 0.01),
        ("execution=jobs", "jobs"),
        ("weightCol=7", "7"),
        ("categoricalFeatures=month", ["month"]),
        ("categoricalFeatures=[\"3\", 'a b', 0]", ["3", "a b", 0]),
        ("thresholds=0.3,0.7", [0.3, 0.7]),
        ("monotoneConstraints={age = 1}", {"age": 1}),
        ('classWeights={"yes": 2}', {"yes": 2}),
        ("interactionConstraints=[[0, 1], [2]]", [[0, 1], [2]]),
    ],
)
def test_param_values(assignment, value):
    assert list(parse_train_options([*REQUIRED, "--set", assignment]).set.values()) == [value]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--data", "d"], "--output is required"),
        (["--data", "d", "--output", ""], "--output: it is empty"),
        ([*REQUIRED, "--set", "maxIter"], "PARAM=VALUE"),
        ([*REQUIRED, "--validation-fraction", "20"], "between 0 and 1"),
        ([*REQUIRED, "--validation-time", "t", "--validation-column", "v"], "in one way"),
        ([*REQUIRED, "--separator", "::"], "one character"),
        ([*REQUIRED, "--encoding", "klingon"], "is unknown"),
        ([*REQUIRED, "--task", "guess"], "invalid choice"),
        ([*REQUIRED, "--config", "absent.toml"], "cannot read the config file absent.toml"),
    ],
)
def test_wrong_calls(argv, message):
    with pytest.raises(InputError, match=message):
        parse_train_options(argv)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('lable = "y"', "Did you mean 'label'"),
        ('overwrite = "no"', "overwrite must be true or false"),
        ('task = "guess"', "one of classification, regression"),
        ("label = y", "line 1"),
        ("[grid]\nmaxIter = 5", "a list of values"),
    ],
)
def test_wrong_config_files(tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse_train_options([*REQUIRED, "--config", str(tmp_path / "job.toml")])


def test_options_come_back_from_their_config(tmp_path):
    flags = ["--no-header", "--missing", "", "--separator", "\t", "--validation-fraction", "0.1"]
    parsed = parse_train_options([*REQUIRED, *flags, "--set", 'classWeights={"a b": 2}'])
    (tmp_path / "job.toml").write_text(parsed.to_toml())
    assert parse_train_options(["--config", str(tmp_path / "job.toml")]) == parsed


def test_one_flag_for_the_test_rows_overrides_the_other_in_a_config(tmp_path):
    (tmp_path / "job.toml").write_text('test-time = "day"')
    assert options(f"--config {tmp_path}/job.toml --test new.csv").test_time is None
    with pytest.raises(InputError, match="in one way"):
        options("--test new.csv --test-time day")
