"""Messages that begin with a count, and read rightly when it is 1."""

import re

VERBS = {"are": "is", "were": "was", "have": "has", "do": "does"}
VERBS |= {verb: f"{verb}s" for verb in ("become", "fill", "get", "hold", "keep", "repeat", "score")} | {
    "teach": "teaches"
}
# A verb whose subject is the counted noun: it follows that noun, or begins a later clause.
VERB = re.compile(rf"(^ |^ that |, and |, which )({'|'.join(VERBS)})\b")


def counted(count: int, plural: str) -> str:
    """`plural` with `count` in place of its {}, as in "{} records have no text". For 1, "1 record has no text"."""
    before, _, after = plural.partition("{}")
    noun = re.match(r"(.*?\w)(ies|s)\b", after)
    if count == 1 and noun is not None:
        rest = VERB.sub(lambda found: found[1] + VERBS[found[2]], after[noun.end() :])
        rest = rest.replace(" their rows", " its row").replace(" their ", " its ").replace("themselves", "itself")
        after = noun[1] + ("y" if noun[2] == "ies" else "") + rest
    return f"{before}{count:,}{after}"
