"""How often a published head labels photos as it does under timm's own transform."""

import argparse
from pathlib import Path

import timm
from PIL import Image

from packlight.images.augment import as_batch
from packlight.images.decoding import scaled_pixels
from packlight.images.listing import images_in
from packlight.networks.backbones import BackboneSpec, as_published, native_input
from packlight.networks.classifier import Preprocess, Standardise

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--backbone", type=BackboneSpec, default=BackboneSpec("resnet18.a1_in1k"))
    options = parser.parse_args()
    network = timm.create_model(options.backbone.name, pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    size, mean, std = native_input(options.backbone, pretrained=True)
    whole, paths = Preprocess(size, size, mean=mean, std=std), images_in(options.photos)
    theirs = [network(transform(Image.open(path).convert("RGB"))[None]).argmax() for path in paths]
    for name, way in {"As published": as_published(options.backbone, whole), "Squeezed": whole}.items():
        inputs = (Standardise(mean, std)(as_batch([scaled_pixels(path, way)], way)) for path in paths)
        same = sum(bool(network(one).argmax() == label) for one, label in zip(inputs, theirs, strict=True))
        print(f"{name}: {same / len(paths):.1%} of {len(paths):,} photos")
