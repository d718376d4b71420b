"""A real model that was trained to call tools, for slow tests. Import the `granite` fixture, or call `convert`."""

import os
from pathlib import Path

import pytest

NAME = "ibm-granite/granite-4.0-350m"


def original():
    from kodkod.hub.cache import fetch_model
    from kodkod.hub.repository import Repository

    return fetch_model(Repository(NAME))


def convert(folder):
    """Plain rounding to 6.5 bits, which takes seconds and keeps the model's skill with tools."""
    from kodkod.quantize.exl2.fast import convert_fast

    convert_fast(original(), folder, 6.5, 8)
    return folder


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """The quantized model's folder. KODKOD_GRANITE may name one that `convert` has made before."""
    made = os.environ.get("KODKOD_GRANITE")
    return Path(made) if made else convert(tmp_path_factory.mktemp("models") / "granite")
