"""Lays out messages with a checkpoint's chat template."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from moeq import _core

# Some templates write today's date, and the same file must give the same tokens tomorrow.
_FIXED_DATE = "{% macro strftime_now(format) %}January 1, 2025{% endmacro %}{{ '' }}"


class Message(NamedTuple):
    role: str
    content: str


def _require_template(folder: Path, tokenizer: Any) -> None:
    if tokenizer.chat_template is None:
        raise _core.Error(f"{folder}: found no chat template, expected one for messages")


@contextmanager
def _naming_the_template(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template is a program, and can raise anything.
        file = folder / "chat_template.jinja"
        place = file if file.exists() else f"{folder / 'tokenizer_config.json'}: chat_template"
        raise _core.Error(f"{place}: the template fails with: {error}") from None


def conversation_text(
    folder: Path, tokenizer: Any, messages: list[dict[str, Any]], tools: Any
) -> str:
    _require_template(folder, tokenizer)
    with _naming_the_template(folder):
        template = _FIXED_DATE + tokenizer.get_chat_template(tools=tools)
        return str(
            tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False
            )
        )


def greeting_tokens(folder: Path, tokenizer: Any) -> list[int]:
    """What every chat has: the template's own tokens. Without a working one there are no chats."""
    turns = {"user": "Hello!", "assistant": "Hello! How can I help you?"}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    with suppress(_core.Error):
        text = conversation_text(folder, tokenizer, messages, None)
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])
    return []


def opening_tokens(folder: Path, tokenizer: Any) -> list[int]:
    """What comes before a user's first words, if the model has chats."""
    words = "Hello!"
    with suppress(_core.Error):
        text = conversation_text(folder, tokenizer, [{"role": "user", "content": words}], None)
        return list(tokenizer(text.rpartition(words)[0], add_special_tokens=False)["input_ids"])
    return []


def encode_conversation(folder: Path, tokenizer: Any, messages: list[Message]) -> Any:
    """Up to where the assistant's answer starts, as [1, tokens]."""
    _require_template(folder, tokenizer)
    with _naming_the_template(folder):
        text = tokenizer.apply_chat_template(
            [message._asdict() for message in messages], add_generation_prompt=True, tokenize=False
        )
    if messages[0].role == "system" and not all(w in text for w in messages[0].content.split()):
        raise _core.Error(f"{folder}: found a chat template that drops --system, expected it kept")
    return tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
