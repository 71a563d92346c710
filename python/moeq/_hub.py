"""Models on the Hugging Face Hub: their headers first, and their weights only if those pass."""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path, PurePosixPath
from typing import Any, Self

from moeq import _core

_FILES = [
    "*.safetensors",
    "*.json",
    "adapter_model.bin",  # So that it is refused, as in a local folder.
    "*.txt",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "*.md",
    "*.py",
    "tokenizer*",
    "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "[Nn][Oo][Tt][Ii][Cc][Ee]*",
    "COPYING*",
    "*_POLICY*",
]
# The same weights once more, in other layouts.
_DUPLICATES = ["consolidated*", "*/*.safetensors", "original/*", "onnx/*"]
# Without these, if the repository has them, a snapshot is another model or none.
_ESSENTIALS = [
    "config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
]
_SETTINGS = ["*config.json", "quant_cfg.json", "model.safetensors.index.json"]
_REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Place:
    """Where a checkpoint is found, in the words of `from_pretrained`."""

    revision: str | None = None
    subfolder: str | None = None
    cache_dir: str | Path | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False
    force_download: bool = False

    def __post_init__(self) -> None:
        if self.inner.is_absolute() or ".." in self.inner.parts:
            raise _core.Error(f"subfolder: found {self.subfolder!r}, expected a folder within")
        # The HTTP library would quote it in its complaint.
        if isinstance(self.token, str) and not (self.token.isascii() and self.token.isprintable()):
            raise _core.Error("token: found a line break or another stray character, expected none")

    @classmethod
    def take_from(cls, arguments: dict[str, Any]) -> Self:
        """Removes its own from these keyword arguments."""
        own = arguments.keys() & {each.name for each in fields(cls)}
        return cls(**{name: arguments.pop(name) for name in own})

    @property
    def inner(self) -> PurePosixPath:
        return PurePosixPath(self.subfolder or "")

    def patterns(self, names: list[str]) -> list[str]:
        return [str(PurePosixPath(escape(str(self.inner))) / name) for name in names]


class UnreachableError(Exception):
    """The Hub did not give what it was asked for. The message has its advice."""


@contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The library passes on those of its HTTP client, too.
        reason = " ".join(str(error).split())
        raise UnreachableError(f"could not get it from the Hub: {reason}") from error


def cached(name: str, place: Place) -> Path | None:
    """transformers caches only the files that it reads, which is enough to run the model."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    where: dict[str, Any] = {"revision": place.revision, "cache_dir": place.cache_dir}
    with suppress(OSError, ValueError):
        if isinstance(try_to_load_from_cache(name, str(place.inner / "config.json"), **where), str):
            snapshot = snapshot_download(
                name, allow_patterns=place.patterns(_ESSENTIALS), local_files_only=True, **where
            )
            if any((folder := Path(snapshot) / place.inner).glob("*.safetensors")):
                return folder
    return None


def download(name: str, place: Place) -> Path:
    from huggingface_hub import snapshot_download

    with _asking():
        snapshot = snapshot_download(
            name,
            allow_patterns=place.patterns(_FILES),
            ignore_patterns=place.patterns(_DUPLICATES),
            revision=place.revision,
            cache_dir=place.cache_dir,
            token=place.token,
            local_files_only=place.local_files_only,
            force_download=place.force_download,
        )
    return Path(snapshot) / place.inner


class Listing:
    """The files of a model at one commit. Asking by the commit leaves the cache's branches be."""

    def __init__(self, name: str, place: Place) -> None:
        from huggingface_hub import HfApi

        if place.local_files_only:
            raise UnreachableError("did not ask the Hub, since only local files are wanted")
        self._name, self._place, self._api = name, place, HfApi(token=place.token)
        with _asking():
            info = self._api.model_info(name, revision=place.revision)
        paths = (PurePosixPath(file.rfilename) for file in info.siblings or ())
        self._commit = info.sha
        self._files = [
            path.name
            for path in paths
            if path.parent == place.inner and not _matches(path.name, _DUPLICATES)
        ]

    def has_all_weights_cached(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        found = [
            try_to_load_from_cache(
                self._name, self._path(file), self._place.cache_dir, self._commit
            )
            for file in self._files
            if file.endswith(".safetensors")
        ]
        return bool(found) and all(isinstance(path, str) for path in found)

    def write_headers(self, folder: Path) -> None:
        """Makes it a checkpoint that the core can open, but read no value of."""
        (folder / _core.HEADERS_ONLY_FILE).touch()
        with _asking(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(self._write, (folder / file for file in self._files)))

    def _path(self, file: str) -> str:
        return str(self._place.inner / file)

    def _write(self, target: Path) -> None:
        file = self._name, self._path(target.name)
        if _matches(target.name, _SETTINGS):
            cache = self._place.cache_dir
            path = self._api.hf_hub_download(*file, revision=self._commit, cache_dir=cache)
            shutil.copyfile(path, target)
        elif target.name.startswith("adapter_model."):
            target.touch()
        elif target.suffix == ".safetensors":
            found = self._api.parse_safetensors_file_metadata(*file, revision=self._commit)
            header = {
                name: {"dtype": each.dtype, "shape": each.shape, "data_offsets": each.data_offsets}
                for name, each in found.tensors.items()
            }
            text = json.dumps(header | {"__metadata__": found.metadata}).encode()
            target.write_bytes(len(text).to_bytes(8, "little") + text)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def origin_of(folder: Path) -> tuple[str, Place] | None:
    """For a folder in the Hub's cache, the model's name, and its commit and subfolder."""
    folder = folder.resolve()
    for snapshot in (folder, *folder.parents):
        kind, *name = snapshot.parent.parent.name.split("--")
        if snapshot.parent.name == "snapshots" and kind == "models" and len(name) == 2:
            return "/".join(name), Place(
                snapshot.name, "/".join(folder.relative_to(snapshot).parts)
            )
    return None
