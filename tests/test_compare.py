import pytest
from stored import slow_down, stored_records, timed, untime, write


@pytest.fixture
def old():
    return stored_records()


@pytest.fixture
def new():
    return stored_records()


@pytest.fixture
def compare(ckprof, tmp_path, old, new):
    def run(flags=""):
        paths = write(tmp_path / "old.jsonl", old), write(tmp_path / "new.jsonl", new)
        status, out, err = ckprof(f"compare {flags}", *paths)
        return status, " ".join((out + err).split())

    return run


@pytest.mark.parametrize(
    ("factor", "noise", "flags", "status"),
    [
        (1.0, 0.001, "", 0),
        (0.5, 0.001, "", 0),
        (1.03, 0.001, "", 0),
        (1.04, 0.001, "", 1),
        (1.04, 0.05, "", 0),
        (1.04, 0.001, "--threshold 5%", 0),
        (1.02, 0.001, "--threshold 0.5%", 1),
        (1.0, 0.001, "--threshold 0.05", 2),
    ],
)
def test_only_a_slowdown_past_threshold_and_noise_fails(compare, new, factor, noise, flags, status):
    slow_down(new[0], factor, noise=noise)
    assert compare(flags)[0] == status


def test_one_instance_can_be_watched(compare, new):
    slowest = timed(new[0])[-1]
    slowest["time_us"] *= 2
    assert compare()[0] == 0
    assert compare(f"--instance {slowest['name']}")[0] == 1
    assert compare(f"--instance {timed(new[0])[0]['name']}")[0] == 0
    assert compare("--instance nothing")[1].endswith("failed: nothing was compared")


def test_a_new_failure_fails_and_an_old_one_does_not(compare, old, new):
    timed(new[0])[-1]["status"] = "wrong"
    status, text = compare()
    assert status == 1 and "newly fails: wrong" in text
    timed(old[0])[-1]["status"] = "crash"
    assert compare()[0] == 0


def test_a_missing_problem_fails_and_an_added_one_does_not(compare, old, new):
    last = new.pop()
    status, text = compare()
    assert status == 1 and "missing" in text
    new.append(last)
    old.pop()
    assert compare()[0] == 0
    old.clear()
    assert compare()[0] == 1


def test_the_last_record_of_a_problem_counts(compare, new):
    slow_down(new[0], 2)
    new.append(stored_records()[0])
    assert compare()[0] == 0
    new.reverse()
    assert compare()[0] == 1


def test_untimed_records_are_compared_on_status_alone(compare, old, new):
    untime(new[0])
    status, text = compare()
    assert status == 1 and "timed in the old file alone" in text
    untime(old[0])
    status, text = compare()
    assert status == 0 and "1 untimed problem compared on status alone" in text


def test_an_unverified_time_passes_no_gate(compare, new):
    new[0]["verified"] = "none"
    assert compare()[0] == 1


@pytest.mark.parametrize(
    ("part", "change"),
    [("device", {"name": "H200"}), ("settings", {"cache": "hot"}), ("settings", {"sample": 1})],
)
def test_times_are_refused_across_conditions_but_ratios_are_not(compare, old, new, part, change):
    del old[1], new[1]
    new[0][part] |= change
    slow_down(new[0], 2, "instances", "baselines")
    status, text = compare()
    assert status == 2 and "--ratio-to" in text
    assert compare("--ratio-to cublaslt")[0] == 0
    slow_down(new[0], 1.1)
    assert compare("--ratio-to cublaslt")[0] == 1


def test_ratios_need_the_same_library_in_both_files(compare, old, new):
    assert "cublaslt was not timed in both" in compare("--ratio-to cublaslt")[1]
    new[0]["baselines"][0]["params"]["version"] += 1
    assert compare("--ratio-to cublaslt")[0] == 2


def test_markdown_is_a_table_whose_names_stay_text(compare, old, new):
    old[0]["case"]["name"] = "a|b <img>"
    new[0]["case"]["name"] = "a|b <img>"
    slow_down(new[0], 1.5)
    status, text = compare("--markdown")
    assert status == 1 and text.startswith("**failed on 1 problem")
    assert "| --- |" in text and r"| a\|b \<img\>: gemm" in text and "| +50.0% |" in text
