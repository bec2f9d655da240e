"""Files of records, and what is judged and drawn from them."""

import csv
import itertools
import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored import FORMAT_1, stored_records, timed, write

from ckprof import ops
from ckprof.core.errors import UsageError
from ckprof.core.outcome import Outcome
from ckprof.core.requirement import Requirement
from ckprof.core.settings import Settings
from ckprof.core.task import Task
from ckprof.reports import charts, tables
from ckprof.reports.exports import CsvFile
from ckprof.reports.ranking import print_record
from ckprof.reports.terminal import Terminal
from ckprof.store.record_file import parse_record, read_records


def read(path):
    return list(read_records(path, pytest.fail))


def outcome_of(record, *requirements):
    op = ops.find(record.op)
    return Outcome(
        Task(0, op, op.problem.of(**record.problem), Settings(), requirements=requirements), record
    )


def test_a_stored_file_of_format_1_opens_whole():
    for stored, record in zip(stored_records(), read(FORMAT_1), strict=True):
        again = json.loads(record.to_json())
        for key in "problem", "settings":
            assert again.pop(key).items() >= stored.pop(key).items()
        for key in "instances", "baselines":
            pairs = zip(again.pop(key), stored.pop(key), strict=True)
            assert all(result.items() >= before.items() for result, before in pairs)
        assert again == stored | {"built_in": True, "method": "one-stream"}


def test_absent_fields_take_their_defaults_and_unknown_ones_are_ignored(tmp_path):
    record = stored_records()[0]
    record["problem"] = {size: record["problem"][size] for size in "mnk"}
    record["from_the_future"] = record["instances"][0]["from_the_future"] = 1
    (short,), full = read(write(tmp_path / "short.jsonl", [record])), read(FORMAT_1)[0]
    assert short.key == full.key


def test_windows_line_ends_a_byte_order_mark_and_blank_lines_change_nothing(tmp_path):
    path = tmp_path / "windows.jsonl"
    path.write_bytes(FORMAT_1.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert read(path) == read(FORMAT_1)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format":1', '"format":2', "this release reads 1"),
        ('"status":"ok"', '"status":"fine"', "not a valid record"),
        ('"time_us":', '"time_us":NaN,"was":', "not finite"),
        ('{"format"', 'op,time\n{"format"', "one record a line"),
        ("}\n{", "}{", "one record a line"),
    ],
)
def test_a_damaged_file_is_refused_with_its_line(tmp_path, old, new, words):
    (tmp_path / "bad.jsonl").write_text(FORMAT_1.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=rf"bad\.jsonl:1: .*{words}"):
        read(tmp_path / "bad.jsonl")


@settings(max_examples=300)
@given(st.data(), st.sampled_from([None, 0, -1, 1e999, "", "x", [], [1], {}, {"a": []}, True]))
def test_any_value_in_any_field_gives_a_status_and_no_traceback(ckprof, tmp_path, data, value):
    record = stored_records()[0]
    parts = [record[key] for key in ("problem", "device", "settings", "case")]
    part = data.draw(
        st.sampled_from([record, *parts, record["instances"][0], record["baselines"][0]])
    )
    part[data.draw(st.sampled_from(sorted(part)))] = value
    assert ckprof("compare", FORMAT_1, write(tmp_path / "new.jsonl", [record])).status in (1, 2)


def test_requirements_are_judged_on_the_best_instance():
    record = read(FORMAT_1)[0]
    best, ratio = record.best, record.speedup(record.baseline("cublaslt"))

    def unmet(*arguments, of=record, **limits):
        return " ".join(outcome_of(of, Requirement(*arguments, **limits)).unmet)

    assert not unmet("time_us", best.time_us) and "not met" in unmet("time_us", best.time_us * 0.99)
    assert not unmet("tflops", best.tflops) and "not met" in unmet("tflops", best.tflops * 1.01)
    assert not unmet("speedup", ratio, "cublaslt")
    assert "not met" in unmet("speedup", ratio * 1.01, "cublaslt")
    assert not unmet("gbps", 1e9, archs=("sm_80",)) and not unmet("gbps", 1e9, gpus=("A100",))
    assert unmet("gbps", 1e9, archs=("sm_90a",), gpus=("h100",))
    assert "cannot be judged" in unmet("speedup", 0.1, "cublaslt", of=replace(record, baselines=()))
    assert "cannot be judged" in unmet("gbps", 0.1, of=replace(record, verified="none"))
    assert "cannot be judged" in unmet(
        "gbps", 0.1, gpus=("A100",), of=replace(record, backend="emulator")
    )


@pytest.mark.parametrize("width", [80, 120])
def test_tables_fit_the_terminal_and_end_with_the_best(capsys, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    record = read(FORMAT_1)[0]
    outcome = outcome_of(record)
    taller = replace(outcome.task, bit=15, problem=replace(outcome.task.problem, m=24576, k=4096))
    tables.ProblemTable(Terminal(), [outcome.task, taller], record).add(outcome)
    print_record(Terminal(), outcome.record, outcome, verbose=False)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= width
    assert any(re.match(r" *# +instance +time us +noise +TFLOPS +GB/s +check", x) for x in lines)
    ratio = record.baseline("cublaslt").time_us / record.best.time_us
    assert record.best.name in lines[-1] and lines[-1].endswith(f"{ratio:.2f}x cublaslt")


def test_the_report_is_one_page_whose_names_stay_text(ckprof, tmp_path):
    records = stored_records()
    records[0]["case"]["name"] = "<script>alert(1)</script> $x^$"
    page = tmp_path / "report.html"
    assert ckprof("report", write(tmp_path / "in.jsonl", records), "-o", page).status == 0
    text = page.read_text()
    assert "<script" not in text and text.count("&lt;script&gt;alert(1)") >= 3
    assert not re.search(r'(src|href)="[^#]', text)
    for heading in "Roofline", "Ratio to the baseline", "What each parameter does":
        assert re.search(rf"<h3>{heading}[^<]*</h3>\s*(<p>[^<]*</p>)?\s*<svg", text)
    assert all(result["name"] in text for result in records[0]["instances"])


def test_a_report_of_untimed_records_draws_nothing(ckprof, tmp_path):
    line = "layernorm --m 1 --n 1 --instance-index 3 --backend emulator --out"
    ckprof(line, tmp_path / "in.jsonl")
    assert ckprof("report", tmp_path / "in.jsonl", "-o", tmp_path / "page.html").status == 0
    text = (tmp_path / "page.html").read_text()
    assert "layernorm 1x1" in text and "<svg" not in text


def test_a_report_keeps_long_labels_whole_and_apart():
    record, name = read(FORMAT_1)[0], "model.layers.{}.self_attention." + "query_key_value " * 9
    records = [replace(record, case={"name": name.format(i), "variant": None}) for i in range(100)]
    with charts.styled():
        chart = charts.ratios(records)
        chart.draw_without_rendering()
    labels = chart.axes[0].get_yticklabels()
    assert [x.get_text().split() for x in labels] == [tables.title(r).split() for r in records]
    boxes = [label.get_window_extent() for label in labels]
    assert all(box.x0 >= 0 for box in boxes)
    assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))


def test_a_new_metric_reaches_the_file_the_table_the_csv_and_the_page(ckprof, tmp_path, capsys):
    pytest.importorskip("matplotlib", reason="needs the report extra")
    stored = stored_records()[1]
    timed(stored)[0]["metrics"] = {"joules": 0.125, "throttled": "<no>"}
    (record,) = read_records(path := write(tmp_path / "r.jsonl", [stored]), print)
    assert parse_record(record.to_json()).best.metrics == {"joules": 0.125, "throttled": "<no>"}
    op = ops.find(record.op)
    outcome = Outcome(Task(0, op, op.problem.of(**record.problem), Settings()), record)
    (out := Terminal()).console.width = 200
    print_record(out, outcome.record, outcome, verbose=False)
    assert re.search(r"(?s)joules +throttled.*0.125 +<no>", capsys.readouterr().out)
    with CsvFile(tmp_path / "r.csv") as file:
        file.add(outcome)
    rows = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    assert [json.loads(row["metrics"]) for row in rows if row["best"] == "True"] == [
        record.best.metrics
    ]
    assert ckprof("report", path, "-o", tmp_path / "r.html").status == 0
    assert "<td>&lt;no&gt;</td>" in (tmp_path / "r.html").read_text()
