"""`make mutants`: change each solution in one small way, and see whether its check notices.

A survivor is either a hole in the check, or the same answer in other words. Those of the second
kind are listed, each with its reason, in `EQUIVALENT` in the lesson's module of `tests/answers`.
`python -m tests.mutants 04 ring_shift` takes only those lessons and exercises.
"""

import ast
import copy
import sys

from shardgrade import markup
from shardgrade.catalogue import find
from shardgrade.judge import PackedAnswer, first_failure
from shardgrade.trial import Trial
from shardlab.notebook import lessons
from shardlab.ranks.fork_client import warm_fork_server
from tests.answers import as_in_a_kernel, equivalents_of, right, solved

TARGET = 0.95
SECONDS = 6  # many mutants loop for ever
OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.FloorDiv,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.And: ast.Or,
    ast.Or: ast.And,
}


def replacement(node):
    """Another operator, index, rank or seed, or no statement at all."""
    changed = copy.deepcopy(node)
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) if type(op) in OPERATORS:
            changed.op = OPERATORS[type(op)]()
            return changed
        case ast.Compare(ops=[op, *_]) if type(op) in OPERATORS:
            changed.ops[0] = OPERATORS[type(op)]()
            return changed
        case ast.Constant(value=int(value)):
            return ast.Constant(not value if isinstance(value, bool) else value + 1)
        case ast.UnaryOp(op=ast.Not()):
            return node.operand
        case ast.Call(func=ast.Attribute(attr="get_rank")):
            return ast.Constant(0)
        case ast.Call(func=ast.Attribute(attr="manual_seed")):
            changed.args = [ast.Constant(0)]
            return changed
        case ast.Call(keywords=keywords) if any(k.arg == "generator" for k in keywords):
            changed.keywords = [k for k in keywords if k.arg != "generator"]
            return changed
        case ast.Slice(lower=ast.expr(), step=ast.expr()):
            changed.lower = None
            return changed
        case ast.Expr(value=ast.Call()) | ast.AugAssign() | ast.Delete():
            return ast.Pass()
        case ast.Assign(targets=[ast.Subscript() | ast.Attribute()]):
            return ast.Pass()


def mutants(source):
    """For each change to the learner's part: the line as it then reads, and the whole cell."""
    lines, inside, mine = source.encode().splitlines(keepends=True), False, set()
    for number, line in enumerate(lines, 1):
        inside = b"BEGIN SOLUTION" in line or (inside and b"END SOLUTION" not in line)
        mine |= {number} if inside else set()
    for node in ast.walk(ast.parse(source)):
        if getattr(node, "lineno", 0) in mine and (new := replacement(node)):
            text = ast.unparse(new)
            text = f"({text})" if isinstance(new, ast.BinOp | ast.BoolOp) else text
            before = lines[node.lineno - 1][: node.col_offset].decode()
            line = before + text + lines[node.end_lineno - 1][node.end_col_offset :].decode()
            above, below = lines[: node.lineno - 1], lines[node.end_lineno :]
            cell = b"".join(above).decode() + line + b"".join(below).decode()
            dropped = f"without {ast.unparse(node)}" if text == "pass" else None
            yield dropped or line.partition("  #")[0].strip(), cell


def survives(lesson, name, source):
    try:
        value = as_in_a_kernel(solved(lesson, right(name, "", source=source)), name)
    except Exception:  # the cell itself does not run
        return False
    exercise = copy.copy(find(name))
    exercise.seconds = max(SECONDS, exercise.seconds / 4)  # the capstone's solutions need more
    with warm_fork_server() as fork_server:
        trial = Trial(exercise, PackedAnswer.of(name, value).packed, fork_server, None)
        return not any(first_failure(criterion, trial) for criterion in exercise.criteria)


def main(only):
    caught = missed = 0
    print("| exercise | mutants | equivalent | caught | missed |\n|---|---|---|---|---|")
    for lesson in lessons.shipped():
        for cell in filter(markup.is_exercise, solved(lesson)["cells"]):
            name, source = markup.grade_id(cell), markup.source(cell)
            if only and not {lesson[:2], name} & set(only):
                continue
            assert survives(lesson, name, source), f"the solution of {name} fails"
            every = list(mutants(source))
            real = [
                (line, text) for line, text in every if line not in equivalents_of(lesson, name)
            ]
            alive = [line for line, text in real if survives(lesson, name, text)]
            caught, missed = caught + len(real) - len(alive), missed + len(alive)
            counts = len(every), len(every) - len(real), len(real) - len(alive), len(alive)
            print(f"| {name} | {' | '.join(map(str, counts))} |", flush=True)
            for line in alive:
                print(f"    {name} survives: {line}", file=sys.stderr, flush=True)
    if not caught + missed:
        return f"No lesson or exercise is called {' or '.join(only)}."
    share = caught / (caught + missed)
    print(f"\n{caught} of {caught + missed} mutants that change behaviour lose points: {share:.1%}")
    return int(share < TARGET)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
