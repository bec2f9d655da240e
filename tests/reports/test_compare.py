import pytest
from stored import slow_down, stored_records, timed, untime, write


def todays_records():
    return [
        record | {"settings": record["settings"] | {"pdl": False}} for record in stored_records()
    ]


@pytest.fixture
def old():
    return todays_records()


@pytest.fixture
def new():
    return todays_records()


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
        (1.0301, 0.03, "", 0),
        (1.0, 0.05, "", 1),  # too noisy to judge
        (1.04, 0.05, "--threshold 5%", 0),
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
    new.append(todays_records()[0])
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
    [
        ("device", {"name": "H200"}),
        ("settings", {"cache": "hot"}),
        ("settings", {"sample": 1}),
        (None, {"method": "several-streams"}),
    ],
)
def test_times_are_refused_across_conditions_but_ratios_are_not(compare, old, new, part, change):
    del old[1], new[1]
    new[0].get(part, new[0]).update(change)
    slow_down(new[0], 2, "instances", "baselines")
    status, text = compare()
    assert status == 2 and "--ratio-to" in text
    assert compare("--ratio-to cublaslt")[0] == 0
    slow_down(new[0], 1.1)
    assert compare("--ratio-to cublaslt")[0] == 1


def test_ratios_need_the_same_library_in_both_files(compare, old, new):
    assert "absent was not timed in both" in compare("--ratio-to absent")[1]
    new[0]["baselines"][0]["params"]["version"] += 1
    assert compare("--ratio-to cublaslt")[0] == 2
    del new[0]["baselines"][0]
    status, text = compare("--ratio-to cublaslt")
    assert status == 1 and "cublaslt was not timed in both" in text


@pytest.mark.parametrize("has_another", [True, False])
def test_a_problem_without_the_baseline_is_still_judged(compare, old, new, has_another):
    if not has_another:
        old[1]["baselines"] = new[1]["baselines"] = []
    status, text = compare("--ratio-to cublaslt")
    assert status == 0 and ("by its ratio to" if has_another else "by its time") in text
    slow_down(new[1], 1.2)
    assert compare("--ratio-to cublaslt")[0] == 1
    new[1]["device"]["name"] = "another GPU"
    assert compare("--ratio-to cublaslt")[0] == (1 if has_another else 0)


def test_namesakes_from_two_folders_are_two_problems(compare, old, new):
    for records, checkout in (old, "one"), (new, "two"):
        records[:] = [todays_records()[0] | {"origin": f"/{checkout}/{x}/model.py"} for x in "ab"]
    assert compare()[0] == 0
    slow_down(new[0], 1.2)
    status, text = compare()
    assert status == 1 and "a/model.py" in text


def test_markdown_is_a_table_whose_names_stay_text(compare, old, new):
    old[0]["case"]["name"] = "a|b <img>"
    new[0]["case"]["name"] = "a|b <img>"
    slow_down(new[0], 1.5)
    status, text = compare("--markdown")
    assert status == 1 and text.startswith("**failed on 1 problem")
    assert "| --- |" in text and r"| a\|b \<img\>: gemm" in text and "| +50.0% |" in text


def test_an_instance_that_became_unsupported_is_reported(compare, new):
    slowest = timed(new[0])[-1]
    slowest["status"] = "unsupported"
    status, text = compare()
    assert status == 0 and f"now unsupported: {slowest['name']}" in text
    for result in new[0]["instances"]:
        result["status"] = "unsupported"
    assert compare()[0] == 1


@pytest.mark.parametrize("other", [{"instance_index": 0}, {"init": "ones"}, {"verify": False}, {}])
def test_only_the_same_run_makes_a_failure_good(compare, old, new, other):
    timed(new[0])[-1]["status"] = "wrong"
    new.append(old[0] | {"settings": old[0]["settings"] | other})
    status, text = compare()
    assert (status, "newly fails" in text) == ((1, True) if other else (0, False))


def test_a_damaged_old_line_leaves_a_new_problem_unjudged(ckprof, tmp_path, old, new):
    paths = write(tmp_path / "old.jsonl", old), write(tmp_path / "new.jsonl", new)
    first, second = paths[0].read_text().splitlines()
    paths[0].write_text(f"{first}\n{second[:99]}\n")
    status, text, _ = ckprof("compare", *paths)
    assert status == 1 and "cannot be judged" in text
    paths[0].write_text(f"{first}\n{second[:99]}\n{second}\n")  # as --resume leaves it
    assert ckprof("compare", *paths).status == 0


@pytest.mark.parametrize("which", [0, 1])
def test_a_busy_record_cannot_be_judged(compare, old, new, which):
    (old, new)[which][0]["busy"] = True
    status, text = compare()
    assert status == 1 and "cannot be judged" in text


def test_a_record_of_release_0_1_counts_as_timed_under_pdl(compare, old, new):
    for before, after in zip(old, new, strict=True):
        del before["settings"]["pdl"]
        after["settings"]["pdl"] = True
    assert compare()[0] == 0
    new[0]["settings"]["pdl"] = False
    status, text = compare()
    assert status == 2 and "--pdl is True in the old file and False in the new" in text
