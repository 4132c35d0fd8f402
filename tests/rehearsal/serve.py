"""`python -m tests.rehearsal.serve [NAME=VALUE...] vllm serve MODEL FLAGS...` starts a whole server on the stand-in.

It sends one request, prints the kernels that ran for it, and stops. With `--stay` first, it serves until interrupted.
"""

import collections
import contextlib
import importlib
import sys
import tempfile
from pathlib import Path

from tests.rehearsal.server import ServerError, serving, split_variables

_PROMPT_TOKENS, _NEW_TOKENS = 16, 4


def main(command):
    if stays := command[:1] == ["--stay"]:
        command = command[1:]
    words = split_variables(command)[1]
    if not words or words[0] not in ("vllm", "sglang"):
        sys.exit(__doc__)
    complete = importlib.import_module(f"tests.rehearsal.{words[0]}_server").complete
    folder = Path(tempfile.mkdtemp(prefix="rehearsed-server-"))
    print(f"Starting. Its log and its record of launches are in {folder}", flush=True)
    with serving(command, folder) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving at {server.url}, after {server.usage}.", flush=True)
        with server.recording() as launches:
            answer = complete(server, _PROMPT_TOKENS, _NEW_TOKENS)
        print(f"It answered a prompt of {_PROMPT_TOKENS} tokens with {answer}, and launched:")
        for name, count in collections.Counter(launch.name for launch in launches).most_common():
            print(f"{count:8,}  {name}", flush=True)
        if stays:
            server.wait()


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ServerError as error:
        sys.exit(str(error))
