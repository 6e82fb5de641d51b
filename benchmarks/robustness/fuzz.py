"""Feed each of our parsers mutations of valid inputs. Only our own errors may come out.

Signed inputs are fuzzed twice: as files, and as texts that are signed again to reach the code
behind the signature.
"""

import argparse
import faulthandler
import json
import random
import resource
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fededauth_protocol.errors import FedEDAuthError
from parsers import Target, targets

MAX_SECONDS = 2.0
"""Of CPU time, for one input."""
MAX_GROWTH = 200e6
_WORDS = [b"\0", b"\xff", b"\n", b'"', b"\\", b"\\ud800", b"[" * 2000, b"9" * 400, b"-1", b"1e999"]
_WORDS += [b"\xff\xff\xff\x7f", b"\0\0\0\0", b"\xef\xbb\xbf", b"../", b"%", b":", b"~", b"nan"]
_VALUES = [None, True, -1, 0, 2**31, 2**64, 1e308, -1e308, "", "a" * 5000, "\0", "../x", [], {}]


def mutate(data: bytes, chance: random.Random) -> bytes:
    if data.startswith(b"{") and chance.random() < 0.5:
        with suppress(ValueError):
            return json.dumps(_mutate_value(json.loads(data), chance)).encode()
    changed = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 4, 16))):
        # Headers say most, so the start is hit more often.
        at = chance.randrange(min(len(changed), chance.choice((64, 512, 1 << 30))) + 1)
        other, word = chance.randrange(len(changed) + 1), chance.choice(_WORDS)
        span, piece = chance.choice(
            [
                (1, chance.randbytes(1)),
                (1, str(chance.randrange(10)).encode()),
                (len(word), word),
                (0, word),
                (chance.randrange(1, 40), b""),
                (0, changed[other : other + chance.randrange(200)]),
                (len(changed) if chance.random() < 0.2 else 1, b""),
            ]
        )
        changed[at : at + span] = piece
    return bytes(changed)


def _mutate_value(value: object, chance: random.Random) -> object:
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(_VALUES)
    key = chance.choice([*value] if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = _mutate_value(value[key], chance)
    return value


@dataclass
class Result:
    accepted: int = 0
    slowest: float = 0.0


def fuzz(target: Target, count: int, seed: int) -> Result:
    chance, result = random.Random(seed), Result()
    for valid in target.seeds:
        target.parse(valid)  # Raises if the harness is wrong, and refuses everything.
    for _ in range(count):
        data, started = mutate(chance.choice(target.seeds), chance), time.process_time()
        try:
            target.parse(data)
            result.accepted += 1
        except FedEDAuthError:
            pass
        except Exception as error:
            error.add_note(f"The input began: {data[:600]!r}")
            raise
        result.slowest = max(result.slowest, time.process_time() - started)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+")
    options = parser.parse_args()
    print("| Parser | Accepted | Slowest, ms | Peak memory so far, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        chosen, start = targets(Path(folder)), _peak()
        for name in options.only or chosen:
            faulthandler.dump_traceback_later(60 + options.inputs / 20, exit=True)  # A hang.
            result = fuzz(chosen[name], options.inputs, options.seed)
            row = f"{result.accepted} | {1000 * result.slowest:.0f} | {_peak() / 1e6:.0f}"
            print(f"| {name} | {row} |", flush=True)
            assert result.slowest < MAX_SECONDS
            assert _peak() < start + MAX_GROWTH


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


if __name__ == "__main__":
    main()
