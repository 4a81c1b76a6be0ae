import json
import re
import shutil
import subprocess
import types
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from inference.cli.main import main
from inference.sweep import load_results, summarise
from inference.sweep.folder import Folder
from inference.sweep.report.commands import setting_arguments
from inference.sweep.report.findings import findings_of, headline
from inference.sweep.report.tables import latex, terminal
from tests.sweep.written import AWKWARD_LABEL, LINES, Line, section_of, write_sweep


def findings(root, **choice):
    return {each.row["setting"]: (each.verdict, each.text) for each in findings_of(section_of(root, **choice))}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = write_sweep(tmp_path_factory.mktemp("report"))
    assert main(["report", str(root)]) == 0
    names = ("report.html", "summary.md", "summary.tex", "quality_cost.svg")
    return types.SimpleNamespace(
        root=root, **{name.rpartition(".")[2]: (root / name).read_text("utf-8") for name in names}
    )


def test_the_conclusion_follows_the_paired_interval(report):
    found = findings(report.root)
    assert found["preset=good"] == (
        "better",
        "PSNR is 35.5 dB, for 25% of the FLOPs and 31% of the time of the reference. It beats num_inference_steps=16 "
        "(the same FLOPs) by 5.5 dB (95% interval +4.4 to +6.6; ahead on 6 and behind on 0 of 6 prompts). "
        "Worst case: 34.0 dB on “50% of $x_1$ <b>rain</b>”, seed 2.",
    )
    assert [verdict for verdict, _ in found.values()] == ["better", "unclear", "worse"]
    assert "no clear difference from num_inference_steps=16 (2.00 times its FLOPs): +0.3 dB" in found[AWKWARD_LABEL][1]
    assert found["preset=poor"][1].endswith("Its videos move only 10% as much as the reference's.")


def test_the_page_and_the_terminal_say_the_same(report):
    def words(text):
        return " ".join(text.replace("−", "-").replace("“", '"').replace("”", '"').split())

    section, soup = section_of(report.root), BeautifulSoup(report.html, "html.parser")
    title = headline(findings_of(section), section)
    assert title == soup.h2.text == "By PSNR, preset=good is worth its cost: it beats the plain way to save as much."
    for text in (title, *(text for _, text in findings(report.root).values())):
        assert words(text) in words(terminal([section]))
        assert words(text) in words(soup.find(class_="conclusion").text)
    assert not soup(["b", "i"])


def test_a_lower_lpips_is_the_better(report):
    verdict, text = findings(report.root, metric="lpips")["preset=good"]
    assert (verdict, "by 0.2100 " in text) == ("better", True)
    assert summarise(load_results(report.root), "lpips").iloc[-1][["worst", "worst_prompt"]].tolist() == [0.33, "hail"]


def test_no_gain_is_claimed_at_twice_the_bytes(tmp_path):
    lines = [
        Line("kv=full", "reference"),
        Line("kv=window kv.budget=1", "window", "kv=native", {"psnr": 31}),
        Line("kv=window kv.budget=2", "window", "kv=native", {"psnr": 36, "kv_bytes_peak": 2000}),
        Line("kv=native", "native"),
    ]
    results = load_results(write_sweep(tmp_path, lines))
    assert list(summarise(results)["gain"].fillna(0)) == [0, 1, 0, 0]
    assert summarise(results, against="kv=native")["gain"][2] == 6
    verdict, text = findings(tmp_path)["kv=window kv.budget=2"]
    assert (verdict, "takes 2.00 times the KV bytes of kv=native, so no gain" in text) == ("alone", True)


def test_a_metric_that_scores_some_pairs_has_its_own_count_and_is_paired(tmp_path):
    lines = [
        LINES[0],
        Line("preset=a", baseline="steps=4", scores={"mine": [5, 7, None, None, None, None]}),
        Line("steps=4", "fewer steps", scores={"mine": [None, 6, 100, 100, None, None]}),
    ]
    row = summarise(load_results(write_sweep(tmp_path, lines)), "mine").iloc[1]
    assert row[["mine", "pairs", "gain", "gain_pairs"]].tolist() == [6, 2, 1, 1]
    assert section_of(tmp_path, metric="mine").uneven
    assert "6 (n=2)" in terminal([section_of(tmp_path)])
    assert findings(tmp_path, metric="mine")["preset=a"][0] == "unclear"


def test_two_pairs_that_agree_are_no_proof(tmp_path):
    lines = [LINES[0], Line("preset=a", baseline="steps=4", scores={"psnr": 31}), Line("steps=4", "fewer steps")]
    assert findings(write_sweep(tmp_path, lines, ["a", "b"]))["preset=a"][0] == "unclear"


def test_a_lossy_reference_is_not_called_exact(tmp_path):
    write_sweep(tmp_path, [Line("attention=mine", "reference"), Line("attention=mine +attention.keep=0.5")], ["a"])
    assert set(load_results(tmp_path)["reference"]) == {"attention=mine"}


def test_the_tables_numbers_are_the_csvs(report):
    means = pd.read_csv(report.root / "results.csv").groupby("setting", sort=False).mean(numeric_only=True)
    exact = means.iloc[0]
    expected = [
        f"{x.flops / 1e12:.2f} {exact.seconds / x.seconds:.2f} {x.seconds:.2f} {x.kv_bytes_peak / 1e3:.2f} "
        f"{x.psnr:.1f} {x.ssim:.4f}".split()
        for x in means[1:].itertuples()
    ]
    tex = [line.split(" & ")[1:7] for line in report.tex.splitlines() if " & " in line][1:]
    md = [line.split(" | ")[1:7] for line in report.md.splitlines() if line.startswith("| ")]
    for rows in (tex[1:], md[2:]):
        assert [[re.match(r"[\d.]+", cell)[0] for cell in row] for row in rows] == expected
    assert md[0] == ["TFLOPs", "Speed-up", "Latency (s)", "KV (kB)", "PSNR (dB) ↑", "SSIM ↑"]
    assert list(pd.read_csv(report.root / "summary.csv")["psnr"]) == pytest.approx(list(means["psnr"]))
    assert r"""| +reuse.note='\<i\>\$a\_b\$%\&\#{}\\\~^\|é雪"\</i\>' |""" in report.md


def test_each_gain_names_its_baseline_and_one_column_has_a_common_row(tmp_path):
    lines = [
        Line("", "reference", scores={"following": 0.7}),
        Line("kv=a", baseline="kv=window", scores={"following": 0.81}),
        Line("kv=b", baseline="kv=native", scores={"following": 0.79}),
        Line("kv=window", "window", scores={"following": 0.79}),
        Line("kv=native", "native", scores={"following": 0.69}),
    ]

    def last_cells(**choice):
        lines = latex([section_of(tmp_path, **choice)]).replace(r"\texttt", "").splitlines()
        return [line.removesuffix(r" \\").split(" & ")[-3:] for line in lines if " & " in line]

    write_sweep(tmp_path, lines, "abcdefgh", compares=False)
    headings, _, a, b, *_ = last_cells()
    assert headings[0] == r"\shortstack[r]{Gain over\\{}defaults}"
    assert (a, b) == (["+11*", "+2*", "{kv=window}"], ["+9*", "+10*", "{kv=native}"])
    headings, _, a, b, *_ = last_cells(against="kv=a", names={"kv=a": "Ours & co", "kv=window": "[Window]"})
    assert headings[0] == r"\shortstack[r]{Gain over\\{}Ours \& co}"
    assert (a, b) == (["--", "+2*", "{}[Window]"], ["$-$2*", "+10*", "{kv=native}"])


@pytest.mark.slow
def test_the_latex_table_compiles(report, tmp_path):
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("needs pdflatex and booktabs")
    shutil.copy(report.root / "summary.tex", tmp_path)
    shutil.copy(report.root / "quality_cost.pdf", tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{summary}"
        r"\includegraphics[width=.9\linewidth]{quality_cost.pdf}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout.decode()
    assert not re.search(rb"Overfull|Missing character", (tmp_path / "paper.log").read_bytes())


def test_plots_name_their_points_as_text(report):
    texts = {element.text for element in ElementTree.fromstring(report.svg).iter()}
    assert {"good", "poor", "16 steps", "FLOPs", "Latency (s)"} <= texts
    assert any("<i>$a_b$%&#" in text for text in filter(None, texts))


@pytest.mark.slow
def test_the_report_is_built_again_with_other_choices(tmp_path, capsys):
    write_sweep(tmp_path)
    assert main(["report", str(tmp_path), "--metric", "lpips", "--cost", "chunk_runs", "--setting", "*good"]) == 0
    assert "By LPIPS (lower is better), preset=good is worth its cost" in capsys.readouterr().out
    assert list(pd.read_csv(tmp_path / "summary.csv")["setting"]) == ["exact", "preset=good", "num_inference_steps=16"]
    assert ">Runs<" in (tmp_path / "quality_cost.svg").read_text("utf-8")
    assert len(pd.read_csv(tmp_path / "results.csv")) == 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--metric", "vmaf"], "--metric vmaf was not measured. Choose from psnr, ssim, lpips, motion"),
        (["--setting", "preset"], "--setting 'preset' matches no setting"),
        (["--against", "good"], "--against 'good' is not a setting. Choose from ['exact', 'preset=good',"),
        (["--name", "good", "Ours"], "--name 'good' is not a setting"),
        (["--name", "preset=good", "exact"], "--name 'exact' is empty, or names two rows"),
        (["--lower-is-better"], "needs the --metric"),
    ],
)
def test_a_bad_choice_is_refused(report, capsys, arguments, message):
    assert main(["report", str(report.root), *arguments]) == 2
    assert message in capsys.readouterr().err


def test_an_earlier_releases_command_keeps_its_rules_for_prompts(report):
    old = Folder(Path(__file__).parents[1] / "data/released/sweep-seconds").entries()[0]
    assert setting_arguments(old).endswith(" truncate_prompt=true model.upstream_cleaning=true")
    assert setting_arguments(Folder(report.root).entries()[1]) == "preset=good"


def test_a_failure_shows_its_traceback_as_text(tmp_path, no_plots):
    more = {"error": "It broke (mine.py, line 3)", "traceback": "File <b>mine.py</b>", "values": {}}
    assert main(["report", str(write_sweep(tmp_path, LINES[:2] + LINES[4:], ["a"], compares=False, more=more))]) == 0
    soup = BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser")
    assert [each.text for each in soup.select("#failures details pre")] == ["File <b>mine.py</b>"] * 3


def test_a_figure_that_no_longer_applies_is_removed(tmp_path, no_plots):
    (write_sweep(tmp_path, LINES[:1], ["a"]) / "over_time.pdf").write_text("of an earlier report")
    assert main(["report", str(tmp_path)]) == 0
    assert not (tmp_path / "over_time.pdf").exists()


def test_the_caption_says_for_how_long_shapes_were_hidden(tmp_path):
    for seconds in (60, 2.5):
        more = {"clip": 0, "hidden_seconds": seconds}
        write_sweep(tmp_path, [Line("", "reference", scores={"recall": 1})], [f"{seconds}"], compares=False, more=more)
    assert "whose shapes stay hidden for 2.5 s or 60 s." in latex([section_of(tmp_path)])


def test_a_users_own_summary_in_an_old_folder_is_kept(tmp_path, capsys):
    write_sweep(tmp_path, LINES[:1], ["a"])
    (tmp_path / "sweep.json").write_text('{"format": "magiflow.sweep", "version": 1}')
    (tmp_path / "summary.tex").write_text("mine")
    assert main(["report", str(tmp_path)]) == 2
    assert "holds summary.tex, which no sweep wrote" in capsys.readouterr().err
    assert (tmp_path / "summary.tex").read_text() == "mine"


def test_only_the_setting_that_restyles_a_clip_has_the_length_in_its_command(tmp_path, no_plots):
    folder = Folder(
        write_sweep(tmp_path, [LINES[0], Line("strength=0.5")], ["a"], more={"files": {"video": "clip.mp4"}})
    )
    continuing, restyling = folder.entries()
    folder.amend(restyling["id"], config=restyling["config"] | {"strength": 0.5, "num_frames": 48})
    assert main(["report", str(tmp_path)]) == 0
    soup = BeautifulSoup((tmp_path / "report.html").read_text("utf-8"), "html.parser")
    ((_, case),) = json.loads(soup.script.string)["cases"]
    commands = [case["videos"][entry["id"]].get("command", case["command"]) for entry in (continuing, restyling)]
    assert commands == [f"magiflow generate a --video clip.mp4 {rest}" for rest in ("seed=0", "num_frames=48 seed=0")]
