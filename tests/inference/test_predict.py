import csv
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tecajax
from tecajax.cli.main import main
from tecajax.evaluation import runner
from tests.files import read_demo_examples, save_image

FLAGS = "--model=demo --batch-size=16"
IMAGES = np.stack([image for image, _ in read_demo_examples(160)])


def run_predict(flags="", output="out", command="predict"):
    main(f"{command} photos {FLAGS} {flags} --output={output}".split())
    with Path(output, "predictions.csv").open(newline="", encoding="utf-8") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def write_frames(images):
    for index, image in enumerate(images):
        save_image(Path(f"photos/frame{index}.png"), image)


def test_command_matches_library_in_natural_sort_order():
    write_frames(IMAGES[:40] // 2 + 100)
    rows = run_predict("--set optimizer=nesterov --lr=2.5e-4")
    assert list(rows) == [f"frame{index}.png" for index in range(40)]
    assert list(rows["frame0.png"]) == ["path", "label", "name", "confidence", "status"]
    state, logits = tecajax.init(tecajax.methods.default(), tecajax.load_classifier("demo")), []
    for start in (0, 16, 32):
        state, info = tecajax.adapt_step(
            state, *tecajax.pad_batch(IMAGES[:40][start : start + 16] // 2 + 100, 16)
        )
        logits.extend(np.float64(info.logits[info.valid]))
    assert [int(row["label"]) for row in rows.values()] == np.argmax(logits, 1).tolist()
    confidences = np.exp(logits).max(1) / np.exp(logits).sum(1)
    assert [float(row["confidence"]) for row in rows.values()] == pytest.approx(
        confidences, abs=1e-4
    )
    assert "data:image/png" in Path("out/health.html").read_text()


def test_prediction_is_independent_of_file_format():
    root, grey = Path("photos"), Image.fromarray(IMAGES[0, ..., 0])
    root.mkdir()
    rotated = Image.Exif()
    rotated[0x0112] = 6
    encodings = {
        "rgb.png": (grey.convert("RGB"), "PNG", {}),
        "grey.GIF": (grey, "GIF", {}),
        "alpha.webp": (grey.convert("RGBA"), "WEBP", {"lossless": True}),
        "cmyk.tif": (grey.convert("RGB").convert("CMYK"), "TIFF", {}),
        "deep.png": (Image.fromarray(np.uint16(grey) * 257), "PNG", {}),
        "palette.png": (grey.convert("P"), "PNG", {}),
        "rotated.png": (grey.rotate(90), "PNG", {"exif": rotated}),
        "a png.jpg": (grey, "PNG", {}),
        "no extension": (grey, "PNG", {}),
        "写真 é.png": (grey, "PNG", {}),
        "lossy.JPEG": (grey, "JPEG", {"quality": 100}),
    }
    for name, (image, file_format, options) in encodings.items():
        image.save(root / name, file_format, **options)
    for name in ("._rgb.png", ".hidden.png", "notes.txt"):
        (root / name).write_text("not an image")
    rows = run_predict("--method=source")
    assert rows.keys() == encodings.keys() and len({row["label"] for row in rows.values()}) == 1
    assert len({row["confidence"] for name, row in rows.items() if name != "lossy.JPEG"}) == 1


def test_unreadable_files_get_a_status_and_do_not_affect_other_rows():
    write_frames(IMAGES[:28])  # The invalid files replace the padding of the second batch.
    expected = run_predict(output="expected")
    valid = Path("photos/frame0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + valid[24:29]
    oversized = valid[:12] + header + struct.pack(">I", zlib.crc32(header)) + valid[33:]
    invalid_files = {
        "empty": b"",
        "truncated": valid[:-80],
        "not an image": b"<html>",
        "too large": oversized,
    }
    for reason, content in invalid_files.items():
        Path(f"photos/z {reason}.png").write_bytes(content)
    rows = run_predict()
    for reason in invalid_files:
        row = rows.pop(f"z {reason}.png")
        assert reason in row["status"] and row["label"] == row["confidence"] == ""
    assert rows == expected


def test_names_are_escaped_and_lists_accept_bom_and_crlf():
    for name in ("=1+1.png", "@a.png", "-b.png"):
        save_image(Path("photos", name), IMAGES[0])
    Path("list").write_bytes(b"\xef\xbb\xbf@a.png\r\n\r\n=1+1.png\r\nmissing.png\r\n")
    Path("names").write_bytes(b"\xef\xbb\xbf" + b"".join(b"+<b>%d\r\n\r\n" % n for n in range(10)))
    rows = run_predict("--method=source --image-list=list --class-names=names")
    assert list(rows) == ["'@a.png", "'=1+1.png", "missing.png"]
    assert rows["'@a.png"]["name"] == f"'+<b>{read_demo_examples(1)[0].class_name}"
    assert "No such file" in rows["missing.png"]["status"]
    assert "<b>" not in Path("out/health.html").read_text()


def test_resumed_run_matches_uninterrupted_run(monkeypatch):
    write_frames(IMAGES[:64] // 2 + 100)
    expected, calls, adapt_step = run_predict(output="expected"), [], runner.adapt_step

    def interrupt_every_second_call(*arguments):
        calls.append(None)
        if len(calls) % 2 == 0:
            raise KeyboardInterrupt
        return adapt_step(*arguments)

    monkeypatch.setattr(runner, "adapt_step", interrupt_every_second_call)
    monkeypatch.setattr(runner, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    for _ in range(3):
        with pytest.raises(SystemExit):
            run_predict()
    assert run_predict() == run_predict("--export") == expected and len(calls) == 7


def test_enhance_writes_every_image_and_a_loadable_model():
    write_frames(IMAGES[:14])
    save_image(Path("photos/sub/a.jpg"), IMAGES[0])
    save_image(Path("photos/sub/a.jpg.png"), IMAGES[1])
    flags = "--method=bn_adapt --export"
    rows = run_predict(flags, "photos/out", "enhance")
    assert run_predict(flags, "photos/out", "enhance") == rows
    written = list(Path("photos/out/images").rglob("*.png"))
    assert len(written) == 16 and Image.open(written[0]).size == (32, 32)
    assert (np.asarray(Image.open("photos/out/images/frame0.png")) != IMAGES[0]).any()

    Path("photos/out").rename("adapted")
    for name, row in run_predict("--model=adapted").items():
        assert row["name"] == rows[name]["name"]
        assert float(row["confidence"]) == pytest.approx(float(rows[name]["confidence"]), abs=1e-3)


def test_commands_report_the_index_of_a_collapse(capsys, run_benchmark):
    write_frames(IMAGES)
    run_predict("--method=tent --lr=2")
    assert "collapsed at image" in capsys.readouterr().out
    assert "collapsed at image" in Path("out/health.html").read_text()
    (run,) = run_benchmark(
        "ctta --method=tent --lr=2 --batch-size=16 --samples=160 --corruptions=clean", "scored"
    )
    assert run["collapses"][0]["segment"] == "clean" and run["calibration_error"] > 30
    assert "Tent collapsed at image" in capsys.readouterr().out


def test_invalid_input_is_rejected_before_any_write(get_error_line):
    write_frames(IMAGES[:2])
    Path("empty").mkdir()
    Path("names").write_text("cat\ndog")
    for flags, expected_message in {
        "": "DIRECTORY",
        "nowhere": "no directory nowhere",
        "empty": "holds no images",
        "photos --class-names=names": "2 names",
        "photos --method=tent,eta": "give one",
        "photos --method=eata": "--source-dir",
        "photos --mean=1,2": "one number or three",
        "photos --mean=128": "divide it by 255",
    }.items():
        assert expected_message in get_error_line(f"predict {flags} {FLAGS} --output=out")
    assert "holds input images" in get_error_line(f"enhance photos {FLAGS} --output=.")
    assert not Path("out").exists()


def test_changed_image_is_rejected_on_resume(get_error_line):
    write_frames(IMAGES[:16])
    run_predict("--method=source")
    save_image(Path("photos/frame3.png"), IMAGES[20])
    assert "list of files" in get_error_line(f"predict photos {FLAGS} --method=source --output=out")
    assert json.loads(Path("out/experiment.json").read_text())["version"] == 1


def test_image_listed_twice_gets_two_rows():
    write_frames(IMAGES[:16])
    names = [f"frame{index}.png" for index in (*range(15), 3)]
    Path("list").write_text("\n".join(names))
    run_predict("--method=source --image-list=list")
    lines = Path("out/predictions.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines[1:]] == names
