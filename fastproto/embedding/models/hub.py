"""Looking for a model's files, in a folder or on the Hugging Face Hub."""

import os
from pathlib import Path


def has_file(source: str, name: str) -> bool:
    from huggingface_hub import errors, hf_hub_download

    if os.path.exists(source):
        return Path(source, name).is_file()
    try:
        hf_hub_download(source, name)
    except errors.EntryNotFoundError:
        return False
    except errors.HFValidationError:
        raise not_found(source, "there is no such folder") from None
    except errors.HfHubHTTPError as error:
        raise not_found(source, f"the Hub answered {error.response.status_code}") from None
    return True


def not_found(source: str, reason: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"the model {source} was not found: {reason}. Give a folder from save_pretrained, or a "
        "Hugging Face name with its owner, such as sentence-transformers/all-MiniLM-L6-v2"
    )
