"""The top of the page: the answer in three sentences, and a card for each metric."""

import math
import re
from typing import Any, NamedTuple

from spark_hist_boost.cli.report.comparison import (
    Comparison,
    metric_meaning,
    metric_name,
    metric_text,
)
from spark_hist_boost.cli.report.gains import Estimate
from spark_hist_boost.cli.report.markup import (
    Content,
    Html,
    counted,
    exact,
    grid,
    joined,
    listed,
    name,
    number,
    percent,
    tag,
)
from spark_hist_boost.cli.report.sample import Task

Record = dict[str, Any]  # the content of metrics.json
BETTER, UNCLEAR, WORSE = "better", "unclear", "worse"


class _Verdict(NamedTuple):
    outcome: str  # BETTER, UNCLEAR or WORSE
    claim: Content  # It completes "The model ...".
    reason: Content


def answer(record: Record, task: Task, features: int, test: Comparison | None) -> Html:
    """Say what is predicted, how it was tested and how good it is. Bad news comes first."""
    if test is None:
        verdict = _Verdict(UNCLEAR, "could not be judged", "the warnings below say why")
    else:
        verdict = _verdict_of_several(test) if task.has_several else _verdict(test)
    is_good = verdict.outcome == BETTER
    claim = tag("strong", "It " if is_good else "This model ", verdict.claim)
    sentences: list[Content] = [
        ["This model " if is_good else "It ", _purpose(record, task), _source(record, features)],
        _method(record),
    ]
    sentences.insert(2 * is_good, [claim, ": ", verdict.reason])
    return tag("p", ([one, ". "] for one in sentences), class_=f"answer {verdict.outcome}")


def cards(test: Comparison) -> Html | None:
    """Show each metric beside the constant's, with the verdict's own first."""
    metrics = sorted(test.of_model, key=lambda metric: metric != test.task.metric)
    shown = (one for one in metrics if one != "error" or "accuracy" not in metrics)
    return grid((_card(test, metric) for metric in shown), style="cards")


def outcome_of(gain: Estimate | None) -> str:
    if gain is None or not gain.has_interval:
        return UNCLEAR
    return BETTER if gain.low > 0 else WORSE if gain.high < 0 else UNCLEAR


def change_text(metric: str, gain: Estimate, *, is_loss: bool) -> tuple[str, str]:
    """Return a gain as in "5.43% lower", and its interval in the same direction."""
    sign = -1 if gain.value < 0 else 1
    word = "lower" if is_loss == (sign > 0) else "higher"
    size, *ends = (sign * value for value in (gain.value, *(gain.low, gain.high)[::sign]))
    if is_loss:
        return f"{percent(size)} {word}", " to ".join(map(percent, ends))
    scale, unit = (100, " points") if metric == "accuracy" else (1, "")
    return f"{number(scale * size)}{unit} {word}", " to ".join(number(scale * x) for x in ends)


def file_name(path: str) -> str:
    """Return a path's last part that is no glob."""
    parts = [part for part in path.split("/") if part and not re.search(r"[*?{\[]", part)]
    return parts[-1] if parts else path


def _purpose(record: Record, task: Task) -> Content:
    label, names = name(record["label"]), list(map(name, task.names))
    if task.is_binary:
        is_condition = task.names[1] == "true" and re.search(r"[<>=\s]", record["label"])
        return ["predicts whether ", label, None if is_condition else [" is ", names[1]], ","]
    if task.kind == "classes":
        return ["predicts ", label, f", which has {len(names):,} classes,"]
    if task.kind == "labels":
        return ["predicts which of the labels ", listed(names), " apply,"]
    if task.kind == "ranking":
        return ["ranks the rows of each query by ", label]
    if task.kind == "survival":
        event = [" (", name(record["event"]), ")"] if "event" in record else None
        if task.is_hazard:
            return ["predicts the risk of an event", event, " over ", label]
        return ["predicts ", label, ", the time until an event", event, ","]
    levels = task.quantiles
    shares = listed([f"{exact(100 * level)}%" for level in levels], most=4)
    quantiles = ["the ", shares, " quantile", "s" * (len(levels) > 1), " of "] if levels else None
    interval = (
        f", with an interval for {exact(100 * task.coverage)}% of rows," if task.coverage else ""
    )
    return ["predicts ", quantiles, listed(names) if names else label, interval]


def _source(record: Record, features: int) -> Content:
    data = [" in ", name(file_name(record["data"]))] if "data" in record else None
    where = [", where ", name(record["where"])] if "where" in record else None
    return [f" from {counted(features, 'feature')}", data, where]


def _method(record: Record) -> Content:
    rows, how = record["rows"], record["testRows"]
    tested = counted(rows["test"], "row")
    if "train" not in rows:
        source = name(file_name(how["path"]))
        return [
            f"It was tested on {tested} of ",
            source,
            ", a fair test only if they are new to it",
        ]
    learnt = f"It learnt from {counted(rows['train'], 'row')}, and was tested on "
    if how["by"] == "time":
        since = name(how["column"]), " from ", how["from"].removesuffix(" 00:00:00")
        return [learnt, f"the {rows['test']:,} latest, those with ", since]
    if how["by"] == "file":
        return [learnt, f"the {tested} of ", name(file_name(how["path"]))]
    whole = " as whole queries" if how["by"] == "query" else ""
    return [learnt, f"{rows['test']:,} others, held out at random{whole}"]


def _verdict(test: Comparison) -> _Verdict:
    task, terms, gain = test.task, test.terms(test.task.metric), test.gain(test.task.metric)
    rival = {"ranking": "a random order", "survival": "chance"}.get(task.kind, "a constant guess")
    if task.kind in ("ranking", "survival") and test.rows.offsets is not None:
        rival = "the offsets alone"
    if not terms or not gain:
        return _Verdict(
            UNCLEAR, "could not be judged", f"the test rows have no {metric_name(task.metric)}"
        )
    reason: Content = [
        f"its {metric_name(task.metric)} is ",
        _change(task.metric, gain, is_loss=terms.is_loss),
    ]
    if not terms.is_loss:
        ours, theirs = (values[0] for values in terms.values())
        ours, theirs = (
            test.of_model.get(task.metric, ours),
            test.of_constant.get(task.metric, theirs),
        )
        reason = [reason, f", at {number(ours)} against {number(theirs)}"]
    outcome = outcome_of(gain)
    if task.is_binary and outcome != BETTER and outcome_of(test.gain("auc")) == BETTER:
        reason = [reason, ", though it does rank the rows better than chance"]
    elif task.kind == "classes" and "accuracy" in test.of_model.keys() & test.of_constant:
        ours, theirs = (percent(x["accuracy"]) for x in (test.of_model, test.of_constant))
        reason = [
            reason,
            f", and it gets {ours} of the rows right, where the constant gets {theirs}",
        ]
    elif "coverage" in test.of_model:
        reason = [
            reason,
            f", and its intervals hold {percent(test.of_model['coverage'])} of the values",
        ]
    return _Verdict(outcome, _claim(gain, rival), reason)


def _verdict_of_several(test: Comparison) -> _Verdict:
    """Judge each label by itself, since their errors may be in different units."""
    task, rival = test.task, "a constant guess"
    parts = zip(task.names, test.terms_by_label(task.metric), strict=True)
    gains = [(terms.gain(test.shared_times), label) for label, terms in parts if terms]
    gains.sort(key=lambda pair: (outcome_of(pair[0]) == BETTER, pair[0].value))

    def change(place: int, end: str) -> Content:
        gain, label = gains[place]
        return _change(task.metric, gain, is_loss=True, where=[" for ", name(label), end])

    ends = change(0, " at worst"), ", and ", change(-1, " at best")
    reason = [f"its {metric_name(task.metric)} is ", ends if len(gains) > 1 else change(0, "")]
    failed = [name(label) for gain, label in gains if outcome_of(gain) != BETTER]
    if not failed:
        return _Verdict(BETTER, f"does better than {rival} for each of them", reason)
    if len(failed) == len(gains):
        return _Verdict(outcome_of(gains[-1][0]), _claim(gains[-1][0], rival), reason)
    return _Verdict(UNCLEAR, [f"is not clearly better than {rival} for ", listed(failed)], reason)


def _claim(gain: Estimate, rival: str) -> str:
    outcome = outcome_of(gain)
    if outcome != UNCLEAR:
        return f"does {outcome} than {rival}"
    return f"is not clearly better than {rival}" if gain.value > 0 else f"is no better than {rival}"


def _change(metric: str, gain: Estimate, *, is_loss: bool, where: Content = None) -> Content:
    if not math.isfinite(gain.value):
        return ["no lower than the constant's 0", where]
    if not gain.value:
        return ["the same", where]
    change, interval = change_text(metric, gain, is_loss=is_loss)
    doubt = f"95% interval: {interval}" if gain.has_interval else "too few cases for an interval"
    return [change, where, f" ({doubt})"]


def _card(test: Comparison, metric: str) -> Html:
    constant, terms, gain = test.of_constant.get(metric), test.terms(metric), test.gain(metric)
    lines: list[Content] = []
    if metric == "coverage" and test.task.coverage:
        lines.append(tag("p", f"Promised: {exact(100 * test.task.coverage)}%"))
    elif constant is not None:
        lines.append(tag("p", f"Constant: {metric_text(metric, constant)}"))
        if terms and gain and gain.has_interval and gain.value:
            change, interval = change_text(metric, gain, is_loss=terms.is_loss)
            change_line = tag("b", change), " ", tag("span", f"({interval})")
            lines.append(tag("p", change_line, class_=outcome_of(gain)))
    value = tag("p", metric_text(metric, test.of_model[metric]), class_="value")
    meaning = metric_meaning(metric)
    if test.task.has_several:
        meaning += f" Over all {len(test.task.names):,} {test.task.kind}."
    title = tag("h3", metric_name(metric, capital=True))
    return tag("div", title, value, joined(lines), tag("small", meaning))
