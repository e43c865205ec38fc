"""Access to the Hugging Face Hub for tests."""

import huggingface_hub
import pytest


def require_hub_model(name, monkeypatch):
    """Return `name`, or skip the test if that model cannot be downloaded."""
    # A mirror may set an HF_HUB_ETAG_TIMEOUT of years, which overflows in the Hub's HTTP client.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 300)
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"requires {name} from the Hugging Face Hub: {error}")
    return name
