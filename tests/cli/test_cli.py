import json
import re
import shlex
import subprocess
import sys

import pytest
from click.shell_completion import BashComplete
from hypothesis import given
from hypothesis import strategies as st
from planted import move

from ckprof import ops
from ckprof.backends.cuda.driver import why_no_gpu
from ckprof.cli.main import main
from ckprof.core.errors import UsageError
from ckprof.core.settings import Settings
from ckprof.core.task import Task

QUICK = "--no-time --no-baselines"


def test_the_built_in_list_runs_one_instance_and_says_that_it_emulated(ckprof):
    status, out, _ = ckprof("layernorm --instance_index 3 --backend emulator")
    assert status == 0 and "7 problems: 7 passed" in out
    assert "emulator" in out and "4096x8192" in out
    assert not re.search(r"\bus\b|GB/s|best|\x1b", out)


def test_sizes_multiply_out_last_fastest_and_the_mask_thins_them(ckprof):
    line = f"layernorm --n 8..24..8 --m 2,1 --param-mask 0b1100110 --sample 1 --json {QUICK}"
    problems = [record["problem"] for record in ckprof(line).records]
    assert [(p["m"], p["n"]) for p in problems] == [(2, 16), (2, 24), (1, 24)]


def test_the_record_is_the_same_on_stdout_and_in_the_file(ckprof, tmp_path):
    path = tmp_path / "new" / "out.jsonl"
    filters = "--instance rows_t32_* --where vector=8,4 --sample 2"
    line = f"layernorm --m 2 --n 8 --dtype HALF {filters} --json {QUICK} --out"
    first, second = ckprof(line, path), ckprof(line, path)
    assert path.read_text() == first.out + second.out
    record = json.loads(first.out, parse_constant=pytest.fail)
    assert (record["format"], record["verified"], record["best"]) == (1, "full", None)
    assert record["problem"]["dtype"] == "fp16"
    assert [result["params"]["vector"] in (8, 4) for result in record["instances"]] == [True] * 2


def test_filters_never_renumber_and_list_agrees(ckprof):
    problem = "layernorm --m 3 --n 64"
    (record,) = ckprof(f"{problem} --where vector=4 --sample 1 --json {QUICK}").records
    (result,) = record["instances"]
    listed = ckprof(f"list {problem} --arch {record['device']['arch']}").out
    assert result["index"] > 0
    assert re.search(rf"^ *{result['index']} +{result['name']}$", listed, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("layernorm --instance-index 999", 2, "outside the range 0.."),
        ("layernorm --param-mask 0", 2, "keeps no problem"),
        ("layernorm --param-mask 0x80", 2, "on bits 0..6"),
        ("layernorm --param-mask 0xZZ", 2, "expected a mask"),
        ("gemm --m 1,024", 2, "thousands separator"),
        ("gemm --m -1", 2, "--m: '-1' is outside"),
        ("gemm --m 1..100000 --n 1..100000", 2, "past the limit of 1,000,000"),
        ("gemm --dtype fp17", 2, "did you mean"),
        ("gemm --alpha nan", 2, "--alpha"),
        ("gemm --where tile=1", 2, "did you mean 'tile_"),
        ("gemm --instance nothing*", 2, "matches no instance"),
        ("gemm --m 8 --dtype fp32 --instance wgmma*", 1, "nothing was tested"),
        ("gemm --m 1000000 --n 1000000", 3, "past the limit"),
        ("gem", 2, "did you mean 'gemm'"),
    ],
)
def test_a_mistake_gets_a_sentence_and_a_status(ckprof, line, status, words):
    outcome = ckprof(line)
    assert outcome.status == status
    assert words in " ".join(outcome.err.split())


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
def test_only_auto_falls_back_to_the_emulator(ckprof):
    assert ckprof("layernorm --backend cuda").status == 3
    assert "emulated" in ckprof("layernorm --m 1 --n 1 --instance-index 3").err


def test_a_wrong_instance_fails_the_command_and_shows_how_to_repeat_it(ckprof, monkeypatch):
    monkeypatch.setattr(ops, "find", lambda _: move("none", "half"))
    status, out, _ = ckprof(f"gemm --seed 4 {QUICK}")
    assert status == 1 and re.search(r"ckprof move .*--instance half .*--seed 4", out)


def test_the_repeating_command_gives_the_same_problem(ckprof):
    op = ops.find("gemm-fastgelu")
    problem = op.problem.of(m=3, n=5, k=2, bias=False, alpha=-0.5, ldd=9)
    command = Task(0, op, problem, Settings()).command("simt_32x32x16_t4x4", "emulator", "sm_80")
    (record,) = ckprof("", *shlex.split(command)[1:], "--json").records
    assert record["problem"] == problem.values() and record["device"]["arch"] == "sm_80"


def test_debug_dump_and_log(ckprof, tmp_path):
    line = "layernorm --m 1 --n 1 --instance-index 3 --debug --log --dump"
    status, out, _ = ckprof(line, tmp_path)
    assert status == 0 and "y.expected =" in out
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".cu", ".cubin", ".ptx"]


def test_doctor_names_each_part(ckprof):
    status, out, _ = ckprof("doctor")
    assert status == 0
    assert all(f"{part}:" in out for part in ("GPU", "driver", "NVRTC", "cublaslt", "compiler"))


@pytest.mark.parametrize("line", ["--help", "list", "list gemm --m 8", "gemm --help"])
def test_help_and_list_import_no_library_that_is_slow_to_load(line):
    command = [sys.executable, "-X", "importtime", "-m", "ckprof", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gemm" in done.stdout
    slow = "cupy|nvmath" if "--m" in line else "cupy|nvmath|cuda"  # the driver names the GPU
    assert not re.search(rf"\| +({slow})\b", done.stderr)


@given(st.text("0123456789.,-+_xbe ∞٣\n", max_size=12))
def test_any_text_for_any_flag_gives_a_value_or_a_sentence(text):
    for owner in Settings, *(ops.find(name).problem for name in ops.summaries()):
        for option in owner.options().values():
            try:
                value = option.parse(text)
            except UsageError as error:
                assert option.flag in str(error)
            else:
                assert option.parse(value) == value


def test_every_help_has_an_example_that_parses(ckprof):
    names = main.list_commands(None)
    for line in "", *names, "list gemm", "export layernorm":
        (example,) = re.findall(r"Example: ckprof (.*)", ckprof(f"{line} --help").out)
        own_words = example.partition(" train.py")[0]  # the rest are the program's
        assert ckprof(own_words, "--help").status == 0
    assert ckprof("--version").out.startswith("ckprof, version ")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("gemm-", ["gemm-fastgelu", "gemm-gated"]),
        ("list lay", ["layernorm"]),
        ("gemm --param", ["--param-mask"]),
        ("gemm --dtype b", ["bf16"]),
        ("nonsense swe", ["sweep"]),
    ],
)
def test_the_shell_completes(line, offered):
    *words, last = line.split()
    items = BashComplete(main, {}, "ckprof", "_CKPROF_COMPLETE").get_completions(words, last)
    assert [item.value for item in items] == offered
