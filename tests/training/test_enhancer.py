import jax
import numpy as np
import pytest

import tecajax
from tecajax.cli.main import main
from tecajax.data import augmentations
from tecajax.data.corruptions import Corruptor
from tecajax.models.normalization import Normalization
from tecajax.training.pairs import TrainingPairSampler
from tests import toy
from tests.files import read_demo_examples, save_image


def run_training(directory, flags, count=64):
    for index, (image, _) in enumerate(read_demo_examples(count)):
        save_image(directory / "clean" / f"{index}.png", image)
    path_flags = [f"--data-dir={directory / 'clean'}", f"--output={directory / 'out'}"]
    main(["train-enhancer", "--model=demo", "--batch-size=8", *flags.split(), *path_flags])
    return tecajax.load_enhancer(directory / "out")


def compute_error_ratio(enhancer, augment, statistics="stored"):
    """Returns the partner's logit error after enhancement over that before, on held-out images."""
    clean = np.stack([image for image, _ in read_demo_examples(128)[64:]])
    augmented = np.stack([augment(image) for image in clean])
    partner, normalization = tecajax.load_classifier("demo"), Normalization(statistics)
    logits = jax.jit(lambda pixels: partner.apply(pixels, normalization).output)
    restored = jax.jit(
        lambda x: enhancer.update_stream_statistics(x).apply(x, normalization).output
    )(augmented)
    before, after = (np.abs(logits(x) - logits(clean / 255)).mean() for x in (augmented, restored))
    return after / before


def test_urie_reduces_the_logit_error_in_both_training_stages(tmp_path):
    flags = "--architecture=urie --width=8 --steps=80 --lr=0.01 --augmentations=noise2net"
    last, rng = run_training(tmp_path, f"{flags} --stream-steps=40", 32), np.random.default_rng(0)
    first = tecajax.load_enhancer(tmp_path / "out" / "first-stage")
    for enhancer in (first, last):
        assert enhancer.metadata.blind is True
        assert (
            compute_error_ratio(enhancer, lambda image: augmentations.apply_noise2net(rng, image))
            < 0.8
        )

    def apply_fixed_shift(image):
        return augmentations.apply_noise2net(np.random.default_rng(0), image)

    before, after = (
        compute_error_ratio(each, apply_fixed_shift, "batch") for each in (first, last)
    )
    assert after < min(before, 1)
    toy.assert_close(last.batch_stats, first.batch_stats, atol=0)


def test_default_enhancer_restores_contrast_without_training_on_it(tmp_path):
    enhancer = run_training(tmp_path, "--width=4 --steps=10")
    assert enhancer.metadata.blind is True
    assert np.abs(enhancer.params["unet"]["head"]["kernel"]).max() > 0

    def reduce_contrast(image):
        return Corruptor("cifar")(image, "contrast", 5) / np.float32(255)

    assert compute_error_ratio(enhancer, reduce_contrast) < 0.4


def test_general_enhancer_fits_its_filter_and_is_not_blind(tmp_path):
    flags = "--architecture=general --width=4 --steps=3 --filter-pairs=510 --augmentations=prime"
    enhancer = run_training(tmp_path, flags)
    assert enhancer.metadata.blind is False
    assert np.abs(enhancer.params["unet"]["head"]["kernel"]).max() > 0
    clean = np.stack([image for image, _ in read_demo_examples(72)[64:]])
    blurred = np.stack([Corruptor("cifar")(image, "defocus_blur", 5) for image in clean])
    before, after = (np.std(x - clean / 255) for x in (blurred / 255, enhancer(blurred)))
    assert after < 0.9 * before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--filter-pairs=500", "drop --filter-pairs"),
        ("--architecture=general --width=4 --filter-pairs=5", "128 or more"),
        ("--architecture=general --width=4 --filter-pairs=1000000000", "free memory"),
        ("--stream-steps=5", "drop --stream-steps"),
        ("--architecture=urie --width=2 --stream-steps=5 --batch-size=3", "to 4 or more"),
    ],
)
def test_invalid_stage_settings_are_rejected_before_any_output(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_training(tmp_path, flags, 8)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_too_few_images_error_gives_the_minimum_count(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run_training(tmp_path, "", 63)
    assert "63 images that are not blank, and an enhancer needs 64" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "blind"), [("prime", True), ("corruptions", False), ("elastic_transform", False)]
)
def test_pair_crops_are_spatially_aligned(name, blind):
    sampler = TrainingPairSampler([name], size=96, crop=40, zoom=1.4, aligned=True)
    photo = np.kron(np.random.default_rng(0).integers(256, size=(9, 12, 1)), np.ones((12, 12, 3)))
    pairs = [sampler(np.random.default_rng(seed), np.uint8(photo), 0) for seed in range(20)]
    assert sampler.is_blind == blind
    assert {part.shape for pair in pairs for part in pair} == {(40, 40, 3)}
    assert np.median([np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in pairs]) > 0.8
