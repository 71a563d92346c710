"""Takes calibration text from a data set, on the Hub or in a folder."""

from pathlib import Path

from moeq import _core
from moeq._calibration.records import Passage, passage_of
from moeq._calibration.text import Sample, character_limit
from moeq._lazy import require_extra
from moeq._sources import could_be_hub_name, is_likely_mistyped, local_path

_FILE_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".ndjson")
_MOST_RECORDS = 2**20  # So that a set of empty ones ends.


def names_data_set(text: str) -> bool:
    name = text.partition(":")[0]
    path = local_path(name)
    if local_path(text).exists():
        return local_path(text).is_dir()
    if path.exists():
        return path.is_dir()
    may_be_path = is_likely_mistyped(path) or path.suffix.lower() in _FILE_SUFFIXES
    return could_be_hub_name(name) and not may_be_path


def read_data_set(text: str, max_tokens: int) -> Sample:
    """`text` is NAME[:CONFIG[:SPLIT]]. Only as many records as are needed are downloaded."""
    with require_extra("a data set", "tasks"):
        import datasets

    name, config, split = (*text.split(":", 2), "", "")[:3]
    datasets.disable_progress_bars()
    passages: list[tuple[int, Passage]] = []
    size = number = 0
    try:
        splits = datasets.load_dataset(str(local_path(name)), config or None, streaming=True)
        split = split or min(splits, key=lambda each: not each.startswith("train"))
        if split not in splits:
            raise _core.Error(f"found the split {split!r}, expected one of {', '.join(splits)}")
        for number, record in enumerate(splits[split].take(_MOST_RECORDS), 1):
            if (passage := passage_of(record)).text:
                passages.append((number, passage))
                size += len(passage.text)
            if size >= character_limit(max_tokens):
                break
    except Exception as error:  # The library has many kinds, and names no data set in most.
        place = f"{text}: record {number}" if number else text
        raise _core.Error(f"{place}: {' '.join(str(error).split())}") from None
    return Sample(Path(text), passages, is_plain=False)
