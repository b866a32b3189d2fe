"""Pretrained weights, and the backbones that take them."""

import urllib.error

import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from augment import normalise
from errors import UserError
from reid_model import Spec
from weights import pretrained_extractor

RESNET18 = Spec("resnet18", (64, 32), "classification")


def headless(name):
    net = torchvision.models.get_model(name).eval()
    state = dict(net.state_dict())
    net.fc = net.heads = torch.nn.Identity()
    return net, state


def from_hub(name):
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


@pytest.mark.parametrize("form", ["plain.pth", "wrapped.pth", "plain.safetensors", "imagenet"])
def test_a_resnet_gives_torchvisions_features(form, tmp_path, monkeypatch):
    (net, state), x, asked = headless("resnet18"), torch.randn(2, 3, 64, 32), []
    if form == "wrapped.pth":
        state = {"state_dict": {f"module.{key}": value for key, value in state.items() if "tracked" not in key}}
    (save_file if "safetensors" in form else torch.save)(state, tmp_path / form)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda self, **_: asked.append(self) or state)
    extractor = pretrained_extractor(RESNET18, form if form == "imagenet" else str(tmp_path / form))
    assert_close(extractor.eval()(x), net(x), atol=1e-4, rtol=1e-4)
    assert asked == [torchvision.models.ResNet18_Weights.IMAGENET1K_V1] * (form == "imagenet")


def test_resnet50_from_hugging_face_with_last_stride_one():
    expected = load_file(from_hub("timm/resnet50.a1_in1k"))["layer4.2.conv3.weight"]
    extractor = pretrained_extractor(Spec(), "timm/resnet50.a1_in1k").eval()
    assert torch.equal(extractor.stages[3].layer4[2].conv3.weight, expected)
    assert extractor.maps(torch.randn(1, 3, 256, 128)).shape == (1, 2048, 16, 8)


def test_a_vit_gives_torchvisions_features_and_fits_the_papers_size(tmp_path):
    (net, state), x = headless("vit_b_16"), torch.randn(1, 3, 224, 224)
    torch.save(state, tmp_path / "vit.pth")
    with torch.no_grad():
        extractor = pretrained_extractor(
            Spec("vit", (224, 224), "classification", vit_stride=16), str(tmp_path / "vit.pth")
        )
        assert_close(extractor.eval()(x), net(x), atol=1e-4, rtol=1e-4)
        extractor = pretrained_extractor(Spec("vit"), str(tmp_path / "vit.pth")).eval()
        assert extractor.stages[0].patches.pos_embedding.shape == (1, 1 + 21 * 10, 768)
        assert extractor(torch.randn(1, 3, 256, 128)).shape == (1, 768)


def test_googles_vit_gives_the_features_of_transformers():
    transformers = pytest.importorskip("transformers")
    name, pixels = "google/vit-base-patch16-224", torch.rand(1, 3, 224, 224)
    from_hub(name)
    theirs = transformers.ViTModel.from_pretrained(name, add_pooling_layer=False).eval()
    ours = pretrained_extractor(Spec("vit", (224, 224), "classification", vit_stride=16), name).eval()
    with torch.no_grad():
        assert_close(ours(normalise(pixels)), theirs(2 * pixels - 1).last_hidden_state[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("other", ["resnet34", "squeezenet1_1", "one layer short"])
def test_weights_that_do_not_fit_are_refused(other, tmp_path):
    state = headless("resnet18" if " " in other else other)[1]
    state.pop("layer3.1.bn1.running_var" if " " in other else "", None)
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"do not fit.*--weights"):
        pretrained_extractor(RESNET18, str(tmp_path / "w.pth"))


@pytest.mark.parametrize("source", ["imagenet", "someone/model", "text.pth"])
def test_weights_that_cannot_be_had_stop_the_run(source, tmp_path, monkeypatch):
    def offline(*_, **__):
        raise urllib.error.URLError("offline")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", offline)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.pth").write_text("not weights")
    with pytest.raises(UserError, match=r"could not be.*timm/resnet18.*'none'"):
        pretrained_extractor(RESNET18, source)
