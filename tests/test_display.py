from spark_hist_boost import showProgress
from spark_hist_boost.progress import Progress, report


def report_a_fit():
    report(Progress("binning"))
    for done in range(1, 101):
        report(Progress("training", done, 100, 1 / done, {"auc": 0.75}))


def test_a_log_gets_a_few_plain_lines_and_only_when_asked(capsys):
    with showProgress():
        report_a_fit()
    report_a_fit()
    printed = capsys.readouterr().out
    assert "\r" not in printed
    assert len(printed.splitlines()) == 12
    assert "training 50/100, loss 0.02, validation auc 0.75, 00:00 left" in printed


def test_each_fit_gets_a_bar_of_its_own(capsys):
    showProgress()
    with showProgress(bar=True):
        report_a_fit()
        report_a_fit()
    last = [line.rpartition("\r")[2] for line in capsys.readouterr().out.split("\n")]
    assert [line[:7] for line in last] == ["binning", "100%|██"] * 2 + [""]
    assert "validation auc 0.75" in last[1]
