"""How long a learner waits for each check, on the solution, after the first launch."""

from statistics import median

from benchmarks.ranks import seconds
from shardgrade import check, markup
from shardlab.notebook import lessons
from tests.answers import as_in_a_kernel, solved


def timed(lesson: str, name: str) -> float:
    answer = as_in_a_kernel(solved(lesson), name)

    def passes() -> None:
        assert check(name, answer).passed, name

    return min(seconds(passes) for _ in range(2))  # the first may import something


def main() -> None:
    times = {
        markup.grade_id(cell): timed(lesson, markup.grade_id(cell))
        for lesson in lessons.shipped()
        for cell in filter(markup.is_exercise, solved(lesson)["cells"])
    }
    print("| warm check | seconds |\n|---|---|")
    print(f"| median of {len(times)} | {median(times.values()):.2f} |")
    for name in sorted(times, key=times.__getitem__, reverse=True)[:3]:
        print(f"| `{name}` | {times[name]:.2f} |")


if __name__ == "__main__":
    main()
