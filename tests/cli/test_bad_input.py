"""Invalid command lines and experiment files."""

import re
from pathlib import Path

import pytest

from tecajax.networks.registry import get_short_names
from tests.files import write_class_directories

CLASSIFIERS, FLOWS = get_short_names("classifier"), get_short_names("flow")
DIRECTORY_FLAGS = "--dataset=folder --data-dir=data --model=demo --method=tent"
PUBLISHED_FLAGS = "--dataset=imagenet_c --data-dir=c --model=demo --method=tent"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("cta", "Did you mean 'ctta'"),
        ("ctta --methd=tent", "Did you mean '--method'"),
        ("ctta --method=tent,eatta", "Did you mean 'eata'"),
        ("ctta --model=resnet5O", "Did you mean 'resnet50'"),
        ("ctta --dataset=imagenet-c", "Did you mean 'imagenet_c'"),
        ("ctta --corruptions=fogg", "Did you mean 'fog'"),
        ("ctta --severity=6", "at most 5"),
        ("ctta --samples=5001", "ask for 5000 or fewer"),
        ("ctta --samples=0", "more than 0"),
        ("ctta --workers=1025", "at most 1024"),
        ("domainbed --seed=-1", "give 0 or more"),
        ("train-flow --model=demo --output=results --noise=-1", "give 0 or more"),
        ("train-flow --model=demo --output=results --couplings=1025", "at most 1024"),
        ("train-enhancer --output=results --crop=8193", "at most 8192"),
        ("ctta --lr=nan", "out of range"),
        ("ctta --lr=1e300", "at most 1e"),
        (f"ctta --seed={10**30}", "at most 9000000000000000000"),
        (f"ctta --batch-size={10**12}", "at most 2147483647"),
        ("ctta --bit-depth=17", "at most 16"),
        ("predict data --model=demo --input-size=100000", "at most 8192"),
        ("corrupt --data-dir=data --size=100000 --output=results", "at most 8192"),
        (f"ctta --method=rdumb --set=reset_every={10**30}", "whole number from 1 to 2147483647"),
        ("ctta --set=entropy_margin=1e300", "a number from 0 to 1e"),
        (f"ctta {DIRECTORY_FLAGS} --output=data", "holds input images"),
        ("ctta --set=entropy_margn=1", "Did you mean 'entropy_margin'"),
        ("ctta --set=entropy_margin=high", "give a number"),
        ("ctta --set=spus=false", "add --teca"),
        ("ctta --enhancer=demo", "add --teca"),
        (f"ctta --teca --enhancer={CLASSIFIERS['demo']}", "is a classifier, not an enhancer"),
        (f"tttflow --model={CLASSIFIERS['demo']}", "tecajax train-flow"),
        (f"tttflow --flow={CLASSIFIERS['demo']}", "is a classifier: give another flow"),
        (f"ctta --teca --enhancer={FLOWS['demo']}", "is a flow: give another enhancer"),
        ("tttflow --method=ttt", "--auxiliary=rotation"),
        ("train-flow --dataset=demo --model=demo --layer=layr2 --output=results", "mean 'layer2'"),
        ("ctta --data-dir=data", "name the data set"),
        ("ctta --frost-dir=data", r"lacks frost1\.png"),
        ("ctta --dataset=imagenet --method=tent", "give --data-dir"),
        ("ctta --dataset=folder --data-dir=data --method=tent", "give --model"),
        (f"ctta {DIRECTORY_FLAGS} --data-dir=nowhere", "no directory nowhere"),
        (f"ctta {DIRECTORY_FLAGS} --image-list=nothing.txt", r"Cannot read nothing\.txt"),
        (f"ctta {DIRECTORY_FLAGS} --method=eata", "give --source-dir, or use --method=eta"),
        (f"ctta {DIRECTORY_FLAGS} --method=eata --source-dir=empty", "holds no images"),
        (
            f"ctta {PUBLISHED_FLAGS} --corruptions=fog,snow",
            "no directory c/snow: add that corruption",
        ),
        (
            f"ctta {PUBLISHED_FLAGS} --corruptions=fog --severity=3",
            "no directory c/fog/3: add that sev",
        ),
        (f"ctta {PUBLISHED_FLAGS} --corruptions=fog", "lacks 5000 of the 5000 .* --image-list"),
        ("ctta --config=typo.toml", "'batchsize'. Did you mean 'batch_size'"),
        ("ctta --config=broken.toml", "is not TOML.*line 1"),
        ("ctta --config=string.toml", "teca cannot be 'no'"),
        ("ctta --config=number.toml", "samples"),
        ("ctta --config=empty.toml", "holds no settings"),
        ("ctta --config=run-typo.toml", r"\[\[runs\]\] 2: 'tecca'. Did you mean 'teca'"),
        ("ctta --config=run-option.toml", "option for these methods 'views'"),
        ("ctta --config=run-table.toml", r"each under a line \[\[runs\]\]"),
        ("ctta --config=run-name.toml", "'run'. Did you mean 'runs'"),
        ("ctta --task=ptta", "Unknown task"),
        ("ctta --task=gradual --severity=3", "drop --severity"),
        ("ctta --task=diverse --corruptions=fog,spatter", "have no spatter"),
        ("ctta --method=source,cotta --set=ema_decay=2", "ema_decay=2.0 is not valid"),
        ("ctta --method=cotta --set=views=2.5", "whole number"),
        ("ptta --concentration=0", "more than 0"),
        ("domainbed", "give --data-dir"),
        ("domainbed --dataset=PACS --data-dir=data", "Did you mean 'pacs'"),
        ("report", "DIRECTORY"),
        ("report data", r"data has no results\.json"),
        ("ctta --output=", "has no value"),
        ("ctta --samples=many", "samples"),
        ("corrupt --data-dir=data", "--output"),
        ("train-enhancer --dataset=cifar10 --data-dir=data --output=results", "give --model"),
        ("corrupt --data-dir=data --output=data/out", "inside data"),
        ("corrupt --data-dir=data --output=c", "c/fog exists"),
        ("train-classifier --data-dir=data/9 --output=results", "outside any class directory"),
    ],
)
def test_bad_input_fails_with_one_line_before_writing_output(
    command, message, get_error_line, tmp_path
):
    write_class_directories(tmp_path / "data", 4)
    write_class_directories(tmp_path / "c/fog/5", 4)
    Path("empty").mkdir()
    configs = {"typo": "batchsize = 3", "broken": "method: tent", "string": 'teca = "no"'}
    configs |= {
        "run-typo": "[[runs]]\n[[runs]]\ntecca = true",
        "run-option": '[[runs]]\nmethod = "cotta"\n[[runs]]\nset = { views = 2 }',
        "run-table": "[runs]\nteca = true",
        "run-name": "[[run]]\nteca = true",
    }
    for name, text in {**configs, "empty": "", "number": 'samples = "many"'}.items():
        Path(f"{name}.toml").write_text(text)
    assert re.search(message, get_error_line(command))
    assert not Path("results").exists()
