"""Drives the core's writer, and between its steps the calibration."""

from collections.abc import Callable
from contextlib import closing

from moeq import _core

RoundExpert = Callable[[_core.ExpertToRound], None]


def write_checkpoint(
    writer: _core.CheckpointWriter, round_expert: RoundExpert | None = None
) -> list[str]:
    """Gives the warnings that arose on the way."""
    with closing(writer):
        while round_expert and (expert := writer.next_expert()):
            try:
                round_expert(expert)
            except _core.Error as error:
                raise _core.Error(f"{error}{writer.note_of_kept_work}") from None
        return writer.finish()
