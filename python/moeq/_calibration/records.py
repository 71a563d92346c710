"""Finds the text or the conversation in a record of a data set."""

import json
from dataclasses import dataclass
from typing import Any

from moeq import _core

_CHATS = ("messages", "conversations", "conversation")
_TEXTS = ("text", "content")
# Each in the order of reading.
_SYSTEM = ("system", "system_prompt")
_QUESTIONS = ("instruction", "context", "prompt", "problem", "question", "query", "input")
_ANSWERS = ("completion", "response", "solution", "output", "answer")
# ShareGPT's names.
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass
class Passage:
    """A text, or messages that are yet to go through a chat template."""

    text: str
    messages: list[dict[str, Any]] | None = None
    tools: Any = None


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:120]}..."


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        ("role" in value and ("content" in value or "tool_calls" in value))
        or ("from" in value and "value" in value)
    )


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _message(found: Any) -> dict[str, Any]:
    if is_message(found):
        role, content = found.get("role", found.get("from")), found.get("content")
        content = found.get("value") if content is None else content
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if isinstance(role, str) and isinstance(content, str | None):
            # Tables give every message every key, and templates ask only whether it is there.
            given = {key: value for key, value in found.items() if value is not None}
            return given | {"role": _ROLES.get(role, role), "content": content or ""}
    raise _core.Error(f"found the message {_excerpt(found)}, expected a role and text as content")


def _joined(pieces: list[str]) -> str:
    """A completion that starts with a space goes on in its prompt's line."""
    parts: list[str] = []
    for piece in filter(None, pieces):
        is_apart = not parts or parts[-1][-1].isspace() or piece[0].isspace()
        parts.append(piece if is_apart else f"\n{piece}")
    return "".join(parts)


def _chats(record: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    lists = {key: record[key] for key in _CHATS if isinstance(record.get(key), list)}
    if all(isinstance(record.get(key), list) for key in ("prompt", "completion")):
        lists["prompt and completion"] = record["prompt"] + record["completion"]
    return {name: [*map(_message, messages)] for name, messages in lists.items()}


def _texts(record: dict[str, Any]) -> dict[str, list[str]]:
    strings = {key: value for key, value in record.items() if isinstance(value, str)}
    texts = {key: [strings[key]] for key in _TEXTS if key in strings}
    if strings.keys() & _QUESTIONS and strings.keys() & _ANSWERS:
        keys = [key for key in (*_SYSTEM, *_QUESTIONS, *_ANSWERS) if key in strings]
        texts[" and ".join(keys)] = [strings[key] for key in keys]
    return texts


def _only_text(record: dict[str, Any]) -> str:
    """Under any name, if nothing but numbers stands beside it."""
    values = [value for value in record.values() if not isinstance(value, int | float | None)]
    if len(values) == 1 and isinstance(values[0], str) and not record.keys() & _TEXTS:
        return values[0]
    if any(key in record and record[key] is None for key in (*_TEXTS, *_CHATS)):
        return ""
    raise _core.Error(
        f"found the fields {_excerpt([*record])}, expected a string as text or content, a list as "
        "messages or conversations, or two strings such as prompt and completion"
    )


def passage_of(record: Any) -> Passage:
    if isinstance(record, str):
        return Passage(record)
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise _core.Error(f"found {_excerpt(record)}, expected an object or a string")
    if is_message(record):
        raise _core.Error("found a message on its own, expected a list for each conversation")

    chats = _chats(record)
    readings = {name: [m["content"] for m in chat] for name, chat in chats.items()} | _texts(record)
    if not readings:
        return Passage(_only_text(record))
    # Many data sets hold the same words twice, such as messages and their rendering.
    texts = {name: _joined(pieces) for name, pieces in readings.items()}
    fullest = max(texts, key=lambda name: len(texts[name]))
    for name, pieces in readings.items():
        if name != fullest and not all(piece.strip() in texts[fullest] for piece in pieces):
            raise _core.Error(f"found one text in {fullest} and another in {name}, expected one")

    messages = max(chats.values(), key=len, default=None)
    if not messages:
        return Passage(texts[fullest])
    system = next((record[key] for key in _SYSTEM if record.get(key)), None)
    if system and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": system}))
    return Passage(texts[fullest], messages, record.get("tools"))
