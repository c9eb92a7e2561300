"""The kinds of memory that a model can have, which decide how far a slot or a file can be rolled back."""

from dataclasses import dataclass

from policies.prompts.fingerprint import CHECKPOINT_SPACING


@dataclass(frozen=True, slots=True)
class Memory:
    name: str | None  # as the status shows it
    rolls_back_anywhere: bool = False  # if False, a slot rolls back only to a checkpoint
    restores_in_part: bool = False  # a prompt can start from a file that goes on differently
    checkpoints_at_users: bool = False  # the server makes a checkpoint where the last user message starts
    checkpoints_near_end: bool = False  # the server makes a checkpoint at each batch that starts near a prompt's end
    spacing: int = 0  # the least distance between two checkpoints

    @property
    def has_checkpoints(self) -> bool:
        return self.checkpoints_at_users or self.checkpoints_near_end


# Before calibration, a slot is assumed to roll back anywhere, and is charged for the checkpoints that it may have.
UNKNOWN = Memory(None, rolls_back_anywhere=True, checkpoints_at_users=True, checkpoints_near_end=True)
FULL = Memory("anywhere", rolls_back_anywhere=True, restores_in_part=True)
# Under `--swa-full` a slot rolls back anywhere, but its file has only the last window.
WHOLE_WINDOW = Memory("to-checkpoints", rolls_back_anywhere=True)
# These kinds are for a recurrent state or a sliding window. Builds differ in where they make checkpoints.
CHECKPOINTS = Memory("to-checkpoints", checkpoints_at_users=True, checkpoints_near_end=True)
SPACED_CHECKPOINTS = Memory("to-checkpoints", checkpoints_near_end=True, spacing=CHECKPOINT_SPACING)
USER_CHECKPOINTS = Memory("to-marks", checkpoints_at_users=True)
NO_CHECKPOINTS = Memory("never")
