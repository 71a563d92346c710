"""Reads the records of a JSON or JSON-lines file one by one, each with its line."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from moeq import _core

_MAX_RECORD_CHARACTERS = 2**25
_CHUNK = 2**18
_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()


class JsonStream:
    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._buffer, self._at, self._line = "", 0, 1

    def _refusal(self, position: int, problem: str) -> _core.Error:
        line = self._line + self._buffer.count("\n", self._at, position)
        return _core.Error(f"{self._path}: line {line}: {problem}")

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > _MAX_RECORD_CHARACTERS:
            raise self._refusal(
                self._at,
                f"found no end of a record, expected one within {_MAX_RECORD_CHARACTERS:,} "
                "characters",
            )
        more = self._file.read(min(max(held, _CHUNK), _MAX_RECORD_CHARACTERS + 1 - held))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _after_space(self, offset: int = 0) -> int:
        space = _SPACE.match(self._buffer, self._at + offset)
        return space.end() if space else self._at

    def _peek(self) -> str:
        """Moves to the next character that is not white space. At the end there is none."""
        self._move_to(self._after_space())
        while self._at == len(self._buffer) and self._read_more():
            self._move_to(self._after_space())
        return self._buffer[self._at : self._at + 1]

    def _decode(self, offset: int = 0) -> tuple[Any, int]:
        """The value ahead and where it ends, without moving."""
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._after_space(offset))
            except json.JSONDecodeError as error:
                # No token spans lines, so more of the file can only help on the buffer's last.
                ahead = error.pos - self._at
                if self._buffer.find("\n", error.pos) >= 0 or not self._read_more():
                    problem = f"found broken JSON ({error.msg}), expected a record"
                    raise self._refusal(self._at + ahead, problem) from None
            except (ValueError, RecursionError) as error:
                raise self._refusal(self._at, f"{error}; expected a plainer record") from None

    def _take(self) -> tuple[int, Any]:
        self._peek()
        line, (value, end) = self._line, self._decode()
        self._move_to(end)
        return line, value

    def _elements(self) -> Iterator[tuple[int, Any]]:
        while self._peek() != "]":
            self._at += 1
            yield self._take()
            if (found := self._peek()) not in (",", "]"):
                what = repr(found) if found else "the end of the file"
                raise self._refusal(self._at, f"found {what}, expected , or ] after a record")
        self._at += 1

    def _is_at_empty_array(self) -> bool:
        while self._after_space(1) == len(self._buffer) and self._read_more():
            pass
        return self._buffer.startswith("]", self._after_space(1))

    def records(self, is_part: Callable[[Any], bool]) -> Iterator[tuple[int, Any]]:
        """An array holds records, unless it starts with what is only a part of one."""
        while first := self._peek():
            if first != "[" or self._is_at_empty_array() or is_part(self._decode(1)[0]):
                yield self._take()
            else:
                yield from self._elements()
