import random
import re
from pathlib import Path

import pytest

from resnet_jax.config import Config, check, override, settings
from resnet_jax.errors import InputError
from resnet_jax.recipes import load_recipe, recipe_names
from tests.datasets import write


def test_tiny_is_the_stated_recipe():
    tiny = settings(load_recipe("tiny"))
    stated = {"batch_size": 32, "epochs": 50, "optimizer.lr": 0.01, "precision": "tf32"}
    stated |= {"data.image_size": 64, "model.stem": "imagenet", "data.flip": True}
    assert stated.items() <= tiny.items()


@pytest.mark.parametrize("name", recipe_names())
def test_every_setting_survives_being_typed_out(name):
    config = load_recipe(name)
    typed = {key: str(value) for key, value in settings(config).items() if value is not None}
    assert config.name == name
    assert settings(override(Config(), typed)) == settings(config)


def test_any_text_is_accepted_as_the_right_type_or_refused_by_name():
    rng, defaults = random.Random(0), settings(Config())
    for _ in range(3000):
        key = rng.choice(list(defaults))
        pieces = ["1", "0", "-", ".", "e", "9", "nan", "inf", " ", "true", "none", "é", "auto", "²"]
        text = "".join(rng.choices(pieces, k=rng.randrange(4)))
        try:
            check(config := override(Config(), {key: text}))
        except InputError as error:
            outcome = key in str(error)
        else:
            outcome = defaults[key] is None or type(settings(config)[key]) is type(defaults[key])
        assert outcome, (key, text)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Config(batchsize=4)", "line 3: There is no setting 'batchsize'. Did you mean batch_size"),
        ("Config(epochs=2.5)", "epochs is 2.5, but must be a whole number"),
        ("Config(epochs=True)", "must be a whole number"),
        ("Config(model='resnet18')", "model must be a ModelConfig"),
        ("{'epochs': 1}", "must define get_config"),
        ("1 / 0", "line 3: ZeroDivisionError"),
        ("Config(", "SyntaxError"),
    ],
)
def test_a_faulty_recipe_is_explained(tmp_path, body, message):
    source = f"from resnet_jax.config import Config\ndef get_config():\n    return {body}\n"
    with pytest.raises(InputError, match=f"mine.py.*{message}"):
        load_recipe(write(tmp_path / "mine.py", source))


@pytest.mark.parametrize(
    ("recipe", "changes", "size", "classes"),
    [
        ("imagenet", {"model.name": "inception3"}, 299, 1000),
        ("imagenet", {"data.image_size": 224, "model.name": "inception3"}, 224, 1000),
        ("imagenet", {"model.name": "ssd300"}, 300, 91),
        ("tiny", {"model.name": "alexnet"}, 64, 200),
        ("tiny", {"model.name": "ssd300"}, 300, 200),
    ],
)
def test_a_network_brings_its_own_size_unless_one_was_chosen(recipe, changes, size, classes):
    data = override(load_recipe(recipe), changes).data
    assert (data.image_size, data.synthetic_classes) == (size, classes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model.name": "alexnet", "data.image_size": 62},
            "is 62, but alexnet needs 63 px or more",
        ),
        ({"model.name": "ssd300", "data.image_size": 512}, r"needs 300 px\. "),
        ({"model.name": "ssd300", "augment.mixup": 1}, "for classifiers"),
        ({"model.name": "vgg16", "model.width": 6}, "multiple of 4"),
    ],
)
def test_settings_that_a_network_cannot_take_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        check(override(Config(), changes))


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[1] / "docs" / "training.md").read_text()
    keys = " ".join(re.findall(r"^\| (.*?) \|", page, re.M))
    assert set(settings(Config())) <= set(re.findall(r"`([\w.]+)`", keys))


def test_convnexts_weights_bring_their_learning_rate_unless_one_is_given():
    def rate(**more):
        changes = {"model.weights": "hf:timm/convnext_tiny.fb_in1k"} | more
        return override(load_recipe("finetune"), changes).optimizer.lr

    assert rate() == 2e-4
    assert rate(**{"optimizer.lr": 1e-3}) == rate(**{"model.freeze_backbone": True}) == 1e-3
    assert rate(**{"model.weights": "hf:timm/resnet18.a1_in1k"}) == 1e-3
