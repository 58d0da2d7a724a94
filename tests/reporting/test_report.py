import csv
import html.parser
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tecajax.cli.main import main
from tecajax.data.corruptions import STANDARD
from tecajax.reporting import plots
from tests.files import read_prediction_rows

STORED_RESULTS = Path(__file__).parents[1] / "stored/results-1"
SPECIAL_NAME = '=<b>a|b</b> $\\x{_%$ "&'


@pytest.fixture(scope="module")
def finished_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    flags = "--samples=24 --batch-size=16 --method=bn_adapt,input_adapt,source"
    main(["ctta", *flags.split(), f"--output={directory}/plain"])
    main(["ctta", *flags.split(), "--method=bn_adapt", "--teca", f"--output={directory}/teca"])
    return directory


@pytest.fixture
def edit_results(finished_results):
    """Copies `plain` and `teca` to the working directory. Returns a function to edit their runs."""
    shutil.copytree(finished_results, ".", dirs_exist_ok=True)

    def edit_runs(change, directories=("plain", "teca")):
        for path in (Path(directory, "results.json") for directory in directories):
            stored = json.loads(path.read_text())
            for run in stored["runs"]:
                change(run)
            path.write_text(json.dumps(stored))

    return edit_runs


@pytest.fixture
def disable_plots(monkeypatch):
    monkeypatch.setattr(plots, "plot_over_time", lambda section: ())
    monkeypatch.setattr(plots, "plot_trade_offs", lambda section: None)


def read_table(name):
    with Path("report", f"table-{name}.csv").open(newline="", encoding="utf-8") as file:
        return {row["Method"]: row for row in csv.DictReader(file)}


def set_paper_protocol(run):
    run["settings"] |= {"dataset": "imagenet_c", "preprocess": "paper"}
    run["settings"] |= {"samples": 5000, "batch_size": 64}
    run["data"] = {"corruptions": "published", "images": "the same"}
    run["classifier"]["name"] = "resnet50"


def test_gain_standard_error_matches_bootstrap_over_images(edit_results, disable_plots):
    main(["report", "plain", "teca"])

    def read_errors(directory):
        run = json.loads(Path(directory, "results.json").read_text())["runs"][0]
        rows = read_prediction_rows(run, directory)
        return 100.0 * np.reshape([row["label"] != row["prediction"] for row in rows], (15, 24))

    gains = (read_errors("plain") - read_errors("teca")).mean(0)
    resampled = np.random.default_rng(0).choice(gains, (40_000, 24)).mean(1)
    row = read_table("1-summary")["BN Adapt+TECA"]
    assert float(row["Gain from the enhancer"]) == pytest.approx(gains.mean(), abs=1e-4)
    error = float(row["Gain from the enhancer: standard error"])
    assert error == pytest.approx(resampled.std(), rel=0.02)
    assert list(read_table("1-details")["Source"])[1:] == [*STANDARD, "Mean"]
    assert "The paper's" not in row
    assert "not the published ImageNet-C" in Path("report/report.md").read_text(encoding="utf-8")


def test_published_results_require_the_paper_protocol(edit_results, disable_plots, capsys):
    edit_results(set_paper_protocol)
    main(["report", "plain", "teca"])
    row = read_table("1-summary")["BN Adapt+TECA"]
    assert (float(row["The paper's"]), float(row["The paper's gain"])) == (69.60, 2.47)
    assert float(read_table("1-details")["Source, the paper's"]["fog"]) == 77.26

    edit_results(lambda run: run["enhancer"].update(blind=False), ["teca"])
    main(["report", "plain", "teca"])
    assert read_table("1-summary")["BN Adapt+TECA"]["The paper's"] == ""
    assert "its enhancer is not known to be blind" in capsys.readouterr().out

    edit_results(lambda run: run["settings"].update(preprocess="native"))
    main(["report", "plain", "teca"])
    assert "The paper's" not in read_table("1-summary")["Source"]
    assert "preprocess is native, not paper" in capsys.readouterr().out


def test_different_protocols_are_reported_and_not_compared(edit_results, disable_plots, capsys):
    edit_results(lambda run: run["settings"].update(batch_size=8), ["teca"])
    main(["report", "plain", "teca"])
    assert "Protocol 2 differs from protocol 1 in: batch_size." in capsys.readouterr().out
    assert "Gain from the enhancer" not in read_table("2-summary")["BN Adapt+TECA"]
    main(["report", "plain", "plain/", "--output=report"])
    assert len(read_table("1-summary")) == 3 and not list(Path("report").glob("table-2*"))


def test_seeds_are_averaged_and_gains_are_paired_by_seed(run_benchmark, capsys):
    flags = "ctta --samples=16 --batch-size=16 --corruptions=fog,snow --method=source,bn_adapt"
    errors = []
    for seed in range(3):
        runs = run_benchmark(f"{flags} --seed={seed}", f"plain{seed}")
        runs += run_benchmark(f"{flags} --seed={seed} --method=bn_adapt --teca", f"teca{seed}")
        errors.append([run["mean_error"] for run in runs])
    source, plain, teca = np.transpose(errors)
    capsys.readouterr()
    main(["report", "teca2", "teca1", "teca0", "plain0", "plain1", "plain2"])
    summary = read_table("1-summary")
    assert list(summary) == ["BN Adapt+TECA", "Source", "BN Adapt"]
    for method, column, values in [
        ("Source", "Error %", source),
        ("BN Adapt+TECA", "Gain from the enhancer", plain - teca),
    ]:
        actual = [float(summary[method][column + part]) for part in ("", ": standard deviation")]
        assert actual == pytest.approx([values.mean(), values.std(ddof=1)], abs=1e-4)
        assert actual[1] > 0
    printed = capsys.readouterr().out
    assert f"{source.mean():.2f} ± {source.std(ddof=1):.2f}" in printed
    assert "seeds 0, 1, 2" in printed and "lack some" not in printed
    assert float(read_table("1-details")["Source"]["Mean"]) == pytest.approx(source.mean(), 1e-4)
    assert float(read_table("1-seeds")["BN Adapt"]["Seed 1"]) == pytest.approx(plain[1], 1e-4)
    assert not list(Path("report").glob("table-2*"))


def test_seeds_of_other_data_are_not_averaged(edit_results, disable_plots, capsys):
    edit_results(lambda run: run["settings"].update(seed=1), ["teca"])
    edit_results(lambda run: run["data"].update(images="another order"), ["teca"])
    main(["report", "plain", "teca"])
    row = read_table("1-summary")["BN Adapt+TECA"]
    assert row["Seeds"] == "1" and row["Gain from the enhancer"] == ""
    assert "Some rows lack some of the seeds" in capsys.readouterr().out
    edit_results(lambda run: run["settings"].update(data_dir="other"), ["teca"])
    main(["report", "plain", "teca"])
    assert list(read_table("2-summary")) == ["BN Adapt+TECA"]


def test_latex_has_labels_and_marks_the_lowest_error(edit_results, disable_plots):
    main(["report", "plain", "teca"])
    summary = read_table("1-summary")
    assert list(summary) == ["BN Adapt+TECA", "BN Adapt", "Input Adapt", "Source"]
    lowest = min(float(row["Error %"]) for row in summary.values())
    first, second, _ = Path("report/report.tex").read_text("utf-8").split(r"\end{table}")
    assert re.findall(r"\\mathbf\{(.*?)\}", first) == [f"{lowest:.2f}"]
    assert r"\label{tab:tecajax-1-summary}" in first and r"\label{tab:tecajax-1-details}" in second
    assert f"**{lowest:.2f} ± " in Path("report/report.md").read_text("utf-8")


def test_tttflow_supplement_is_shown_for_its_protocol(edit_results, disable_plots, capsys):
    def set_supplement_protocol(run):
        run["settings"] |= {"dataset": "cifar10_c", "task": "episodic", "severity": 4}
        run["settings"] |= {"samples": 10_000, "batch_size": 128}
        run["classifier"]["recipe"] = {"architecture": "resnet50"}

    edit_results(set_supplement_protocol)
    main(["report", "plain", "--output=report"])
    row = read_table("1-summary")["Source"]
    assert (float(row["The paper's"]), row["Paper's table"]) == (28.85, "3")
    assert float(read_table("1-details")["Source, the paper's"]["fog"]) == 18.82
    assert "the supplement does not have this method" in capsys.readouterr().out
    edit_results(lambda run: run["settings"].update(samples=9))
    main(["report", "plain", "--output=report"])
    assert "The paper's" not in read_table("1-summary")["Source"]
    assert "TTTFlow supplement: samples is 9, not 10000" in capsys.readouterr().out


def test_names_are_escaped_and_html_is_self_contained(edit_results):
    def rename_models(run):
        run["classifier"] |= {"name": SPECIAL_NAME, "sha256": "other"}
        run["enhancer"] |= {"name": SPECIAL_NAME, "sha256": "other"}
        run["method"] = "_module:$\\x{$"  # Not registered, and invalid as Matplotlib's mathtext.
        run["options"]["fbns"] = True
        run["examples"]["rows"][0]["images"][0] = SPECIAL_NAME

    edit_results(rename_models, ["teca"])
    main(["report", "plain", "teca"])
    tags, texts = [], []

    class PageParser(html.parser.HTMLParser):
        handle_data = texts.append

        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

    PageParser().feed(Path("report/report.html").read_text(encoding="utf-8"))
    assert texts.count(SPECIAL_NAME) == 5 and not {"b", "script"} & {tag for tag, _ in tags}
    sources = [attrs[key] for _, attrs in tags for key in ("src", "href") if key in attrs]
    assert len(sources) == 1 + 3 + 2 * 15 * 8 and all(s.startswith("data:") for s in sources)

    assert read_table("1-summary")["_module:$\\x{$+TECA"]["Classifier"] == f"'{SPECIAL_NAME}"
    markdown, latex = (Path(f"report/report.{kind}").read_text("utf-8") for kind in ("md", "tex"))
    assert r'| =\<b\>a\|b\</b\> \$\\x{\_%\$ "\& |' in markdown
    assert r"a\textbar{}b\textless{}/b\textgreater{} \$\textbackslash{}x\{\_\%\$ {" in latex


def test_unfinished_and_damaged_results_are_reported(
    edit_results, disable_plots, get_error_line, capsys
):
    path = Path("plain/results.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"runs": stored["runs"][:1]}))
    main(["report", "plain"])
    assert "plain is unfinished: it has 1 of 3 runs" in capsys.readouterr().out
    assert "another experiment" in get_error_line("report plain --output=teca")

    file = Path("plain", stored["runs"][0]["predictions"])
    file.write_text("\n".join(file.read_text().splitlines()[:-1]))
    assert re.search("predictions-0.* does not agree", get_error_line("report plain"))
    file.unlink()
    assert "Cannot read the predictions" in get_error_line("report plain")
    edit_results(lambda run: run.pop("data"), ["teca"])
    assert "is damaged, at 'data'" in get_error_line("report teca")


def test_report_reads_results_without_entropy_or_examples(capsys):
    main(["report", str(STORED_RESULTS), "--output=report"])
    assert float(read_table("1-summary")["Tent+TECA"]["Error %"]) == pytest.approx(41.6667)
    assert "recorded no entropy" in capsys.readouterr().out
