"""Harmless random scripts. They use only builtins, `cat`, `sed` and the files in `FILES`, and then `vllm`."""

import random
import re

FILES = {
    "lib.sh": 'A=lib\nexport VLLM_X=lib\n[ -z "$B" ] && return\nC=lib\n',
    "values": "B=9\n",
    "sub/lib.sh": "A=sub\n",
    "inner.sh": 'vllm serve m "${A:-none}" "$@"\n',
}
NAMES = ("A", "B", "C", "VLLM_X")
LITERALS = ("1", "2", "40", "x", "''", "'a b'", '"-p 3"', "a\\ b", "'$A'", "$'a\\tb'", "0,1", "x\\\ny")
# `?` stands for a name, `%` for a word, `@c` for a condition, and `@b` for a block.
WORDS = (
    *("$?", '"$?"', "${?}y", "${?:-%}", '"${?:-d e}"', "${?-%}", "${?:+%}", "${?+%}", "${?:=%}", '"${?:-}"', "%%"),
    *('"$@"', "$1", '"${2:-4}"', "$#", '"$*"', '"${L[@]}"', "${L[@]}", "$L", '"${L[*]}"', '${L[@]+"${L[@]}"}'),
    *("$((2 * 3 - 1))", "$((N + 1))", "$((7 / 2))", "$N", '${?:-{"a":1}}'),
)
OPEN_WORDS = ("$(echo 3 4)", "`echo 5`", "${?#x}", "${#L[@]}", "${L[1]}", "{1,2}", "$((N++))", "$((N ** 2))", "l*.sh")
CONDITIONS = (
    *('[ "$?" = % ]', "[ -n $? ]", '[ -z "$?" ]', "[[ $? == x* ]]", '[[ $? != "x*" ]]', "[[ -n $? ]]", "[ $N -lt 2 ]"),
    *("! @c", "true", "false", "@c && @c", "@c || @c", "f % %", "test $# -gt 1", "[ -f values ]", '[ ! "$?" ]'),
)
OPEN_CONDITIONS = ("cat nowhere", "cat values", "((N > 1))", "[[ $? =~ x ]]", "[[ -v ? ]]", "[[ $A == 1 || $B == 1 ]]")
STEPS = (
    *("?=%", "?=%", "?=% ?=%", "?+=%", "export ?=%", "export ?=% ?=%", "export ?", "unset ?", "declare ?=%", ": %"),
    *("L=(% %)", "L+=(%)", "L=()", "N=$((N + 1))", "set -- % %", "shift", "set -a", "set +a", "?=% true", "?=% f %"),
    *("if @c; then @b; else @b; fi", "if @c; then @b; fi", "@c && ?=%", "@c || ?=%", "( @b )", "{ @b; } >/dev/null"),
    *("for ? in % %; do @b; done", "for ? in 1 2 3; do @c && break; @c && continue; @b; done", "?=% & wait"),
    *("while [ $# -gt 0 ]; do ?=$1; shift; done", "case % in 1|2) @b;; x*) @b;; *) @b;; esac", "?=% | cat"),
    *("f % %", "source ./lib.sh", "cd sub", "eval '?=2'", "set -e", "@c && exit"),
)
OPEN_STEPS = (
    *("let N=N+2", "((N += 1))", "printf -v ? %s 7", "read ? <<< 8", "read -ra L <<< 'p q'", "mapfile -t L < values"),
    *("L[1]=z", "declare -i ?=2+2", "readonly ?=3", "IFS=,", "unset IFS", "export $(cat values)", "declare -u ?"),
    *('eval "$(cat values)"', "echo A=new > lib.sh", "sed -i s/A=/B=/ lib.sh", "source <(echo C=7)", "cd nowhere"),
    *("for ((i = 0; i < 2; i++)); do @b; done", "for ? in $(echo 1 2); do @b; done", "getopts p: ?", "export -n ?"),
    *("while read ?; do @b; done < values", "unset 'L[0]'", "until ((++K > 2)); do @b; done"),
)
BODIES = (
    "local ?=% ?; @b",
    "@b; @c && return 1; @b",
    "declare ?=$1; ?=%",
    "@c && return; shift; ?=$1",
    "local -a L=(%)",
)
STARTS = (
    *("vllm serve m % % %", "?=% exec vllm serve m % %", 'g() { local ?=%; vllm serve m % % "$@"; }; g % %'),
    *('bash -c \'vllm serve m "${A:-no}" "$1"\' name %', "?=% bash inner.sh %", "env -u VLLM_X vllm serve m %"),
)


class Writer:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._strays = self._random.choice((0, 0.1, 0.25))  # how often it leaves the part of bash that we follow
        self._in_function = False

    def script(self):
        self._in_function = True
        function = f"f() {{ {self._filled(self._random.choice(BODIES), 2)}; }}"
        self._in_function = False
        steps = [self._step(0) for _ in range(self._random.randint(2, 7))]
        return "\n".join(["N=1 A=1 B=x L=(k)", function, *steps, self._filled(self._random.choice(STARTS), 1), ""])

    def _choice(self, followed, others, depth, simple):
        options = others if self._random.random() < self._strays else followed
        options = [each for each in options if not (self._in_function and "f %" in each)]
        return self._filled(self._random.choice(options if depth < 3 else simple), depth + 1)

    def _step(self, depth):
        return self._choice(STEPS, OPEN_STEPS, depth, STEPS[:5])

    def _filled(self, template, depth):
        parts = {
            "?": lambda: self._random.choice(NAMES),
            "%": lambda: self._choice((*LITERALS, *LITERALS, *WORDS), OPEN_WORDS, depth, LITERALS),
            "@c": lambda: self._choice(CONDITIONS, OPEN_CONDITIONS, depth, CONDITIONS[:7]),
            "@b": lambda: "; ".join(self._step(depth + 1) for _ in range(self._random.randint(1, 2))),
        }
        return re.sub(r"\?|%(?!s )|@[cb]", lambda slot: parts[slot[0]](), template)
