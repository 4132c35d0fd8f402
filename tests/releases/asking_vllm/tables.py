"""Finds out what an answer depends on, and writes that as a few conditions.

A question maps features to values, all strings. A domain lists each feature's values, the most usual first. A condition
is what `engines.vllm.rules.holds` reads, such as `arch=100,103 lora!=yes`.
"""

import functools
import itertools
import operator
from collections import defaultdict


class Table:
    """Answers to questions. Those that it lacks may get any answer. A value may be several, with commas between them.

    A set of rows is an integer, with a bit for each.
    """

    def __init__(self, answered):
        self._questions = [question for question, _ in answered]
        self._with_value = defaultdict(lambda: defaultdict(int))
        self._with_answer = defaultdict(int)
        for index, (question, answer) in enumerate(answered):
            self._with_answer[answer] |= 1 << index
            for name, value in question.items():
                self._with_value[name][value] |= 1 << index
        self._all = (1 << len(answered)) - 1

    def conditions(self, answer):
        """Conditions of which one holds just where that is the answer."""
        found, left = [], self._with_answer[answer]
        while left:
            box = self._grown(left, self._all & ~self._with_answer[answer])
            found.append(self._condition(box))
            left &= ~self._rows(box)
        return found

    def decisions(self, rarest_first=False):
        """The answer under each condition, where the first that holds decides. The simplest exceptions come first."""
        found, left, sign = {}, self._all, 1 if rarest_first else -1
        while left:
            boxes = {
                answer: self._grown(rows & left, left & ~rows)
                for answer, rows in self._with_answer.items()
                if rows & left
            }
            answer = min(
                boxes, key=lambda each: (len(boxes[each]), sign * (self._rows(boxes[each]) & left).bit_count())
            )
            found[self._condition(boxes[answer])] = answer
            left &= ~self._rows(boxes[answer])
        return found

    def _grown(self, wanted, barred):
        """Each feature's values in a large set of rows that has the last of `wanted` and none of `barred`."""
        box = {name: [value] for name, value in self._questions[wanted.bit_length() - 1].items()}
        for name in list(box):
            wider = {other: values for other, values in box.items() if other != name}
            box = box if self._rows(wider) & barred else wider
        for name in box:
            for value in self._with_value[name]:
                added = self._rows(box | {name: [value]})
                if value not in box[name] and added & wanted and not added & barred:
                    box[name].append(value)
        return box

    def _rows(self, box):
        unions = (sum(self._with_value[name][value] for value in values) for name, values in box.items())
        return functools.reduce(operator.and_, unions, self._all)

    def _condition(self, box):
        clauses = []
        for name, values in box.items():
            inside = ",".join(value for value in self._with_value[name] if value in values)
            outside = ",".join(value for value in self._with_value[name] if value not in values)
            is_shorter = outside.count(",") < inside.count(",")
            clauses.append(f"{name}!={outside}" if is_shorter else f"{name}={inside}")
        return " ".join(clauses)


def each_of(domain, names):
    """Every combination of those features' values."""
    return [dict(zip(names, values, strict=True)) for values in itertools.product(*(domain[name] for name in names))]


def refusals(accepts, contexts, starts, aspects, domain):
    """For each aspect, the conditions under which `accepts` says no.

    In each context, we find one of `starts` that it takes, and from there try every value of one aspect at a time. That
    is exact where its checks of different aspects are independent. The aspect `gpu` has the contexts without a start.
    """
    answered = {aspect: [] for aspect in ("gpu", *aspects)}
    for context in contexts:
        start = next((start for start in starts if accepts(start | context)), None)
        answered["gpu"].append((context, start is not None))
        for aspect, features in aspects.items() if start else ():
            for values in each_of(domain, features):
                answered[aspect].append((context | values, bool(accepts(start | context | values))))
    refused = {aspect: Table(rows).conditions(False) for aspect, rows in answered.items()}
    return {aspect: conditions for aspect, conditions in refused.items() if conditions}


def tabulate(answer_to, starts, domain):
    """Pairs of a question and its answer, over the features that matter.

    Two values of a feature count as one if no start can tell them apart. All combinations of the others are asked. Each
    new answer becomes a start too, so that what matters only there is found.
    """
    starts, remembered = list(starts), functools.cache(lambda *items: answer_to(dict(items)))

    def ask(question):
        return remembered(*question.items())

    signatures = {name: dict.fromkeys(values, ()) for name, values in domain.items()}
    seen, done = {ask(start) for start in starts}, 0
    while done < len(starts):
        for start, (name, signature) in itertools.product(starts[done:], signatures.items()):
            for value in signature:
                signature[value] += (ask(start | {name: value}),)
        done, answered = len(starts), []
        kinds = {name: _kinds(signature) for name, signature in signatures.items()}
        for values in each_of(kinds, [name for name in domain if len(kinds[name]) > 1]):
            question = starts[0] | {name: kind.partition(",")[0] for name, kind in values.items()}
            answered.append((values, ask(question)))
            if ask(question) not in seen:
                seen.add(ask(question))
                starts.append(question)
    return answered


def _kinds(signature):
    alike = defaultdict(list)
    for value, answers in signature.items():
        alike[answers].append(value)
    return [",".join(values) for values in alike.values()]
