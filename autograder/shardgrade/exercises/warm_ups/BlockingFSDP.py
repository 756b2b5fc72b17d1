"""Lesson 17's warm-up: FSDP that waits for every collective at once."""

from shardgrade.criteria import Check
from shardgrade.exercises.lesson_17 import LESSON, TORCH_VERSIONS, fsdp_peak, fsdp_values

CHECK = Check(name="BlockingFSDP", lesson=LESSON, forbid=TORCH_VERSIONS)
_values = CHECK.criterion(fsdp_values.title, points=0)(fsdp_values.test)
CHECK.criterion(fsdp_peak.title, points=0, after=_values)(fsdp_peak.test)
