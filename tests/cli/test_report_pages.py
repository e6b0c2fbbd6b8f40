"""The report on run folders that are written by hand, so that every figure on the page is known."""

import base64
import hashlib
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from matplotlib.figure import Figure

from grpo_lightning.cli import report_charts, report_completions
from grpo_lightning.cli.report import report_command
from grpo_lightning.cli.report_runs import Curve, read_runs
from grpo_lightning.cli.report_settings import differing_settings
from grpo_lightning.cli.run_folder import CONFIG_HEADER

RELEASES = Path(__file__).parents[1] / "releases"
METRICS = "step,val/reward,reward,rewards/a/mean\n0,0.25,,\n0,,0.1,0.1\n1,,0.2,0.2\n1,0.75,,\n"
MARKUP = "</pre></details><script>alert(1)</script><img src=//example.invalid/x>{{ 6 * 7 }}\"'"


def row(prompt, step, reward, completion="text", split="val", **more):
    return {"prompt": prompt, "completion": completion, "reward": reward, "split": split, "step": step, **more}


def make_run(path, rows=(), metrics=METRICS, config=None):
    (folder := Path(path)).mkdir(parents=True)
    (folder / "metrics.csv").write_text(metrics)
    (folder / "completions.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
    if config:
        (folder / "config.yaml").write_text(CONFIG_HEADER + yaml.safe_dump(config))
    return path


def page_of(*arguments):
    report_command([*map(str, arguments), "--output", "page.html"])
    return Path("page.html").read_text(encoding="utf-8")


def words(markup):
    return " ".join(re.sub("<[^>]*>", " ", markup.replace("&nbsp;", " ")).split())


def table(page, name):
    rows = re.findall("<tr>(.*?)</tr>", re.search(f'<table id="{name}".*?</table>', page, re.S)[0], re.S)
    return [list(map(words, re.findall("<td.*?>(.*?)</td>", one, re.S))) for one in rows[1:]]


def followed(page):
    return page.partition('<h2 id="ends">')[0].split('<details class="followed">')[1:]


def summaries(page):
    return [words(one.partition("</summary>")[0]) for one in followed(page)]


def test_runs_are_compared_in_the_summary_the_settings_and_the_charts():
    def config(rate, **trainer):
        return {"model": {"learning_rate": rate, "seed": 0}, "trainer": trainer}

    make_run("old/run", config=config(0.1, max_steps=2, default_root_dir="old/run"))
    going = "step,val/reward,reward,rewards/a/mean\n0,,0.1,0.1\n0,0.5,,\n1,,0.2,0.2\n2,,0.3"
    make_run("new/run", metrics=going, config=config(0.2, max_steps=9, default_root_dir="new/run"))
    make_run("unvalidated", metrics="step,reward,rewards/b/mean\n0,1,1\n")
    report_command(["old/run", "new/run", "unvalidated", "old/../old/run"])
    page = Path("comparison.html").read_text(encoding="utf-8")

    assert table(page, "summary") == [
        ["old/run", "2", "0.250", "0.750"],
        ["new/run", "2 of 9", "n/a", "0.500 at step 1"],
        ["unvalidated", "1", "n/a", "n/a"],
    ]
    assert table(page, "settings") == [["model.learning_rate", "0.1", "0.2", ""], ["trainer.max_steps", "2", "9", ""]]
    assert "unvalidated has no saved config.yaml" in words(page)
    assert "do not have the same rewards" in page
    charts = report_charts.charts(read_runs([Path("old/run"), Path("new/run"), Path("unvalidated")]))
    first, second, third = report_charts.PALETTE[:3]
    assert {chart.title: [(line.colour, line.is_dashed) for line in chart.lines] for chart in charts} == {
        "Reward": [(first, False), (second, False), (third, False), (first, True), (second, True)],
        "Reward: a": [(first, False), (second, False)],
        "Reward: b": [(third, False)],
    }


def test_any_number_of_runs_get_different_colours():
    assert len(set(report_charts.colours(30))) == 30


def test_settings_are_compared_option_by_option_and_show_no_secret():
    def lora(rank):
        return {"class_path": "peft.LoraConfig", "init_args": {"r": rank, "bias": "none"}}

    def judge(url):
        return [{"class_path": "Judge", "init_args": {"url": url, "api_key": url}}]

    configs = [
        {"model": {"peft_config": lora(8), "rewards": judge("http://me:hunter22@a")}},
        {"model": {"class_path": "Own", "init_args": {"peft_config": lora(16), "rewards": [*judge("b"), "f"]}}},
        {"model": {"peft_config": None, "rewards": judge("b"), "added_later": None}},
    ]
    assert differing_settings(configs) == {
        "model.peft_config": ["peft.LoraConfig", "peft.LoraConfig", "not set"],
        "model.peft_config.r": ["8", "16", ""],
        "model.rewards[0].url": ["http://me:<secret>@a", "b", "b"],
        "model.rewards[1]": ["not set", "f", "not set"],
        "model.class_path": ["not set", "Own", "not set"],
    }


def test_a_prompt_is_followed_through_the_steps_of_each_run():
    def group(step, *completions):
        return [
            row("sum", step, sum(two), text, **{"rewards/a": two[0], "rewards/b": two[1]}) for text, two in completions
        ]

    make_run("a", [*group(0, ("no", (0, 0)), ("yes", (1, 0))), *group(2, ("hack", (1, 1)), ("hack", (1, 1)))])
    make_run("b", group(2, ("other", (0, 0))))
    [prompt] = followed(page_of("a", "b"))
    assert words(prompt) == (
        "sum held out a 0.500 → 2.000 (+1.500) sum"
        " Step 0, before training a Mean of 2: reward 0.500 · a 0.500 · b 0.000"
        " Reward 1.000 · a 1.000 · b 0.000 yes 1 more Reward 0.000 · a 0.000 · b 0.000 no"
        " Step 2 a Mean of 2: reward 2.000 · a 1.000 · b 1.000 Reward 2.000 · a 1.000 · b 1.000 written 2 times hack"
        " b Mean of 1: reward 0.000 · a 0.000 · b 0.000 Reward 0.000 · a 0.000 · b 0.000 other"
    )


def test_which_rows_are_one_prompt_and_the_order_of_the_prompts():
    def twice(prompt, end, **more):
        return [row(prompt, 0, 0, **more), row(prompt, 5, end, **more)]

    images = [{"images": [f"completions_images/{digit * 20}.jpg"]} for digit in "12"]
    rows = [*twice("p", 1), *twice("p", 2, split="train"), *twice("p", -1, set="hard"), row("once", 0, 9)]
    rows += [*twice("p", 4, **images[0]), *twice("p", 3, **images[1]), *twice("unscored", None), *twice(None, 0.5)]
    rows += twice("system: Be brief.\nuser: Why?", 0)
    assert summaries(page_of(make_run("a", rows))) == [
        "p held out Reward 0.000 → 4.000 (+4.000)",
        "p held out Reward 0.000 → 3.000 (+3.000)",
        "p training Reward 0.000 → 2.000 (+2.000)",
        "p held out Reward 0.000 → 1.000 (+1.000)",
        "(no prompt text) held out Reward 0.000 → 0.500 (+0.500)",
        "Why? held out Reward 0.000 → 0.000 (+0.000)",
        "p held out, hard Reward 0.000 → -1.000 (-1.000)",
        "unscored held out",
    ]


def test_the_page_says_what_to_set_when_no_prompt_comes_back():
    page = page_of(make_run("a", [row("p", 0, 0, split="train"), row("q", 10, 1, split="train")]))
    assert followed(page) == []
    assert re.search("nothing to follow yet.*data.val.*every_n_steps: 1", words(page))


@pytest.mark.parametrize("limit", [{"prompts": 2}, {"characters_of_all_prompts": 1000}])
def test_a_full_page_says_so_and_the_prompt_option_reaches_the_rest(limit, monkeypatch):
    monkeypatch.setattr(report_completions, "LIMITS", report_completions.Limits(**limit))
    rows = [row(f"Train {n}", step, step * n, split="train") for n in range(1, 5) for step in (0, 1)]
    make_run("a", [*rows, row("flat", 0, 0), row("flat", 1, 0)])
    page = page_of("a")
    assert [one.partition(" Reward")[0] for one in summaries(page)] == ["Train 4 training", "flat held out"]
    assert "it holds 2 of the 5 prompts" in page
    assert summaries(page_of("a", "--prompt", "train 1")) == ["Train 1 training Reward 0.000 → 1.000 (+1.000)"]
    assert "No prompt that contains “ absent ”" in words(page_of("a", "--prompt", "absent"))


def test_a_long_history_keeps_its_first_and_last_step_and_both_ends_of_each_text():
    rows = [row("p", step, n, f"start{n}{'x' * 5000}end") for step in range(100) for n in range(7)]
    [prompt] = followed(page_of(make_run("a", rows)))
    assert list(map(int, re.findall(r"<h4>Step (\d+)", prompt))) == list(range(0, 100, 9))
    assert "Showing 12 of the 100 logged steps" in prompt
    assert re.findall(r"start(\d)x+ \[… 3,009 characters left out …\] x+end", prompt) == ["6", "4", "2", "0"] * 12
    assert words(prompt).count("Mean of 7: reward 3.000") == 12


def test_a_long_curve_is_smoothed_and_thinned_but_keeps_its_spike():
    values = [float(step % 2) for step in range(20_000)]
    values[12_345] = 50.0
    axes = Figure().subplots()
    report_charts.draw(axes, [report_charts.Line("", Curve(list(range(20_000)), values), "red", False)])
    faint, average = (line.get_xydata() for line in axes.lines)
    assert [12_345, 50] in faint.tolist()
    assert len(faint) + len(average) <= 3 * report_charts.DRAWN_POINTS + 1
    assert average[[0, -1], 0].tolist() == [0, 19_999]
    assert average[:, 1] == pytest.approx(0.5, abs=0.06)


def test_no_text_from_a_run_becomes_markup():
    class Tags(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            texts.append(data)

    more = {"set": MARKUP, f"rewards/{MARKUP}": 1}
    rows = [row(MARKUP, step, 1, f"{MARKUP}\x1b\u202e\ud800", "train", **more) for step in (0, 1)]
    metrics = "step,reward,rewards/<video>/mean,val/<video>/reward\n0,1,1,1\n"
    make_run("<video>", rows, metrics, {"model": {MARKUP: MARKUP}})
    make_run("b", config={"model": {"seed": 1}})
    tags, texts = [], []
    Tags().feed(page := page_of("<video>", "b", "--prompt", "<script>"))

    assert rf"{MARKUP}\x1b\u202e\ud800" in map(str.strip, texts)
    assert [tag for tag, _ in tags if tag in ("script", "video")] == ["script"]
    assert {own["src"][:5] for _, own in tags if "src" in own} == {"data:"}
    assert {own["href"][:1] for _, own in tags if "href" in own} == {"#"}
    digest = hashlib.sha256(re.search("<script>(.*)</script>", page, re.S)[1].encode()).digest()
    [policy] = [own["content"] for _, own in tags if "http-equiv" in own]
    assert policy.startswith("default-src 'none';")
    assert f"script-src 'sha256-{base64.b64encode(digest).decode()}';" in policy


def test_damaged_lines_are_counted_but_a_line_that_is_being_written_is_not():
    make_run("a", [row("p", 0, 0), [1], {"prompt": "no step"}, row("p", 1, 1)])
    with Path("a/completions.jsonl").open("ab") as file:
        file.write(b'\xff{\n\n{"being writ')
    page = page_of("a")
    assert "could not be read and are left out: 3." in page
    assert len(followed(page)) == 1


def test_metrics_that_a_spreadsheet_saved_are_read_and_unreadable_cells_are_named():
    make_run("a")
    saved = "sep=;\r\nstep;val/reward;reward;entropy\r\n0;0,25;;\r\n0;;1E-01;50%\r\n1;;nan;0,4\r\n1;0,75;;\r\n;;;\r\n"
    Path("a/metrics.csv").write_bytes(saved.encode("utf-8-sig"))
    [run] = read_runs([Path("a")])
    assert (run.curves["reward"], run.curves["entropy"]) == (([0], [0.1]), ([1], [0.4]))
    assert run.curves["val/reward"].values == [0.25, 0.75]
    assert "left out, such as “ 50% ” in entropy . If" in words(page_of("a"))


@pytest.mark.parametrize("folder", sorted(RELEASES.glob("*/run")), ids=lambda folder: folder.parent.name)
def test_a_run_of_an_earlier_release(folder):
    shutil.copytree(folder, "run", ignore=shutil.ignore_patterns("checkpoints"))
    page = page_of("run", folder)
    assert [cells[2] for cells in table(page, "summary")] == ["1.119"] * 2
    assert "The saved settings are the same" in page
    assert page.count('<pre class="prompt">1+2</pre>') >= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/first", "runs/secnod"], r"no folder runs/secnod. Did you mean `runs/second`\?"),
        (["run/first"], r"Did you mean `runs/first`\?"),
        (["first"], r"Did you mean `runs/first`\?"),
        (["zzz"], "These runs exist: runs/first, runs/new, runs/second."),
        (["runs"], "contains runs. Name one or more of them: runs/first, runs/new, runs/second."),
        (["runs/first/metrics.csv"], r"is a file.* Did you mean `runs/first`\?"),
        (["runs/empty"], "no metrics in runs/empty: it has no metrics.csv"),
        (["runs/new"], "no metrics in runs/new/metrics.csv.* after its first step"),
        (["runs/first", "--output", "runs"], "runs is a folder.* such as runs/report.html"),
    ],
)
def test_a_wrong_path_is_answered_with_a_right_one(arguments, message):
    make_run("runs/first")
    make_run("runs/second")
    make_run("runs/new", metrics="step\n")
    Path("runs/empty").mkdir()
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        report_command(arguments)
