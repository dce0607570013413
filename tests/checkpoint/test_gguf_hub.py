"""Choosing among the GGUF files of a repository or a folder."""

import shutil

import huggingface_hub
import pytest
from gguf_support import TEMPLATE, byte_level_tokenizer, quantized, rewritten, saved, tiny_model
from huggingface_hub.utils import filter_repo_objects

import kbit
from kbit.checkpoint.gguf.choice import choose

PARTS = [f"Q8_0/m-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
NAMES = [*(f"m-{kind}.gguf" for kind in ("Q6_K", "Q6_K_L", "BF16", "f16", "UD-Q4_K_XL")), *PARTS]
NAMES += ["m.Q4_0.gguf", "m-Q4_0_4_4.gguf", "m-IQ4_XS-imat.gguf", "mmproj-f16.gguf", "README.md"]


@pytest.mark.parametrize(
    ("choice", "files"),
    [
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("q4_0", ["m.Q4_0.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("IQ4_XS", ["m-IQ4_XS-imat.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[0], PARTS),
    ],
)
def test_a_choice_is_a_type_or_a_name(choice, files):
    assert choose(NAMES, choice, "org/m") == files


class Hub:
    """One repository, and the cache that its files are downloaded to."""

    def __init__(self, folder):
        self.repository, self.cache, self.is_online = folder / "repository", folder / "cache", True
        self.repository.mkdir()

    def list_repo_files(self, name, revision=None):
        if not self.is_online:
            raise huggingface_hub.errors.OfflineModeIsEnabled("offline")
        return self._files(self.repository)

    def snapshot_download(self, name, revision=None, local_files_only=False, **patterns):
        names = self._files(self.repository) if self.is_online and not local_files_only else []
        for each in filter_repo_objects(names, **patterns):
            (self.cache / each).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.repository / each, self.cache / each)
        return str(self.cache)

    def downloaded(self):
        return self._files(self.cache)

    def _files(self, folder):
        return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in "list_repo_files", "snapshot_download":
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    saved(quantized(tiny_model(), "q4_0"), hub.repository, name="m-Q4_0.gguf")
    return hub


def test_only_the_chosen_files_are_downloaded(hub, tmp_path):
    (hub.repository / "Q8_0").mkdir()
    whole = saved(quantized(tiny_model(), "q8_0"), tmp_path)
    rewritten(whole, hub.repository / "Q8_0/m-Q8_0.gguf", split_max_tensors=12)
    for source in "org/m-GGUF", str(hub.repository):
        with pytest.raises(ValueError, match=rf"{source}:Q8_0, from {PARTS[0]}, m-Q4_0\.gguf"):
            kbit.load(source)
        with pytest.raises(FileNotFoundError, match=r"no GGUF file for Q5_0; it has .*m-Q4_0"):
            kbit.load(f"{source}:Q5_0")
    assert hub.downloaded() == []
    assert kbit.load("org/m-GGUF:Q8_0").lm_head.format.name == "q8_0"
    assert kbit.load_tokenizer("org/m-GGUF:Q8_0").chat_template == TEMPLATE
    assert hub.downloaded() == PARTS
    assert kbit.load(f"{hub.repository}:Q4_0").lm_head.format.name == "q4_0"


def test_a_lone_file_needs_no_choice_and_opens_offline_afterwards(hub):
    hub.is_online = False
    with pytest.raises(FileNotFoundError, match="could not be downloaded"):
        kbit.load("org/m-GGUF:Q4_0")
    hub.is_online = True
    assert kbit.load("org/m-GGUF").lm_head.format.name == "q4_0"
    hub.is_online = False
    assert kbit.load("org/m-GGUF:Q4_0").lm_head.format.name == "q4_0"
    with pytest.raises(FileNotFoundError, match="could not be downloaded"):
        kbit.load("org/m-GGUF:Q8_0")
    with pytest.raises(FileNotFoundError, match=r"mistyped\.gguf does not exist"):
        kbit.load("mistyped.gguf")


def test_safetensors_come_first_and_a_tokenizer_needs_no_weights(hub):
    kbit.save(tiny_model(), hub.repository, tokenizer=byte_level_tokenizer())
    assert kbit.load_tokenizer("org/m").chat_template == TEMPLATE
    assert "model.safetensors" not in hub.downloaded()
    assert not hasattr(kbit.load("org/m").lm_head, "format")
    assert "m-Q4_0.gguf" not in hub.downloaded()
