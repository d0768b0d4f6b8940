"""Scripted conversations, so that every router is sent the same prompts."""

import random
from dataclasses import dataclass

from harness.calls import Json

CONVERSATIONS = 12
TURNS = 6
SYSTEM_WORDS = 150
# From the least to the most. A first message is long, as when it brings a document.
FIRST_MESSAGE_WORDS = (120, 240)
MESSAGE_WORDS = (8, 24)
START_WITHIN_S = 6.0
THINK_S = (0.2, 3.0)

WORDS = """
    bridge city cloud door engine field forest garden harbor house island letter light market
    morning mountain night ocean paper river road school ship stone storm summer table tower train
    tree valley village water window winter bright cold dark early green heavy long old quiet small
    """


@dataclass(frozen=True)
class Turn:
    # The pause before it. Uneven pauses keep round robin from falling into step with the turns.
    wait_s: float
    messages: list[Json]


Conversation = list[Turn]


def conversations(seed: int) -> list[Conversation]:
    chance = random.Random(seed)
    system = message(chance, "system", SYSTEM_WORDS)
    return [conversation(chance, system) for _ in range(CONVERSATIONS)]


def conversation(chance: random.Random, system: Json) -> Conversation:
    first = message(chance, "user", chance.randint(*FIRST_MESSAGE_WORDS))
    turns = [Turn(chance.uniform(0, START_WITHIN_S), [system, first])]
    while len(turns) < TURNS:
        more = [message(chance, by, chance.randint(*MESSAGE_WORDS)) for by in ("assistant", "user")]
        turns.append(Turn(chance.uniform(*THINK_S), turns[-1].messages + more))
    return turns


def message(chance: random.Random, role: str, words: int) -> Json:
    return {"role": role, "content": " ".join(chance.choices(WORDS.split(), k=words))}
