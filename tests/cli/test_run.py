"""`ckprof run` leaves a program as it is, and one file takes its winners to production."""

import json
import os
import subprocess
import sys

import pytest
from paths import EXAMPLES, ROOT

import ckprof as api

PLAIN = """
import os, sys
print(__name__, sys.argv[1:], os.environ.get("MARK"), "ckprof" in sys.modules)
os._exit(7)
"""
TWO_RANKS = """
import subprocess, sys
ranks = [subprocess.Popen([sys.executable, sys.argv[1], n]) for n in ("300", "5000")]
sys.exit(max(rank.wait() for rank in ranks))
"""


def run(*words, folder, **variables):
    paths = os.pathsep.join([str(ROOT), str(folder), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", **variables}
    command = [sys.executable, "-m", "ckprof", "run", *map(str, words)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("program", [["plain.py"], ["-m", "plain"]])
def test_the_program_keeps_its_arguments_status_and_sitecustomize(tmp_path, program):
    (tmp_path / "plain.py").write_text(PLAIN)
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['MARK'] = str(os.getppid())")
    done = run(*program, "--out", "a_b", "-h", folder=tmp_path)
    assert done.returncode == 7 and "ran no kernel" in done.stderr
    name, *arguments, parent, has_imported = done.stdout.split()
    assert (name, arguments, has_imported) == (
        "__main__",
        ["['--out',", "'a_b',", "'-h']"],
        "False",
    )
    assert int(parent) != os.getpid()  # so it ran in the program too


@pytest.mark.parametrize("flags", ["--out package.json", "--results package.json", "--resume"])
def test_a_bad_flag_stops_it_before_the_program_starts(ckprof, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package.json").write_text(text := '{"name": "mine"}')
    (tmp_path / "plain.py").write_text("open('started', 'w')")
    assert ckprof(f"run {flags} plain.py").status == 2 and not (tmp_path / "started").exists()
    assert (tmp_path / "package.json").read_text() == text


def test_two_processes_make_one_file_which_a_fresh_one_uses(ckprof, tmp_path):
    for module in "torch", "triton":
        pytest.importorskip(module, reason=f"needs the {module} extra")
    (tmp_path / "ranks.py").write_text(TWO_RANKS)
    file, example = tmp_path / "winners.jsonl", EXAMPLES / "program.py"
    done = run("--out", file.name, "ranks.py", example, folder=tmp_path)
    assert done.returncode == 0 and done.stdout.count("mean square 0.33") == 2, done.stderr
    assert sorted(record.problem["n"] for record in api.read_records(file)) == [300, 5000]
    assert "squares 2 0 0 0 6 0" in " ".join(done.stderr.split())
    cache = tmp_path / "empty"
    done = run("--results", file, example, 300, folder=tmp_path, CKPROF_CACHE_DIR=str(cache))
    assert "squares 0 1 0 0 0 0" in " ".join(done.stderr.split()), done.stderr
    assert not list(cache.glob("*.zip"))  # which a worker would have written
    assert "squares" in ckprof("show", file).out
    assert ckprof("export squares --from", file, "-o", tmp_path / "table.json").status == 0
    winners = json.loads((tmp_path / "table.json").read_text())["winners"]
    assert len(winners) == 2 and all(each["params"]["BLOCK"] >= 256 for each in winners)
