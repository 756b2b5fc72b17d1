"""The message that a student sees after handing in a lesson on the Hub."""

from shardgrade import markup
from shardgrade.learner.folder import Folder, LessonCopy


def summary(folder: Folder, copy: LessonCopy) -> list[str]:
    """Return a sentence that says what was handed in, followed by any warnings."""
    cells = copy.work.released["cells"]
    questions = [markup.grade_id(c) for c in cells if markup.is_exercise(c) or markup.is_written(c)]
    answers, path = copy.work.texts_of_answers, copy.path.relative_to(folder.root)
    said = [f"You handed in {path}, with {len(answers)} of {len(questions)} answers."]
    if blank := [name for name in questions if name not in answers]:
        said.append(f"These have no answer: {', '.join(blank)}.")
    if not copy.is_current:
        said.append(
            "Your instructor has changed this lesson. Get the newer release on the start page, "
            "and submit again."
        )
    for other in folder.all_copies(folder.released()):
        is_later = other.work.lesson == copy.work.lesson and other.saved_at > copy.saved_at
        if is_later and not other.work.texts_of_answers.items() <= answers.items():
            said.append(
                f"{other.path.relative_to(folder.root)} has other answers, and was not handed in. "
                f"If you want those, copy them to {path} and submit again."
            )
    return said
