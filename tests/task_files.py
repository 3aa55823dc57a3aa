"""Small files for each task, whose labels a tiny model can learn."""

import json
import random

FILLERS = ["is", "in", "12", "play", "playing", "The"]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _words(rng, most=4):
    return rng.choices(FILLERS, k=rng.randint(1, most))


def labelled(count=60):
    """Sorted by label, and all different."""
    rng = random.Random(0)
    names = ["green"] * (count // 3) + ["grass"] * (count - count // 3)
    return [
        {"text": " ".join([name, *_words(rng), f"{n:b}".replace("1", "2")]), "label": name}
        for n, name in enumerate(names)
    ]


def tagged(count=60):
    rng, records = random.Random(0), []
    for _ in range(count):
        before, after = _words(rng), _words(rng)
        tags = ["O"] * len(before) + ["B-PLANT", "I-PLANT"] + ["O"] * len(after)
        records.append({"tokens": [*before, "green", "grass", *after], "tags": tags})
    return records


def questions(count=60, most=4):
    rng, records = random.Random(0), []
    for _ in range(count):
        context = " ".join([*_words(rng, most), "green", "grass", *_words(rng, most)])
        answers = {"text": ["green grass"], "answer_start": [context.index("green")]}
        records.append({"question": "is", "context": context, "answers": answers})
    return records


def pairs(count=60):
    """An anchor and its match share a code, and nothing else."""
    rng = random.Random(0)
    codes = [" ".join(rng.sample("aeghilnprsty", 3)) for _ in range(count)]
    return [{"anchor": f"{code} {rng.choice(FILLERS)}", "positive": " ".join([*_words(rng), code])} for code in codes]


RECORDS = {"classify": labelled, "tag": tagged, "span": questions, "contrastive": pairs}
